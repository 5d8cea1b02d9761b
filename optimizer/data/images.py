"""A folder of images, with labels from its sub-folders, a table or COCO annotations."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, model_validator

from optimizer.data import tables
from optimizer.data.base import GROUPS, NAMES, TRUTH, DataSet
from optimizer.data.preparation import Batch
from optimizer.data.preprocessing import PLACEMENTS, Placement, Preprocessing
from optimizer.errors import InputError
from optimizer.frameworks.companions import Companions
from optimizer.options import InputPath
from optimizer.storage import digests
from optimizer.storage.files import read_text
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array
from optimizer.tensors.signature import Signature, Tensor

EXTENSIONS = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"})
_UNREAD_EXTENSIONS = frozenset({".avif", ".dcm", ".exr", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jxl", ".pnm"})


@dataclass(frozen=True)
class _Listing:
    files: list[Path]
    labels: Array | None = None
    groups: list[str] | None = None
    # For each image, rows of x, y, width, height, class and whether it is a crowd.
    boxes: list[list[list[float]]] | None = None


class Images(DataSet, Preprocessing):
    images: InputPath
    """The folder. Files that are not images by their extension are passed over."""
    classes: InputPath | dict[str, NonNegativeInt] | None = None
    """A file with a class on each line, from label 0, or a map of names to labels. Without it, a sub-folder's label is
    its name if that is a number or one of the model's classes, and else its rank."""
    labels: InputPath | None = None
    """A table that lists the images with their labels, in place of sub-folders."""
    column: str = "file"
    """The table's column of file names."""
    label: str = "label"
    """The table's column of class numbers or names."""
    group: str | None = None
    """The table's column that `slices: group` divides the samples by."""
    annotations: InputPath | None = None
    """COCO JSON that lists the images with their boxes, for `map`."""

    raw: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _classes_as_a_list(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("classes"), list):
            return value | {"classes": {str(name): number for number, name in enumerate(value["classes"])}}
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Images:
        if not self.images.is_dir():
            raise ValueError(f"{self.images} is not a folder.")
        if self.labels and self.annotations:
            raise ValueError("give only one of `labels` and `annotations`.")
        if not self.labels and (stray := sorted(self.model_fields_set & {"column", "label", "group"})):
            raise ValueError(f"`{stray[0]}` names a column of the table `labels`, which is not given.")
        return self

    @property
    def adapts(self) -> bool:  # type: ignore[override]
        return not (self.resize or self.crop or self.letterbox or self.max_side)

    def completed(self, model: Companions) -> Self:
        update = {}
        if self.classes is None and not self.annotations:
            named = self._table().columns[self.label] if self.labels else self._folders(self._files())
            wanted = {name.strip() for name in named if not name.strip().isdecimal()}
            known = {name.casefold(): n for n, name in enumerate(model.classes())} if wanted else {}
            if wanted and all(name.casefold() in known for name in wanted):
                update["classes"] = {name: known[name.casefold()] for name in sorted(wanted)}
        return super().completed(model).revised(update)

    def _files(self) -> list[Path]:
        files = [path for path in digests.files_in(self.images) if path.suffix.lower() in EXTENSIONS]
        files = [path for path in files if "__MACOSX" not in path.parts]
        if not files:
            raise self.error(f"there are no images in {self.images} ({', '.join(sorted(EXTENSIONS))}).")
        return files

    def _folders(self, files: list[Path]) -> list[str]:
        """Each file's class folder. Empty unless every file has one."""
        nested = all(path.parent != self.images for path in files)
        return [path.relative_to(self.images).parts[0] for path in files] if nested else []

    def _stray(self, files: list[Path]) -> str | None:
        """Says which images lie beside sub-folders of images, which then give no labels."""
        loose = [path for path in files if path.parent == self.images]
        if len(loose) in (0, len(files)):
            return None
        more = f" (and {len(loose) - 1} more)" if len(loose) > 1 else ""
        return f"{loose[0].name}{more} is in no class folder"

    def warnings(self) -> list[str]:
        try:
            files = self.files_read(self.images)
        except InputError:
            # The step that reads the data reports it.
            files = []
        return self._folder_warnings() + self.depth_warnings(files)

    def _folder_warnings(self) -> list[str]:
        if self.labels or self.annotations:
            return []
        every = [path for path in digests.files_in(self.images) if "__MACOSX" not in path.parts]
        files = [path for path in every if path.suffix.lower() in EXTENSIONS]
        found = []
        if unread := [path for path in every if path.suffix.lower() in _UNREAD_EXTENSIONS]:
            name = unread[0].relative_to(self.images).as_posix()
            found.append(f"images in a format that is not read are left out ({len(unread)}, such as {name})")
        if stray := self._stray(files):
            found.append(f"{stray}, so no image has a label. If the folders are classes, move or remove it")
        elif self.classes and not self._folders(files):
            found.append("`classes` labels nothing, since there are no class folders. Add them, or a `labels` table")
        elif not self.classes:
            found += self._doubtful_ranks(set(self._folders(files)))
        return found

    def _doubtful_ranks(self, folders: set[str]) -> list[str]:
        """Folders that shift the others' labels, where a label is a folder's rank."""
        named = sorted(name for name in folders if not name.isdecimal())
        if not named:
            return []
        if len(named) < len(folders):
            return [f"the folder `{named[0]}` is not a number, so every label is its folder's rank. Give `classes`"]
        present = (path.name for path in self.images.iterdir() if path.is_dir())
        empty = sorted(name for name in present if name not in folders and not name.startswith((".", "__")))
        if empty and empty[0] < named[-1]:
            return [f"the folder `{empty[0]}` has no images, so later classes move down by one. Give `classes`"]
        return []

    @property
    def labelled(self) -> bool:
        return bool(self.labels or (not self.annotations and self._folders(self._files())))

    @property
    def annotated(self) -> bool:
        return self.annotations is not None

    def _numbers(self) -> dict[str, int]:
        if not isinstance(self.classes, Path):
            return self.classes or {}
        lines = tables.class_names(self.classes)
        return {line.split()[0]: n for n, line in enumerate(lines)} | {line: n for n, line in enumerate(lines)}

    def class_names(self) -> list[str]:
        if isinstance(self.classes, Path):
            return tables.class_names(self.classes)
        folders = [] if self.classes or self.labels or self.annotations else sorted(set(self._folders(self._files())))
        names = {number: name for name, number in (self.classes or {}).items()}
        if names:
            return [names.get(number, str(number)) for number in range(max(names) + 1)]
        return [] if all(map(str.isdecimal, folders)) else folders

    def _table(self) -> tables.Table:
        assert self.labels is not None
        groups = [self.group] if self.group else []
        return tables.read(self.labels, [self.column, self.label, *groups], nested=groups)

    def _located(self, name: str, place: str) -> Path:
        path = self.images / name.strip().replace("\\", "/")
        if not path.is_file() or not path.is_relative_to(self.images) or ".." in path.relative_to(self.images).parts:
            raise self.error(f"{place}: `{name}` is not a file in {self.images}. Correct or remove that entry.")
        return path

    def _by_folder(self) -> _Listing:
        files = self._files()
        if self.classes and (stray := self._stray(files)):
            raise self.error(f"{stray}, so `classes` cannot label it. Move it into one, or out of {self.images}.")
        if not (folders := self._folders(files)):
            return _Listing(files)
        numbers = self._numbers() or {
            folder: int(folder) if all(map(str.isdecimal, folders)) else rank
            for rank, folder in enumerate(sorted(set(folders)))
        }
        if unknown := [folder for folder in folders if folder not in numbers]:
            raise self.error(f"the folder `{unknown[0]}` is not listed in `classes`. Add it, or move it away.")
        return _Listing(files, np.array([numbers[folder] for folder in folders]))

    def _by_table(self) -> _Listing:
        table = self._table()
        rows = zip(table.lines, table.columns[self.column], strict=True)
        files = [self._located(name, f"{self.labels}:{line}") for line, name in rows]
        groups = [cell.strip() for cell in table.columns[self.group]] if self.group else None
        return _Listing(files, table.labels(self.label, self._numbers()), groups)

    def _by_annotations(self, path: Path) -> _Listing:
        try:
            document = json.loads(read_text(path))
            named = {category["id"]: category["name"] for category in document.get("categories", ())}
            numbers = self._numbers()
            boxes: dict[Any, list[list[float]]] = {image["id"]: [] for image in document["images"]}
            for box in document["annotations"]:
                label = numbers[named[box["category_id"]]] if numbers else box["category_id"]
                boxes[box["image_id"]].append([*map(float, box["bbox"]), int(label), int(box.get("iscrowd", 0))])
            files = [self._located(image["file_name"], str(path)) for image in document["images"]]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self.error(
                f"{path} is not COCO JSON with `images` and `annotations` that fit ({error!r})."
            ) from error
        return _Listing(files, boxes=list(boxes.values()))

    def files_read(self, folder: Path) -> list[Path]:
        if self.annotations:
            return self._by_annotations(self.annotations).files
        if self.labels:
            table = self._table()
            rows = zip(table.lines, table.columns[self.column], strict=True)
            return [self._located(name, f"{self.labels}:{line}") for line, name in rows]
        return self._files()

    def outline(self) -> list[dict[str, Any]]:
        if self.size is None:
            return []
        shape = ("batch", *self.size, 3) if self.layout == "nhwc" else ("batch", 3, *self.size)
        return [Tensor("", "float32", shape).to_json()]

    def _listing(self) -> _Listing:
        if self.annotations:
            return self._by_annotations(self.annotations)
        return self._by_table() if self.labels else self._by_folder()

    def some_labels(self, inputs: Signature) -> Array | None:
        return self._listing().labels

    def _described(self, batch: Batch, listing: _Listing, rows: Array) -> Batch:
        """With what the listing says of its images."""
        extras = {NAMES: np.array([listing.files[row].relative_to(self.images).as_posix() for row in rows])}
        if listing.groups is not None:
            extras[GROUPS] = np.array([listing.groups[row] for row in rows])
        if listing.boxes is not None:
            placed = zip(rows, batch.extras[PLACEMENTS], strict=True)
            moved = (Placement(*placement).moved(listing.boxes[row]) for row, placement in placed)
            extras[TRUTH] = np.array([json.dumps(boxes.tolist()) for boxes in moved])
        return Batch(batch.feed, None if listing.labels is None else listing.labels[rows], batch.extras | extras)

    def read(self, inputs: Signature) -> Iterator[Batch]:
        listing = self._listing()
        chosen = self.chosen(len(listing.files), listing.labels)
        size = self.size_for(inputs)
        for start in range(0, len(chosen), size):
            rows = chosen[start : start + size]
            for batch in self.prepare([listing.files[row] for row in rows], inputs):
                count = len(batch.extras[PLACEMENTS])
                yield self._described(batch, listing, rows[:count])
                rows = rows[count:]

    def measures(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        every = super().measures(inputs)
        return every if self.size is None else iter([next(every)])
