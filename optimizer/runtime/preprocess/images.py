"""From an image file to a model's input: decoding, resizing and normalising."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from optimizer.runtime import Array, InputError, Signature, Tensor, np
from optimizer.runtime.cpu import cores
from optimizer.runtime.preprocess import Batch, Preprocessor, image_files
from optimizer.runtime.settings import Count, Numbers, Range

Size = Count | tuple[Count, Count]
_PIXEL_MASK = "pixel_mask"
# Among a batch's extras: each image's height and width as the model sees it, and the numbers of its `Placement`.
INPUT_SIZES, PLACEMENTS = "frames", "placements"


class Placement(NamedTuple):
    """An image's own size, and where it lies in the model's input: its point (x, y) is at (x, y) * zoom + shift."""

    height: float
    width: float
    zoom_x: float
    zoom_y: float
    shift_x: float
    shift_y: float

    def to_image(self, corners: Array) -> Array:
        """Move rows of x1, y1, x2, y2 from the input's pixels to the image's own."""
        return np.asarray((corners - (self.shift_x, self.shift_y) * 2) / ((self.zoom_x, self.zoom_y) * 2))


@dataclass(frozen=True)
class _PreparedImage:
    pixels: Array
    height: int
    width: int
    placement: Placement


def same_proportions(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether an image of one height and width may be a resized copy of one of the other."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= sum(first) + sum(second)


def _pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def image_input(inputs: Signature) -> Tensor | None:
    """Return the one input that takes images. None if there are others, but for a mask of its padding."""
    found = [tensor for tensor in inputs if tensor.name != _PIXEL_MASK]
    return found[0] if len(found) == 1 and (found[0].shape is None or len(found[0].shape) == 4) else None


def _full_mask(tensor: Tensor, images: Sequence[_PreparedImage]) -> Array:
    """Return a mask of ones. Images of different sizes share no batch, so none is padded."""
    stated = (tensor.shape or ("?",) * 3)[1:]
    first = (images[0].height, images[0].width)
    sides = (own if isinstance(own, int) else side for own, side in zip(stated, first, strict=False))
    return np.ones((len(images), *sides), tensor.dtype)


class ImagePreprocessor(Preprocessor):
    kind = "images"
    packages = ("pillow",)

    resize: Size | None = None
    """The short side, or `[height, width]`. The default is the model's own, or else a fixed input's size."""
    crop: Size | None = None
    """A centre crop: one side, or `[height, width]`."""
    letterbox: Size | None = None
    """Fit the whole image into this size, centred, and fill the rest with `fill`."""
    fill: Annotated[int, Range(ge=0, le=255)] = 114
    """The grey of the letterbox's margins."""
    max_side: Count | None = None
    """Shrink the image further if its long side would be above this."""
    multiple_of: Count | None = None
    """Round the resized height and width to a multiple of this."""
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    """The filter for resizing."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits, which become 0 and 255 with every level kept. Float,
    signed and 32-bit images need it. Without it, a 16-bit image gives its high 8 bits."""
    scale: Annotated[float, Range(gt=0)] = 1 / 255
    """Multiplies the 0 to 255 pixels, before `mean` and `std`. An integer input gets the pixels as they are."""
    mean: Numbers = (0.0,)
    """Subtracted from each channel."""
    std: Numbers = (1.0,)
    """Divides each channel."""
    layout: Literal["nchw", "nhwc"] | None = None
    """The default is read from the model's input."""
    color: Literal["rgb", "bgr"] = "rgb"
    """The order of the channels, and of `mean` and `std`. A one-channel input gets grey."""
    guessed: bool = False
    """These settings are a guess, and every run warns of that. `optimize init` writes it. Remove it to confirm them."""

    def __post_init__(self) -> None:
        if not all(self.std):
            raise ValueError("`std` holds a zero, and pixels are divided by it.")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("`pixel_range` is `[black, white]`, with the lower value first.")
        if self.letterbox and (self.resize or self.crop or self.max_side or self.multiple_of):
            raise ValueError("`letterbox` sets the size by itself. Remove `resize`, `crop`, `max_side`, `multiple_of`.")

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of every image, where the options fix them."""
        if fixed := self.letterbox or self.crop:
            return _pair(fixed)
        return self._resized_size(1, 1, ()) if isinstance(self.resize, tuple) else None

    def input_size(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return the height and width of every image, where the options or the input fix them."""
        shape = tensor.shape or ()
        sides = [side for side in (shape[1:3] if self.channels_last(tensor) else shape[2:]) if isinstance(side, int)]
        return self.size or ((sides[0], sides[1]) if len(sides) == 2 else None)

    def channels_last(self, tensor: Tensor) -> bool:
        shape = tensor.shape or ("?", 3, "?", "?")
        stated = tensor.pixels or self.layout == "nhwc"
        return stated or (self.layout is None and shape[1] not in (1, 3) and shape[3] in (1, 3))

    def _resized_size(self, height: int, width: int, sides: Any) -> tuple[int, int]:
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
        """Yield batches. An item is an image's path, a PIL image, or an array of its pixels in RGB."""
        if (tensor := image_input(inputs)) is None:
            listed = ", ".join(map(str, inputs))
            raise InputError(f"images feed one input of four axes, and the model has {listed}. Use `npz` or `loader`.")
        # A PIL image reads its file when it is first used, which two threads must not do at once.
        with ThreadPoolExecutor(min(cores(), 8) if all(map(image_files.is_path, items)) else 1) as pool:
            prepared = list(pool.map(lambda item: self._prepare_one(item, tensor), items))
        # Images of different sizes cannot share a batch.
        for _, group in groupby(prepared, key=lambda image: image.pixels.shape):
            images = list(group)
            sizes = np.array([(image.height, image.width) for image in images])
            extras = {INPUT_SIZES: sizes, PLACEMENTS: np.array([image.placement for image in images], float)}
            feed = {mask.name: _full_mask(mask, images) for mask in inputs if mask.name == _PIXEL_MASK}
            yield Batch({tensor.name: np.stack([image.pixels for image in images])} | feed, extras=extras)

    def _prepare_one(self, item: Any, tensor: Tensor) -> _PreparedImage:
        from PIL import Image

        shape = tensor.shape or ("?", 3, "?", "?")
        last = self.channels_last(tensor)
        channels, *sides = (shape[3], *shape[1:3]) if last else shape[1:]
        original = image_files.decode(item, "L" if channels == 1 else "RGB", pixel_range=self.pixel_range)
        height, width = self._resized_size(original.height, original.width, sides)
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
            raise InputError(f"`mean` and `std` need 1 or {len(pixels)} values for the model's input {tensor}.")
        if tensor.dtype.startswith("float"):
            mean, std = (np.array(values, np.float32)[:, None, None] for values in (self.mean, self.std))
            pixels = (pixels.astype(np.float32, order="C") * np.float32(self.scale) - mean) / std
        placement = Placement(original.height, original.width, *zoom, *shift)
        return _PreparedImage(pixels.transpose(1, 2, 0) if last else pixels, height, width, placement)
