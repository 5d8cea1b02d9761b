"""From an image file to a model's input: decoding, resizing and normalising."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from optimizer.runtime import Array, InputError, Signature, Tensor, np
from optimizer.runtime.preprocess import Batch, Encoded, image_files, resampling
from optimizer.runtime.preprocess.image_sizes import ImageGeometry, pair
from optimizer.runtime.settings import Numbers, Range

if TYPE_CHECKING:
    from PIL.Image import Image

# Transformers' names for an image and for the mask of its padding.
PIXELS, PIXEL_MASK = "pixel_values", "pixel_mask"
# Among a batch's extras: each image's height and width as the model sees it, and the numbers of its `Placement`.
INPUT_SIZES, PLACEMENTS = "frames", "placements"
_STRIP = 8


class Placement(NamedTuple):
    """An image's own size, and where it lies in the model's input: its point (x, y) is at (x, y) * zoom + shift."""

    height: float
    width: float
    zoom_x: float
    zoom_y: float
    shift_x: float
    shift_y: float

    def moved(self, x: float, y: float) -> Placement:
        return self._replace(shift_x=self.shift_x + x, shift_y=self.shift_y + y)

    def to_image(self, points: Array) -> Array:
        """Move points from the input's pixels to the image's own. Their last axis has pairs of x and y."""
        pairs = points.shape[-1] // 2
        return np.asarray((points - (self.shift_x, self.shift_y) * pairs) / ((self.zoom_x, self.zoom_y) * pairs))


class _PreparedImage(NamedTuple):
    pixels: Array
    placement: Placement
    # False for what was added after normalising.
    real: Array


def same_proportions(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether an image of one height and width may be a resized copy of one of the other."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= sum(first) + sum(second)


def image_input(inputs: Signature) -> Tensor | None:
    """Return the one input that takes images. None if there are others, but for a mask of its padding."""
    found = [tensor for tensor in inputs if tensor.name != PIXEL_MASK]
    return found[0] if len(found) == 1 and (found[0].shape is None or len(found[0].shape) == 4) else None


def _pixel_mask(tensor: Tensor, images: Sequence[_PreparedImage]) -> Array:
    """Return the mask of the images' padding, at the input's own size if that is fixed."""
    stated, own = (tensor.shape or ("?",) * 3)[1:], images[0].real.shape
    height, width = (fixed if isinstance(fixed, int) else side for fixed, side in zip(stated, own, strict=False))
    masks = [resampling.resize(image.real.astype(np.uint8), height, width, "nearest") for image in images]
    return np.stack(masks).astype(tensor.dtype)


class ImagePreprocessor(ImageGeometry):
    kind = "images"
    packages = ("pillow",)

    interpolation: Literal["bilinear", "bicubic", "nearest", "nearest-exact", "lanczos"] = "bilinear"
    """The filter for resizing. `nearest-exact` is PyTorch's, which breaks ties otherwise than Pillow's `nearest`."""
    antialias: bool = True
    """Smooth when shrinking, as Pillow does. OpenCV does not."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits, which become 0 and 255 with every level kept. Float,
    signed and 32-bit images need it. Without it, a 16-bit image gives its high 8 bits."""
    transparency: Literal["drop", "contrast"] = "drop"
    """`contrast` lays a transparent image on white, or on black if what it shows is light. `drop` ignores alpha."""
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(self.std):
            raise ValueError("`std` holds a zero, and pixels are divided by it.")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise ValueError("`pixel_range` is `[black, white]`, with the lower value first.")
        if self.interpolation == "lanczos" and not self.antialias:
            raise ValueError("`lanczos` always smooths. Set `antialias: true`, or choose another filter.")

    def input_size(self, tensor: Tensor) -> tuple[int, int] | None:
        """Return the height and width of every image, where the options or the input fix them."""
        shape = tensor.shape or ()
        sides = [side for side in (shape[1:3] if self.channels_last(tensor) else shape[2:]) if isinstance(side, int)]
        return self.size or ((sides[0], sides[1]) if len(sides) == 2 else None)

    def channels_last(self, tensor: Tensor) -> bool:
        shape = tensor.shape or ("?", 3, "?", "?")
        stated = tensor.pixels or self.layout == "nhwc"
        return stated or (self.layout is None and shape[1] not in (1, 3) and shape[3] in (1, 3))

    def channels(self, tensor: Tensor) -> int:
        return 1 if tensor.shape and tensor.shape[3 if self.channels_last(tensor) else 1] == 1 else 3

    def target_size(self, height: int, width: int, tensor: Tensor) -> tuple[int, int]:
        """Return the size that an image is resized to, before it is cropped or padded."""
        return (None if self.sets_size else self.input_size(tensor)) or self.resized_size(height, width)

    @property
    def margin_color(self) -> tuple[int, ...]:
        return (((self.fill,) if self.letterbox else self.crop_fill) * 3)[:3]

    def frame_of(self, height: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the height and width of a resized image's crop or letterbox, and the x and y of its corner there."""
        frame = pair(self.letterbox or self.crop or (height, width))
        return frame, (self.offset(width, frame[1]), self.offset(height, frame[0]))

    def placement_in(self, size: Sequence[int], exact: Placement) -> Placement:
        """Return where an image counts as lying in an input of this height and width."""
        if self.placement == "exact":
            return exact
        return Placement(exact.height, exact.width, size[1] / exact.width, size[0] / exact.height, 0, 0)

    def read(self, items: Sequence[Any], inputs: Signature) -> list[Encoded]:
        """An item is an image's path or bytes, a PIL image, or an array of its pixels in RGB."""
        if (tensor := image_input(inputs)) is None:
            listed = ", ".join(map(str, inputs))
            raise InputError(f"images feed one input of four axes, and the model has {listed}. Use `npz` or `loader`.")
        return [Encoded(image, image.pixels.shape) for image in (self._prepare_one(item, tensor) for item in items)]

    def collate(self, items: Sequence[Encoded], inputs: Signature, length: int = 0) -> Batch:
        images: list[_PreparedImage] = [item.value for item in items]
        sizes = np.array([image.real.shape for image in images])
        extras = {INPUT_SIZES: sizes, PLACEMENTS: np.array([image.placement for image in images], float)}
        pixels = np.stack([image.pixels for image in images]) if images[1:] else images[0].pixels[None]
        feed = {t.name: _pixel_mask(t, images) if t.name == PIXEL_MASK else pixels for t in inputs}
        return Batch(feed, extras=extras)

    def _resize(self, image: Image, height: int, width: int) -> Image:
        from PIL import Image

        if height * width > image_files.MAX_PIXELS:
            raise InputError(
                f"an image of {image.width} x {image.height} would become {width} x {height}. Set `max_side`."
            )
        if image.size == (width, height):
            return image
        if self.antialias and self.interpolation != "nearest-exact":
            return image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        return Image.fromarray(resampling.resize(np.asarray(image), height, width, self.interpolation))

    def _frame(self, pixels: Array, size: tuple[int, int], corner: tuple[int, int]) -> Array:
        """Return `[height, width, channels]` of this size, with the image's corner at this x and y."""
        (left, top), (height, width) = corner, size
        inside = pixels[max(-top, 0) :, max(-left, 0) :][:height, :width]
        if inside.shape[:2] == size:
            return inside
        framed = np.empty((height, width, pixels.shape[2]), pixels.dtype)
        framed[:] = np.tile(self.margin_color[: pixels.shape[2]], (width, 1)).astype(pixels.dtype)
        framed[max(top, 0) :, max(left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
        return framed

    def normalise(self, pixels: Array, tensor: Tensor) -> Array:
        """Return the values that the input takes for `[height, width, channels]`, with the channels first."""
        pixels = pixels.transpose(2, 0, 1)
        if pixels.dtype.kind == "f":
            # Filters overshoot, which 8-bit pixels cannot.
            pixels = pixels.clip(0, 255).repeat(self.channels(tensor), axis=0)
            if not tensor.dtype.startswith("float"):
                pixels = np.rint(pixels).astype(np.uint8)
        if self.color == "bgr" and not tensor.pixels:
            pixels = pixels[::-1]
        if not {len(self.mean), len(self.std)} <= {1, len(pixels)}:
            raise InputError(f"`mean` and `std` need 1 or {len(pixels)} values for the model's input {tensor}.")
        if not tensor.dtype.startswith("float"):
            return pixels
        values = pixels.astype(np.float32, order="C")
        for step, numbers, neutral in (
            (np.multiply, [self.scale], 1),
            (np.subtract, self.mean, 0),
            (np.divide, self.std, 1),
        ):
            if set(numbers) != {neutral}:
                step(values, np.array(numbers, np.float32)[:, None, None], out=values)
        return values

    def _pad(self, pixels: Array) -> tuple[Array, Array, Array]:
        """Return normalised pixels with their padding, which of those are real, and where the real ones start."""
        own = np.array(pixels.shape[1:])
        if not self.pads:
            return pixels, np.broadcast_to(True, pixels.shape[1:]), 0 * own
        if (added := self.padded_size(*own) - own).min() < 0:
            raise InputError(f"the resized image is {own[1]} x {own[0]}, which is larger than `pad_to`. Raise that.")
        before = added // 2 if self.pad_multiple else 0 * added
        margins = list(zip(before, added - before, strict=True))
        mode: Literal["symmetric", "constant"] = "symmetric" if self.mirror_multiple else "constant"
        return np.pad(pixels, [(0, 0), *margins], mode), np.pad(np.ones(own, bool), margins), before[::-1]

    def open(self, item: Any, mode: str = "RGB") -> Image:
        """Return the upright image at its own size."""
        return image_files.decode(item, mode, pixel_range=self.pixel_range, backed=self.transparency == "contrast")

    def _resized(self, item: Any, tensor: Tensor) -> tuple[Array, Placement]:
        """Return the pixels after resizing, as `[height, width, channels]`, and where the image lies in them."""
        mode = "L" if self.channels(tensor) == 1 else "RGB"
        image = original = self.open(item, mode)
        left = top = 0
        if self.pad_strips and image.width > _STRIP * image.height:
            top = (2 * image.width // _STRIP - image.height) // 2
            image = image.crop((0, -top, image.width, image.height + top))
        if self.precrop:
            side = max(int(self.precrop * min(image.size)), 1)
            left, down = self.offset(image.width, side), self.offset(image.height, side)
            image, top = image.crop((-left, -down, side - left, side - down)), top + down
        size = self.target_size(image.height, image.width, tensor)
        resized = self._resize(image, *size)
        if self.thumbnail:
            resized = self._resize(resized, *self.thumbnail_size(*size))
        zoom_x, zoom_y = resized.width / image.width, resized.height / image.height
        placement = Placement(original.height, original.width, zoom_x, zoom_y, left * zoom_x, top * zoom_y)
        return np.atleast_3d(np.asarray(resized)), placement

    def framed(self, item: Any, tensor: Tensor) -> tuple[Array, Placement]:
        """Return the same after cropping or letterboxing."""
        pixels, placement = self._resized(item, tensor)
        size, corner = self.frame_of(*pixels.shape[:2])
        return self._frame(pixels, size, corner), placement.moved(*corner)

    def _prepare_one(self, item: Any, tensor: Tensor) -> _PreparedImage:
        pixels, placement = self.framed(item, tensor)
        values, real, corner = self._pad(self.normalise(pixels, tensor))
        placement = self.placement_in(real.shape, placement.moved(*corner))
        return _PreparedImage(values.transpose(1, 2, 0) if self.channels_last(tensor) else values, placement, real)
