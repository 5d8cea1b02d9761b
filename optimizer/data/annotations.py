"""True boxes, from COCO JSON or from YOLO's text files."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import yaml

from optimizer.runtime import InputError, digests, masks, np
from optimizer.runtime.files import numbered_lines, read_text

YAML_SUFFIXES = (".yaml", ".yml")
# Labelling tools round, and let a box reach a little over the edge.
_LARGEST_SHARE, _SLACK = 1.5, 0.02


@dataclass(frozen=True)
class TrueBoxes:
    """The true boxes of one image, as its annotations state them. `Truth` reads this as JSON."""

    # Each is x, y, width, height, class and whether it is a crowd.
    rows: list[list[float]]
    # Whether those are shares of the image, and not pixels.
    shares: bool = False
    # The height and width that the image had when it was annotated, if that is known.
    size: tuple[float, float] | None = None
    # What else is stated of each: its `polygons`, `runs`, `keypoints`, `area` or `text`.
    shapes: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class CocoAnnotations:
    files: list[str]
    boxes: list[TrueBoxes]
    categories: dict[int, str]


def _coco_shape(box: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {"area": float(box["area"])} if box.get("area") else {}
    if box.get("keypoints"):
        found["keypoints"] = list(map(float, box["keypoints"]))
    match box.get("segmentation"):
        case {"size": [int(height), int(width)], "counts": counts}:
            counts = masks.unpack_counts(counts) if isinstance(counts, str) else list(map(int, counts))
            if sum(counts) != height * width or min(counts) < 0:
                raise ValueError(f"run lengths that do not add up to {width} x {height}")
            found["runs"] = {"size": [height, width], "counts": counts}
        case [[*_], *_] as polygons:
            found["polygons"] = [list(map(float, each[: len(each) // 2 * 2])) for each in polygons if len(each) >= 6]
    return found


def _parse_coco(document: Any) -> CocoAnnotations:
    images = {}
    for image in document["images"]:
        size = (float(image["height"]), float(image["width"])) if image.get("height") and image.get("width") else None
        images[image["id"]] = (str(image["file_name"]), TrueBoxes([], size=size))
    for box in document["annotations"]:
        x, y, width, height = map(float, box["bbox"])
        if not math.isfinite(x + y + width + height):
            raise ValueError(f"the box {box['bbox']}")
        row = [x, y, width, height, int(box["category_id"]), int(box.get("iscrowd") or 0)]
        images[box["image_id"]][1].rows.append(row)
        images[box["image_id"]][1].shapes.append(_coco_shape(box))
    listed = document.get("categories", ())
    # Some tools list the data set itself as a category, above the others and with no box.
    used = {int(box["category_id"]) for box in document["annotations"]}
    parents = {each.get("supercategory") for each in listed if each.get("supercategory") != each["name"]}
    kept = (each for each in listed if int(each["id"]) in used or each["name"] not in parents or int(each["id"]))
    categories = {int(each["id"]): str(each["name"]) for each in kept}
    return CocoAnnotations([name for name, _ in images.values()], [boxes for _, boxes in images.values()], categories)


def read_coco(path: Path) -> CocoAnnotations:
    try:
        return _parse_coco(json.loads(read_text(path)))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise InputError(
            f"{path} is not COCO JSON with `images` and `annotations` that fit ({error!r}). "
            "Correct it, or name a folder of YOLO's label files."
        ) from error


def yolo_folder(images: str) -> str:
    """Return the folder of YOLO's labels: that of `images`, with `labels` for any `images` in its path."""
    before, found, after = f"/{PurePath(images).as_posix() if '://' not in images else images}/".rpartition("/images/")
    return f"{before}/labels/{after}"[1:-1] if found else images


def read_yolo_config(path: Path) -> dict[str, Any]:
    """Return the keys of a `data.yaml`. Values stay text, though YAML would convert a class named `no` or `007`."""
    try:
        found = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read ({' '.join(str(error).split())}). Correct it.") from error
    return found if isinstance(found, dict) else {}


def has_keypoints(config: Path) -> bool | None:
    """Return whether a `data.yaml` says that keypoints follow each box. None if it does not say."""
    stated = read_yolo_config(config)
    return True if "kpt_shape" in stated else False if stated.get("task") in ("segment", "obb") else None


def read_yolo_names(path: Path) -> list[str]:
    """Return the `names` of a `data.yaml`, from class 0."""
    try:
        names = read_yolo_config(path)["names"]
        if isinstance(names, dict):
            numbered = {int(number): name for number, name in names.items()}
            names = [numbered.get(number, str(number)) for number in range(max(numbered) + 1)]
        if not isinstance(names, list):
            raise ValueError("`names` is one text")
        return [name.strip() for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not list classes ({error}). Give it `names: [cat, dog]`.") from error


def find_yolo_files(folder: Path, images: Sequence[Path]) -> list[Path | None]:
    """Return the label file of each of `images`, which are relative, or None for an image with no objects."""
    texts = (path for path in digests.files_in(folder) if path.suffix.lower() == ".txt")
    by_stem = {path.relative_to(folder).with_suffix(""): path for path in texts}
    found = [by_stem.get(image.with_suffix("")) for image in images]
    if not any(found):
        raise InputError(
            f"{folder} has no label file for any image, such as {images[0].with_suffix('.txt')}. "
            "Name the folder that holds those, or a file of COCO JSON."
        )
    return found


def _numbers(line: str) -> list[float]:
    try:
        return list(map(float, line.split()))
    except ValueError:
        return []


def _may_be_keypoints(values: Sequence[float], width: int) -> bool:
    """Whether these are a box and then points in it, each of `width` numbers. A third says how visible it is."""
    if len(values) < 4 + width or (len(values) - 4) % width:
        return False
    if width == 3:
        return set(values[6::3]) <= {0, 1, 2}
    box, points = np.reshape(values[:4], (2, 2)), np.reshape(values[4:], (-1, 2))
    in_image = 2 * np.abs(box[0] - 0.5) + box[1] <= 1 + _SLACK
    # A point that was not marked is at the origin.
    return bool(in_image.all() and (2 * np.abs(points[points.any(axis=1)] - box[0]) <= box[1] + _SLACK).all())


def _shows_keypoints(lines: Mapping[str, list[float]]) -> bool:
    """Whether all of a data set's lines are boxes with keypoints. It is an error if they may as well be polygons."""
    rows = [numbers[1:] for numbers in lines.values()]
    if len(set(map(len, rows))) != 1:
        return False
    if all(_may_be_keypoints(row, 3) for row in rows) and (len(rows[0]) % 2 or any(2 in row[6::3] for row in rows)):
        return True
    if all(_may_be_keypoints(row, 2) for row in rows):
        raise InputError(
            f"{next(iter(lines))}: the labels may be polygons, or boxes with keypoints. "
            "Name a `data.yaml` as `classes`, with `task: segment` or with `kpt_shape` in it."
        )
    return False


def _parse_yolo_line(numbers: Sequence[float], classes: int) -> tuple[float, ...]:
    if not numbers:
        raise ValueError("it is not numbers with spaces between them")
    number, *values = numbers
    if not number.is_integer() or not 0 <= number < (classes or math.inf):
        raise ValueError(f"there is no class {number:g}{f' among the {classes} that are named' if classes else ''}")
    if not all(abs(value) <= _LARGEST_SHARE for value in values):
        raise ValueError("its numbers are not shares of the image, from 0 to 1")
    # A fifth value is the score of a box that a model drew.
    if len(values) in (4, 5):
        x, y, width, height = values[:4]
        if min(width, height) < 0:
            raise ValueError("its size is negative")
        return x - width / 2, y - height / 2, width, height, number, 0
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"it has {len(values) + 1} numbers")
    across, down = values[0::2], values[1::2]
    return min(across), min(down), max(across) - min(across), max(down) - min(down), number, 0


def read_yolo(paths: Sequence[Path | None], classes: int, keypoints: bool | None) -> list[TrueBoxes]:
    """Return the boxes in each label file. `classes` is how many are named, or 0.

    A polygon gives the box around it too, and a repeated line counts once.
    """
    texts = ((path, read_text(path) if path else "") for path in paths)
    files = [{f"{path}:{number}": _numbers(line) for number, line in numbered_lines(text)} for path, text in texts]
    if keypoints is None:
        keypoints = _shows_keypoints({place: numbers for lines in files for place, numbers in lines.items()})

    def parse(place: str, numbers: list[float]) -> tuple[float, ...]:
        try:
            return _parse_yolo_line(numbers[:5] if keypoints else numbers, classes)
        except ValueError as error:
            raise InputError(
                f"{place}: this is not a YOLO label, since {error}. "
                "Write a class, then the box's centre and size, as in `0 0.5 0.5 0.2 0.1`."
            ) from error

    def shape(numbers: list[float]) -> dict[str, Any]:
        return {"keypoints": numbers[5:]} if keypoints else {"polygons": [numbers[1:]]} if numbers[6:] else {}

    def of_file(lines: Mapping[str, list[float]]) -> TrueBoxes:
        things = {
            (parse(place, numbers), tuple(numbers[5:] * (len(numbers) > 6))): numbers
            for place, numbers in lines.items()
        }
        return TrueBoxes([list(thing[0]) for thing in things], shares=True, shapes=list(map(shape, things.values())))

    return list(map(of_file, files))
