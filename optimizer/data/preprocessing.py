"""From an image file to a model's input: decoding, resizing and normalising."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, model_validator

from optimizer.data import decoding
from optimizer.data.preparation import Batch, Preparation
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase, Numbers
from optimizer.system import host
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array
from optimizer.tensors.signature import Signature, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

Size = PositiveInt | tuple[PositiveInt, PositiveInt]
_DEPTH_PROBES = 8
_PIXEL_MASK = "pixel_mask"
# The model's own preprocessing fills in each of these groups, unless the recipe gives any option of it.
OPTION_GROUPS = (
    ("resize", "crop", "letterbox", "max_side", "multiple_of", "interpolation"),
    ("scale", "mean", "std"),
    ("color",),
)
# Among a batch's extras: each image's height and width as the model sees it, and the numbers of its `Placement`.
FRAMES, PLACEMENTS = "frames", "placements"


class Placement(NamedTuple):
    """An image's own size, and where it lies in the model's input: its point (x, y) is at (x, y) * zoom + shift."""

    height: float
    width: float
    zoom_x: float
    zoom_y: float
    shift_x: float
    shift_y: float

    def has_shape_of(self, height: float, width: float) -> bool:
        """Whether the image is one of that size, or a resized copy of one."""
        return abs(height * self.width - width * self.height) <= height + width + self.height + self.width

    def moved(self, boxes: list[list[float]]) -> Array:
        """Rows of x, y, width, height, class and crowd, moved from the image's own pixels to the input's."""
        zoom = (self.zoom_x, self.zoom_y)
        return np.asarray(np.reshape(boxes, (-1, 6)) * (*zoom, *zoom, 1, 1) + (self.shift_x, self.shift_y, 0, 0, 0, 0))

    def restored(self, corners: Array) -> Array:
        """Rows of x1, y1, x2, y2, moved from the input's pixels to the image's own."""
        return np.asarray((corners - (self.shift_x, self.shift_y) * 2) / ((self.zoom_x, self.zoom_y) * 2))


@dataclass(frozen=True)
class Prepared:
    pixels: Array
    height: int
    width: int
    placement: Placement


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def image_input(inputs: Signature) -> Tensor | None:
    """The one input that takes images. None if there are others, but for a mask of the pixels that are not padding."""
    found = [tensor for tensor in inputs if tensor.name != _PIXEL_MASK]
    return found[0] if len(found) == 1 and (found[0].shape is None or len(found[0].shape) == 4) else None


def _full_mask(tensor: Tensor, images: Sequence[Prepared]) -> Array:
    """Images of different sizes share no batch, so none is padded."""
    stated = (tensor.shape or ("?",) * 3)[1:]
    sides = (
        own if isinstance(own, int) else side
        for own, side in zip(stated, (images[0].height, images[0].width), strict=False)
    )
    return np.ones((len(images), *sides), tensor.dtype)


class Preprocessing(Preparation):
    kind: ClassVar[str] = "images"

    resize: Size | None = None
    """The short side, or `[height, width]`. The default is the model's own, or else a fixed input's size."""
    crop: Size | None = None
    """A centre crop: one side, or `[height, width]`."""
    letterbox: Size | None = None
    """Fit the whole image into this size, centred, and fill the rest with `fill`."""
    fill: int = Field(114, ge=0, le=255)
    """The grey of the letterbox's margins."""
    max_side: PositiveInt | None = None
    """Shrink the image further if its long side would be above this."""
    multiple_of: PositiveInt | None = None
    """Round the resized height and width to a multiple of this."""
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest", "lanczos"], AnyCase] = "bilinear"
    """The filter for resizing."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits, which become 0 and 255 with every level kept. Float,
    signed and 32-bit images need it. Without it, a 16-bit image gives its high 8 bits."""
    scale: float = Field(1 / 255, gt=0)
    """Multiplies the 0 to 255 pixels, before `mean` and `std`. An integer input gets the pixels as they are."""
    mean: Numbers = (0.0,)
    """Subtracted from each channel."""
    std: Numbers = (1.0,)
    """Divides each channel."""
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = None
    """The default is read from the model's input."""
    color: Annotated[Literal["rgb", "bgr"], AnyCase] = "rgb"
    """The order of the channels, and of `mean` and `std`. A one-channel input gets grey."""
    guessed: bool = False
    """These settings are a guess, and every run warns of that. `optimize init` writes it. Remove it to confirm them."""

    @property
    def packages(self) -> tuple[str, ...]:
        return ("pillow",)

    @classmethod
    def for_model(cls, model: Companions, inputs: Signature) -> Self | None:
        shape = image.shape if (image := image_input(inputs)) else None
        if shape and len(shape) == 4 and {shape[1], shape[3]} & {1, 3}:
            return cls().completed(model)
        return None

    def _open_groups(self) -> list[tuple[str, ...]]:
        return [group for group in OPTION_GROUPS if self.model_fields_set.isdisjoint(set(group) - {"interpolation"})]

    def _left_out(self, options: Mapping[str, Any]) -> dict[str, Any]:
        keys = (key for group in self._open_groups() for key in group if key not in self.model_fields_set)
        return {key: options[key] for key in keys if key in options}

    def with_defaults(self, options: Mapping[str, Any]) -> Self:
        return self.revised(self._left_out(options))

    def completed(self, model: Companions) -> Self:
        # The default colour order is no reason to look for files.
        if any(group != ("color",) for group in self._open_groups()):
            return self.with_defaults(model.preprocessing())
        return self

    def guess(self, defaults: Mapping[str, Any], inputs: Signature) -> dict[str, Any]:
        settings = self.with_defaults(defaults)
        if self.guessed or len(self._open_groups()) == len(OPTION_GROUPS):
            keys = settings.model_fields_set - {"guessed"}
            keys |= (
                {"scale", "mean", "std"} if (image_input(inputs) or inputs[0]).dtype.startswith("float") else {"color"}
            )
        else:
            keys = set(self._left_out(defaults))
        return settings.model_dump(mode="json", include=keys)

    @model_validator(mode="after")
    def _usable(self) -> Preprocessing:
        if not all(self.std):
            raise ValueError("`std` holds a zero, and pixels are divided by it.")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("`pixel_range` is `[black, white]`, with the lower value first.")
        if self.letterbox and (self.resize or self.crop or self.max_side or self.multiple_of):
            raise ValueError("`letterbox` sets the size by itself. Remove `resize`, `crop`, `max_side`, `multiple_of`.")
        return self

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of every image, where the options fix them."""
        if fixed := self.letterbox or self.crop:
            return _pair(fixed)
        return self._resized(1, 1, ()) if isinstance(self.resize, tuple) else None

    def frame(self, tensor: Tensor) -> tuple[int, int] | None:
        """The height and width of every image, where the options or the input fix them."""
        shape = tensor.shape or ()
        sides = [side for side in (shape[1:3] if self.channels_last(tensor) else shape[2:]) if isinstance(side, int)]
        return self.size or ((sides[0], sides[1]) if len(sides) == 2 else None)

    def channels_last(self, tensor: Tensor) -> bool:
        shape = tensor.shape or ("?", 3, "?", "?")
        stated = tensor.pixels or self.layout == "nhwc"
        return stated or (self.layout is None and shape[1] not in (1, 3) and shape[3] in (1, 3))

    def _open(self, item: Any, mode: str) -> Image:
        try:
            return decoding.decode(item, mode, pixel_range=self.pixel_range)
        except decoding.UnusableImageError as error:
            raise self.error(str(error)) from error

    def depth_warnings(self, files: Sequence[Path]) -> list[str]:
        """Of 16-bit files that use 12 bits or fewer. A cached run asks too, so only a few, evenly spread, are read."""
        if self.pixel_range:
            return []
        probed, brightest = files[:: len(files) // _DEPTH_PROBES + 1], 0
        for path in probed:
            try:
                peak = decoding.peak_of_16_bits(path)
            except decoding.UnusableImageError:
                # It is reported if it is among the samples.
                continue
            if peak is None or peak >= 2**12:
                return []
            brightest = max(brightest, peak)
        if not brightest:
            return []
        return [
            f"the images have 16 bits, and {len(probed)} of them have no pixel above {brightest}, so they are read as "
            "almost black. Say which values are black and white, as in `pixel_range: [0, 4095]`"
        ]

    def _resized(self, height: int, width: int, sides: Any) -> tuple[int, int]:
        if self.letterbox:
            zoom = min(side / own for side, own in zip(_pair(self.letterbox), (height, width), strict=True))
            return max(round(height * zoom), 1), max(round(width * zoom), 1)
        if isinstance(self.resize, tuple):
            height, width = self.resize
        elif self.resize:
            height, width = (self.resize * side // min(height, width) for side in (height, width))
        elif not self.crop and sides and all(isinstance(side, int) for side in sides):
            return sides[0], sides[1]
        zoom = min((self.max_side or np.inf) / max(height, width), 1)
        step = self.multiple_of or 1
        return max(round(height * zoom / step), 1) * step, max(round(width * zoom / step), 1) * step

    def prepare(self, items: Sequence[Any], inputs: Signature) -> Iterator[Batch]:
        """Each item is an image's path, a PIL image, or an array of its pixels in RGB."""
        if (tensor := image_input(inputs)) is None:
            listed = ", ".join(map(str, inputs))
            raise self.error(f"images feed one input of four axes, and the model has {listed}. Use `npz` or `loader`.")
        # A PIL image reads its file when it is first used, which two threads must not do at once.
        with ThreadPoolExecutor(min(host.cores(), 8) if all(map(decoding.is_path, items)) else 1) as pool:
            prepared = list(pool.map(lambda item: self.prepare_one(item, tensor), items))
        # Images of different sizes cannot share a batch.
        for _, group in groupby(prepared, key=lambda image: image.pixels.shape):
            images = list(group)
            extras = {
                FRAMES: np.array([(image.height, image.width) for image in images]),
                PLACEMENTS: np.array([image.placement for image in images], float),
            }
            feed = {mask.name: _full_mask(mask, images) for mask in inputs if mask.name == _PIXEL_MASK}
            yield Batch({tensor.name: np.stack([image.pixels for image in images])} | feed, extras=extras)

    def prepare_one(self, item: Any, tensor: Tensor) -> Prepared:
        from PIL import Image

        shape = tensor.shape or ("?", 3, "?", "?")
        last = self.channels_last(tensor)
        channels, *sides = (shape[3], *shape[1:3]) if last else shape[1:]
        original = self._open(item, "L" if channels == 1 else "RGB")
        height, width = self._resized(original.height, original.width, sides)
        image = original.resize((width, height), Image.Resampling[self.interpolation.upper()])
        zoom = (width / original.width, height / original.height)
        shift = (0, 0)
        if frame := self.letterbox or self.crop:
            height, width = _pair(frame)
            shift = (-round((image.width - width) / 2), -round((image.height - height) / 2))
            canvas = Image.new(image.mode, (width, height), (self.fill if self.letterbox else 0,) * len(image.mode))
            canvas.paste(image, shift)
            image = canvas
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
        if image.mode == "F":
            # Filters overshoot, which 8-bit pixels cannot.
            pixels = pixels.clip(0, 255).repeat(1 if channels == 1 else 3, axis=0)
            if not tensor.dtype.startswith("float"):
                pixels = np.rint(pixels).astype(np.uint8)
        if self.color == "bgr" and not tensor.pixels:
            pixels = pixels[::-1]
        if not {len(self.mean), len(self.std)} <= {1, len(pixels)}:
            raise self.error(f"`mean` and `std` need 1 or {len(pixels)} values for the model's input {tensor}.")
        if tensor.dtype.startswith("float"):
            mean, std = (np.array(values, np.float32)[:, None, None] for values in (self.mean, self.std))
            pixels = (pixels.astype(np.float32, order="C") * np.float32(self.scale) - mean) / std
        placement = Placement(original.height, original.width, *zoom, *shift)
        return Prepared(pixels.transpose(1, 2, 0) if last else pixels, height, width, placement)
