"""A folder of images, with a sub-folder for each class where there are labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from optimizer import digests, host
from optimizer.arrays import Array
from optimizer.data.base import Batch, DataSet
from optimizer.files import read_text
from optimizer.options import AnyCase, InputPath, Numbers
from optimizer.signature import Signature, Tensor

_EXTENSIONS = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"})
Size = PositiveInt | tuple[PositiveInt, PositiveInt]


class Images(DataSet):
    images: InputPath
    """The folder. Files that are not images by their extension are passed over."""
    resize: Size | None = None
    """The short side, or `[height, width]`. Without this and `crop`, a fixed input's own size."""
    crop: Size | None = None
    """A centre crop: one side, or `[height, width]`."""
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "lanczos"], AnyCase] = "bilinear"
    scale: float = Field(1 / 255, gt=0)
    """Multiplies the 0 to 255 pixels, before `mean` and `std`. An integer input gets the pixels as they are."""
    mean: Numbers = (0.0,)
    std: Numbers = (1.0,)
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = None
    """The default is read from the model's input."""
    color: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    """The order of the channels, and of `mean` and `std`. A one-channel input gets grey."""
    classes: InputPath | None = None
    """A file with a sub-folder name on each line, from label 0. Without it: the name if a number, else its rank."""

    @model_validator(mode="after")
    def _consistent(self) -> Images:
        if not self.images.is_dir():
            raise ValueError(f"{self.images} is not a folder.")
        if not all(self.std):
            raise ValueError("`std` holds a zero, and pixels are divided by it.")
        return self

    def _files(self) -> list[Path]:
        files = [path for path in digests.files_in(self.images) if path.suffix.lower() in _EXTENSIONS]
        if not files:
            raise self.error(f"there are no images in {self.images} ({', '.join(sorted(_EXTENSIONS))}).")
        return files

    @property
    def labelled(self) -> bool:
        return all(path.parent != self.images for path in self._files())

    def _labels(self, files: list[Path]) -> Array | None:
        if not self.labelled:
            return None
        folders = [path.relative_to(self.images).parts[0] for path in files]
        if self.classes is not None:
            lines = [line.strip() for line in read_text(self.classes).strip().split("\n")]
            numbers = {name: n for n, line in enumerate(lines) for name in (*line.split()[:1], line)}
        elif all(folder.isdecimal() for folder in folders):
            numbers = {folder: int(folder) for folder in folders}
        else:
            numbers = {folder: rank for rank, folder in enumerate(sorted(set(folders)))}
        if unknown := [folder for folder in folders if folder not in numbers]:
            raise self.error(f"the folder `{unknown[0]}` is not listed in {self.classes}. Add it, or move it away.")
        return np.array([numbers[folder] for folder in folders])

    @property
    def _size(self) -> tuple[int, int] | None:
        """The height and width of every image, where the options fix them."""
        if isinstance(self.crop, int):
            return self.crop, self.crop
        return self.crop or (self.resize if isinstance(self.resize, tuple) else None)

    def outline(self) -> list[dict[str, Any]]:
        if self._size is None:
            return []
        shape = ("batch", *self._size, 3) if self.layout == "nhwc" else ("batch", 3, *self._size)
        return [Tensor("", "float32", shape).to_json()]

    def _decode(self, path: Path, tensor: Tensor) -> Array:
        from PIL import Image, ImageOps

        shape = tensor.shape or ("?", 3, "?", "?")
        last = self.layout == "nhwc" or (self.layout is None and shape[1] not in (1, 3) and shape[3] in (1, 3))
        channels, *sides = (shape[3], *shape[1:3]) if last else shape[1:]
        try:
            with Image.open(path) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I;16"):
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("L" if channels == 1 else "RGB")
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise self.error(f"{path} cannot be read as an image ({error}). Repair or remove it.") from error
        size: Any = self.resize or (
            tuple(sides) if self.crop is None and all(isinstance(s, int) for s in sides) else None
        )
        if isinstance(size, int):
            size = tuple(size * side // min(image.size) for side in (image.height, image.width))
        if size is not None:
            image = image.resize(size[::-1], Image.Resampling[self.interpolation.upper()])
        if self.crop is not None and self._size is not None:
            height, width = self._size
            top, left = round((image.height - height) / 2), round((image.width - width) / 2)
            image = image.crop((left, top, left + width, top + height))
        pixels = np.atleast_3d(np.asarray(image))[..., :: -1 if self.color == "bgr" else 1].transpose(2, 0, 1)
        if not {len(self.mean), len(self.std)} <= {1, len(pixels)}:
            raise self.error(f"`mean` and `std` need 1 or {len(pixels)} values for the model's input {tensor}.")
        if tensor.dtype.startswith("float"):
            mean, std = (np.array(values, np.float32)[:, None, None] for values in (self.mean, self.std))
            pixels = (pixels.astype(np.float32, order="C") * np.float32(self.scale) - mean) / std
        return pixels.transpose(1, 2, 0) if last else pixels

    def read(self, inputs: Signature) -> Iterator[Batch]:
        if len(inputs) != 1 or (inputs[0].shape is not None and len(inputs[0].shape) != 4):
            listed = ", ".join(map(str, inputs))
            raise self.error(f"images feed one input of four axes, and the model has {listed}. Use `npz` or `loader`.")
        files, size = self._files(), self.size_for(inputs)
        labels, chosen = self._labels(files), self.chosen(len(files))
        with ThreadPoolExecutor(min(host.cores(), 8)) as pool:
            for start in range(0, len(chosen), size):
                rows = chosen[start : start + size]
                decoded = pool.map(lambda row: self._decode(files[row], inputs[0]), rows)
                # Images of different sizes cannot share a batch.
                for _, group in groupby(zip(rows, decoded, strict=True), key=lambda pair: pair[1].shape):
                    members, pixels = zip(*group, strict=True)
                    yield Batch({inputs[0].name: np.stack(pixels)}, None if labels is None else labels[list(members)])

    def measures(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        every = super().measures(inputs)
        return every if self._size is None else iter([next(every)])
