"""A folder of images, with labels from its sub-folders, a table, annotations or masks."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, starmap
from pathlib import Path
from typing import Any, Self, cast

from pydantic import NonNegativeInt, model_validator

from optimizer.core.options import InputPath
from optimizer.data import annotations as annotation_files
from optimizer.data import masks as mask_files
from optimizer.data import paddle_labels, tables
from optimizer.data.annotations import YAML_SUFFIXES, TrueBoxes
from optimizer.data.base import EXAMPLE
from optimizer.data.file_names import FileFinder
from optimizer.data.folders import class_folders, find_files, folder_classes, folder_labels, loose_files
from optimizer.data.image_warnings import depth_warnings, folder_warnings
from optimizer.data.labels import LabelColumn, match_names, parse_labels, read_class_names, unique_names
from optimizer.data.preprocessing import ImageOptions
from optimizer.data.raw import Listing, RawDataSet
from optimizer.data.records import fold_case
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import Array, InputError, Signature, Tensor, np
from optimizer.runtime.preprocess import image_files
from optimizer.runtime.preprocess.image_files import EXTENSIONS
from optimizer.runtime.preprocess.images import image_input, same_proportions

_THUMBNAIL_SIDE = 256
_TEXT = "text"


class Images(LabelColumn, RawDataSet):
    images: InputPath
    """The folder. Files that are not images by their extension are passed over."""
    classes: InputPath | dict[str, NonNegativeInt] | None = None
    """A file with a class on each line, from label 0, YOLO's `data.yaml`, or a map of names to labels. Without it, a
    sub-folder's label is its name if that is a number or one of the model's classes, and else its rank."""
    labels: InputPath | None = None
    """A table that lists the images with their labels, in place of sub-folders, or one of PaddleOCR's label files. For
    `text-recognition`, the default is the folder's `metadata.csv`."""
    column: str = "file"
    """The table's column of file names. The default is `file`, or `file_name` in a `metadata.csv`."""
    label: str = "label"
    """The table's column of class numbers or names. One that is named `text` is taken as `target`."""
    target: str | None = None
    """In place of `label`: the table's column of the text that each image shows."""
    group: str | None = None
    """The table's column that `slices: group` divides the samples by."""
    annotations: InputPath | None = None
    """True boxes, with any polygons, masks or key points: COCO JSON that lists the images, PaddleOCR's file of
    polygons, a folder of YOLO's label files, or YOLO's `data.yaml`, which stands for `classes` and for the folder that
    has `labels` in place of `images` in its path."""
    masks: InputPath | None = None
    """A folder with an image of each image's classes, under the same name or with `_mask` after it."""
    colors: tuple[mask_files.Color, ...] | None = None
    """The RGB colour of each class in `masks`, from class 0. Without it, a class is a grey or an index in a palette."""

    preprocessing: ImageOptions

    @model_validator(mode="before")
    @classmethod
    def _number_listed_classes(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("classes"), list):
            return value | {"classes": {str(name): number for number, name in enumerate(value["classes"])}}
        return value

    @model_validator(mode="before")
    @classmethod
    def _expand_data_yaml(cls, value: Any) -> Any:
        """Replace a `data.yaml` by its label folder, so that the options, and so the keys, cover every file read."""
        if isinstance(value, dict) and str(value.get("annotations")).lower().endswith(YAML_SUFFIXES):
            folder = annotation_files.yolo_folder(str(value.get("images")))
            return {"classes": value["annotations"]} | value | {"annotations": folder}
        return value

    @model_validator(mode="after")
    def _check_label_source(self) -> Self:
        if not self.images.is_dir():
            raise ValueError(f"{self.images} is not a folder.")
        if len(given := [key for key in ("labels", "annotations", "masks") if getattr(self, key)]) > 1:
            raise ValueError(f"give only one of `{given[0]}` and `{given[1]}`.")
        if self.labels and self.labels.is_dir():
            raise ValueError("`labels` is a table. Give a folder of YOLO's labels as `annotations`, or one of `masks`.")
        if self.masks and not self.masks.is_dir():
            raise ValueError(f"{self.masks} is not a folder of masks.")
        if self.colors and not self.masks:
            raise ValueError("`colors` are those of `masks`, which are not given.")
        if not self.labels and (
            stray := sorted(self.model_fields_set & {"column", "label", "target", "group", "labels_are"})
        ):
            raise ValueError(f"`{stray[0]}` is for a column of the table `labels`, which is not given.")
        if self.target and (stray := sorted(self.model_fields_set & {"label", "classes", "labels_are"})):
            raise ValueError(f"`{stray[0]}` is for classes, and `target` for texts. Remove one.")
        return self

    def for_task(self, name: str) -> Self:
        if name != "text-recognition" or self.annotated:
            return self
        table = self.labels or tables.find_metadata(self.images)
        column = self.label if "label" in self.model_fields_set else _TEXT
        return self.model_copy(update={"labels": table, "target": column}) if table else self

    def with_label_kind(self) -> Self:
        """Return a copy whose options say what its file of labels holds, where that shows."""
        if not (file := self.labels or self.annotations) or file.is_dir():
            return self
        if paddle_labels.has_polygons(file):
            return self.model_copy(update={"annotations": file, "labels": None, "target": None})
        update: dict[str, Any] = {}
        if paddle_labels.is_label_file(file):
            update = {"labels": file, "annotations": None}
            numbers = all(map(str.isdecimal, paddle_labels.read_table(file, "", _TEXT).columns[_TEXT]))
            texts = not (numbers or self.classes)
        elif self.labels:
            names, given = list(map(fold_case, tables.header(file))), "label" in self.model_fields_set
            texts = not self.classes and (self.label == _TEXT if given else _TEXT in names and self.label not in names)
            if "column" not in self.model_fields_set and self.column not in names and "file_name" in names:
                update = {"column": "file_name"}
        else:
            return self
        return self.model_copy(update=update | ({"target": _TEXT} if texts and not self.target else {}))

    @property
    def adapts(self) -> bool:  # type: ignore[override]
        return not self.preprocessing.build().resizes

    def with_model_defaults(self, model: ModelFiles) -> Self:
        own, update = super().with_model_defaults(model).with_label_kind(), {}
        if own.classes is None and not own.annotated:
            named = own._read_table().columns[own.label] if own.labels else own._class_folders()
            wanted = {name.strip() for name in named if not name.strip().isdecimal()}
            if wanted and len(known := match_names(wanted, model.classes())) == len(wanted):
                update["classes"] = dict(sorted(known.items()))
        return own.model_copy(update=update)

    def _image_files(self) -> list[Path]:
        files = find_files(self.images, EXTENSIONS)
        if self.masks and self.masks.is_relative_to(self.images):
            files = sorted(set(files) - set(self._mask_files(self.masks)))
        if not files:
            raise self.error(f"there are no images in {self.images} ({', '.join(sorted(EXTENSIONS))}).")
        return files

    def _class_folders(self) -> list[str]:
        return class_folders(self.images, self._image_files())

    def warnings(self) -> list[str]:
        by_folder = not (self.labels or self.annotated)
        found = folder_warnings(self.images, has_classes=bool(self.classes)) if by_folder else []
        try:
            files = self._images_read()
        except InputError:
            # The step that reads the data reports it.
            return found
        if not self.preprocessing.build().pixel_range:
            found += depth_warnings(files)
        if self.masks and (bare := sorted(set(self._image_files()) - set(files))):
            found.append(f"images that have no mask are left out ({len(bare)}){EXAMPLE}{bare[0].name}")
        return found

    @property
    def labelled(self) -> bool:
        return not self.annotated and bool(self.labels or self._class_folders())

    @property
    def annotated(self) -> bool:
        return bool(self.annotations or self.masks or self.target)

    def _class_numbers(self) -> dict[str, int]:
        if not isinstance(self.classes, Path):
            return self.classes or {}
        # A line may be an id and its description, as ImageNet's are.
        lines = list(enumerate(self.class_names()))
        return unique_names((line.split()[0], n) for n, line in lines) | unique_names((line, n) for n, line in lines)

    def class_names(self) -> list[str]:
        if isinstance(self.classes, Path):
            is_yaml = self.classes.suffix.lower() in YAML_SUFFIXES
            return annotation_files.read_yolo_names(self.classes) if is_yaml else read_class_names(self.classes)
        if names := {number: name for name, number in (self.classes or {}).items()}:
            return [names.get(number, str(number)) for number in range(max(names) + 1)]
        return [] if self.labels or self.annotated else folder_classes(self._class_folders())

    def _read_table(self) -> tables.Table:
        assert self.labels is not None
        label = self.target or self.label
        if paddle_labels.is_label_file(self.labels):
            return paddle_labels.read_table(self.labels, self.column, label)
        return tables.read(self.labels, [self.column, label], self.group, nested=[self.label, self.group])

    def _files_in_table(self, table: tables.Table) -> list[Path]:
        return self._locate((name, f"{self.labels}:{line}") for line, name in table.cells(self.column))

    def _locate(self, names_and_places: Iterable[tuple[str, str]]) -> list[Path]:
        with self._prefix_errors():
            return list(starmap(FileFinder(self.images, EXTENSIONS).find, names_and_places))

    def _make_listing(self, files: Sequence[Path], labels: Array | None = None, **more: Any) -> Listing:
        return Listing(files, [path.relative_to(self.images).as_posix() for path in files], labels, **more)

    def _list_with_boxes(self, files: Sequence[Path], boxes: Sequence[TrueBoxes], names: Mapping[int, str]) -> Listing:
        """Return a listing whose annotations are the boxes, each with its class's name where the data gives one."""

        def annotations(row: int) -> dict[str, Any]:
            return asdict(boxes[row]) | {"names": [names.get(int(box[4])) for box in boxes[row].rows]}

        return self._make_listing(files, annotations=annotations)

    def _list_by_folder(self) -> Listing:
        files = self._image_files()
        if self.classes and (loose := loose_files(self.images, files)):
            stray = loose[0].name + (f" (and {len(loose) - 1} more)" if loose[1:] else "")
            raise self.error(f"{stray} is in no class folder, so `classes` cannot label it. Move it into one, or away.")
        if not (folders := class_folders(self.images, files)):
            return self._make_listing(files)
        numbers = match_names(folders, self._class_numbers()) if self.classes else folder_labels(folders)
        if unknown := [folder for folder in folders if folder not in numbers]:
            raise self.error(f"the folder `{unknown[0]}` is not listed in `classes`. Add it, or move it away.")
        return self._make_listing(files, np.array([numbers[folder] for folder in folders]))

    def _list_by_table(self) -> Listing:
        table = self._read_table()
        files = self._files_in_table(table)
        if self.target:
            texts = table.columns[self.target]
            return self._make_listing(
                files, groups=table.groups(self.group), annotations=lambda row: {_TEXT: texts[row]}
            )
        labels = parse_labels(table, self.label, self._class_numbers(), self.labels_are)
        return self._make_listing(files, labels, groups=table.groups(self.group))

    def _list_by_coco(self, path: Path) -> Listing:
        """List COCO's images. With `classes`, a box gets its category's number there, which is the model's own."""
        coco = annotation_files.read_coco(path)
        files = self._locate((name, str(path)) for name in coco.files)
        if not (numbers := self._class_numbers()):
            return self._list_with_boxes(files, coco.boxes, coco.categories)
        for row in (row for boxes in coco.boxes for row in boxes.rows):
            if (name := coco.categories.get(int(row[4]), str(row[4]))) not in numbers:
                raise self.error(f"{path}: the category `{name}` is not listed in `classes`. Add it.")
            row[4] = numbers[name]
        return self._list_with_boxes(files, coco.boxes, {})

    def _list_by_paddle(self, path: Path) -> Listing:
        table = paddle_labels.read_table(path, "file", "lines")
        files = self._locate((name, f"{path}:{line}") for line, name in table.cells("file"))
        lines = [paddle_labels.parse_lines(label, f"{path}:{line}") for line, label in table.cells("lines")]
        return self._list_with_boxes(files, lines, {})

    def _label_files(self, folder: Path) -> list[Path | None]:
        return annotation_files.find_yolo_files(folder, [path.relative_to(self.images) for path in self._image_files()])

    def _list_by_yolo(self, folder: Path) -> Listing:
        names = self.categories()
        described = isinstance(self.classes, Path) and self.classes.suffix.lower() in YAML_SUFFIXES
        keypoints = annotation_files.has_keypoints(cast("Path", self.classes)) if described else None
        boxes = annotation_files.read_yolo(self._label_files(folder), len(names), keypoints)
        return self._list_with_boxes(self._image_files(), boxes, names)

    def categories(self) -> dict[int, str]:
        if self.annotations and self.annotations.is_dir():
            return dict(enumerate(self.class_names()))
        if not self.annotations or self.classes or paddle_labels.has_polygons(self.annotations):
            return {}
        return annotation_files.read_coco(self.annotations).categories

    def _mask_files(self, folder: Path) -> list[Path]:
        files = find_files(folder, EXTENSIONS)
        return [path for path in files if mask_files.MASK_SUFFIX.search(path.stem)] if folder == self.images else files

    def _masks_by_image(self, folder: Path) -> dict[Path, Path]:
        images = [path.relative_to(self.images) for path in self._image_files()]
        masks = [path.relative_to(folder) for path in self._mask_files(folder)]
        if not (pairs := mask_files.pair_with_images(images, masks)):
            raise self.error(
                f"{folder} has no mask for any image, such as {images[0].with_suffix('.png')} or "
                f"{images[0].with_suffix('')}_mask.png. Rename them, or name the folder that holds them."
            )
        return {self.images / image: folder / mask for image, mask in pairs.items()}

    def _list_by_masks(self, folder: Path) -> Listing:
        images, masks = zip(*self._masks_by_image(folder).items(), strict=True)
        return self._make_listing(images, annotations=lambda row: self._read_mask(masks[row], images[row]))

    def _read_mask(self, path: Path, image: Path) -> dict[str, str]:
        with self._prefix_errors():
            classes, (height, width) = mask_files.read(path, self.colors), image_files.upright_size(image)
        if not same_proportions(classes.shape, (height, width)):
            raise self.error(
                f"{path} is {classes.shape[1]} x {classes.shape[0]}, and its image is {width} x {height}. "
                "Give each mask the shape of its image."
            )
        return mask_files.encode(classes)

    def files_read(self, folder: Path) -> list[Path]:
        files = self._images_read() if folder == self.images else []
        if folder == self.annotations:
            files += filter(None, self._label_files(folder))
        if folder == self.masks:
            files += self._masks_by_image(folder).values()
        return list(dict.fromkeys(files))

    def _images_read(self) -> list[Path]:
        if self.masks or (self.annotations and not self.annotations.is_dir()):
            return list(self.listing().items)
        return self._files_in_table(self._read_table()) if self.labels else self._image_files()

    def outline(self) -> list[dict[str, Any]]:
        if (size := (settings := self.preprocessing.build()).size) is None:
            return []
        shape = ("batch", *size, 3) if settings.layout == "nhwc" else ("batch", 3, *size)
        return [Tensor("", "float32", shape).to_json()]

    def listing(self) -> Listing:
        if self.annotations and paddle_labels.has_polygons(self.annotations):
            return self._list_by_paddle(self.annotations)
        if self.annotations:
            list_boxes = self._list_by_yolo if self.annotations.is_dir() else self._list_by_coco
            return list_boxes(self.annotations)
        if self.masks:
            return self._list_by_masks(self.masks)
        return self._list_by_table() if self.labels else self._list_by_folder()

    def picture(self, name: str) -> dict[str, Any]:
        """Return the image's own `width` and `height`, and a small `jpeg` of it in base64, for the report."""
        pixel_range = self.preprocessing.build().pixel_range
        image = image_files.decode(self.images / name, "RGB", pixel_range=pixel_range).convert("RGB")
        size, file = {"width": image.width, "height": image.height}, io.BytesIO()
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(file, "JPEG", quality=70)
        return size | {"jpeg": base64.b64encode(file.getvalue()).decode()}

    def _extreme_shapes(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        """Yield the smallest and the largest batch of lines or of pages, which `predict` must take at any size."""
        settings, tensor = self.preprocessing.build(), image_input(inputs)
        if len(inputs) > 1 or tensor is None or not (settings.line_height or (self._pages and settings.max_side)):
            return
        step = settings.multiple_of or 1
        least, most = (
            settings.line_widths if settings.line_height else (step, -(-(settings.max_side or 0) // step) * step)
        )
        for rows, side in ((1, least), (self.batch_size_for(inputs), most)):
            sides, channels = (settings.line_height or side, side), settings.channels(tensor)
            shape = (rows, *sides, channels) if settings.channels_last(tensor) else (rows, channels, *sides)
            yield from [{tensor.name: shape}] * tensor.admits(shape, any_batch=True)

    def spanned_shapes(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        return chain(self.batch_shapes(inputs), self._extreme_shapes(inputs))

    def batch_shapes(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        every = super().batch_shapes(inputs)
        return every if self.preprocessing.build().size is None else iter([next(every)])
