"""Pictures of turned rectangles and ellipses, with masks, key points and turned boxes in YOLO's and COCO's labels."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

NAMES = ["rectangle", "ellipse"]
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_ROUND = np.column_stack([np.cos(_ANGLES := np.linspace(0, 2 * np.pi, 20, endpoint=False)), np.sin(_ANGLES)])


def _thing(random: np.random.Generator, centre: Any, pen: ImageDraw.ImageDraw) -> dict[str, Any]:
    kind, angle = int(random.integers(2)), random.uniform(-1.2, 1.2)
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    axes *= np.array([[random.uniform(22, 34)], [random.uniform(10, 17)]])
    outline = centre + (_ROUND if kind else _CORNERS) @ axes
    pen.polygon(outline.ravel().tolist(), tuple(random.integers(110, 255, 3).tolist()))
    points = centre + np.array([[-1, 0], [0, 0], [1, 0]]) @ axes
    return {"class": kind, "outline": outline, "turned": centre + _CORNERS @ axes, "points": points}


def _yolo_line(thing: dict[str, Any], head: str, size: Any) -> str:
    numbers = (thing["turned" if head == "obb" else "outline"] / size).ravel()
    if head == "pose":
        low, high = thing["outline"].min(axis=0) / size, thing["outline"].max(axis=0) / size
        numbers = [*(low + high) / 2, *(high - low), *np.column_stack([thing["points"] / size, [2] * 3]).ravel()]
    return " ".join(map(str, [thing["class"], *np.round(numbers, 6)]))


def _coco_annotation(thing: dict[str, Any], image: int, number: int) -> dict[str, Any]:
    x, y = (outline := thing["outline"]).T
    return {
        "id": number,
        "image_id": image,
        "category_id": thing["class"] + 1,
        "iscrowd": 0,
        "bbox": [*outline.min(axis=0), *np.ptp(outline, axis=0)],
        "area": abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2,
        "segmentation": [outline.ravel().tolist()],
        "keypoints": np.column_stack([thing["points"], [2] * 3]).ravel().tolist(),
        "num_keypoints": 3,
        "turned": thing["turned"].tolist(),
    }


def write(folder: Path, head: str, counts: dict[str, int]) -> Path:
    """Write each split for this head, which is seg, pose or obb. Returns its `data.yaml`."""
    for seed, (split, count) in enumerate(counts.items()):
        random, images, annotations = np.random.default_rng(seed), [], []
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            size = random.permutation([192, random.integers(160, 193)])
            picture = Image.fromarray(random.integers(0, 60, (size[1], size[0], 3), np.uint8))
            cells = random.permutation(_CORNERS)[: random.integers(1, 4)]
            things = [
                _thing(random, size / 2 + cell * random.uniform(36, 41, 2), ImageDraw.Draw(picture)) for cell in cells
            ]
            picture.save(folder / f"images/{split}/{number}.png")
            (folder / f"labels/{split}/{number}.txt").write_text(
                "\n".join(_yolo_line(each, head, size) for each in things)
            )
            images.append(
                {"id": number, "file_name": f"{number}.png", "width": picture.width, "height": picture.height}
            )
            annotations += [_coco_annotation(each, number, len(annotations) + n) for n, each in enumerate(things, 1)]
        categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]
        (folder / f"coco-{split}.json").write_text(
            json.dumps({"images": images, "annotations": annotations, "categories": categories})
        )
    points = "kpt_shape: [3, 3]\n" * (head == "pose")
    (config := folder / "data.yaml").write_text(
        f"path: {folder}\ntrain: images/train\nval: images/val\nnames: {NAMES}\n{points}"
    )
    return config
