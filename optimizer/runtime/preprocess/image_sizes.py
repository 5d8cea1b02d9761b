"""The size that an image is brought to. Libraries differ by a pixel in how they round, and a model can tell."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from optimizer.runtime import Tensor
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.settings import ONE_OR_MORE, Count, Range, Share

Size = Count | tuple[Count, Count]
Level = Annotated[int, Range(ge=0, le=255)]
# The settings that change an image's size, before it is normalised and after.
RESIZING = ("resize", "thumbnail", "crop", "min_side", "max_side", "multiple_of")
PADDING = ("pad_to", "pad_multiple", "mirror_multiple")
# Lines whose widths round up to the same multiple of this share a batch.
_LINE_STEP = 32
_ROUND: dict[str | None, Callable[[float], float]] = {"nearest": round, "down": math.floor, "up": math.ceil}


def line_defaults(tensor: Tensor, height: int, widths: tuple[int, int]) -> dict[str, Any]:
    """Return the keys that prepare a line of text as PaddleOCR does, at these sizes unless the input has its own."""
    shape = tensor.shape or ("?", 3, "?", "?")
    own_height, own_width = shape[1:3] if shape[1] not in (1, 3) and shape[-1] in (1, 3) else shape[-2:]
    sizes = {"line_widths": [own_width] * 2 if isinstance(own_width, int) else list(widths)}
    found = {"line_height": own_height if isinstance(own_height, int) else height}
    return found | sizes | {"antialias": False, "color": "bgr", "mean": 0.5, "std": 0.5, "transparency": "contrast"}


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _detr_size(height: int, width: int, short: int, longest: float) -> tuple[float, float]:
    low, high = sorted((height, width))
    exact = longest * low / high if high / low * short > longest else short
    if round(exact) == low:
        return height, width
    return (int(exact * high / low), round(exact)) if width < height else (round(exact), int(exact * high / low))


class ImageGeometry(Preprocessor):
    """The settings of `ImagePreprocessor` that decide where each pixel goes, in the order in which they apply."""

    precrop: Share | None = None
    """Before resizing, keep only a centred square of this share of the short side."""
    pad_strips: bool = False
    """Before resizing, add black above and below an image that is over 8 times as wide as high, until it is 4 times.
    A text detector finds little in a bare strip."""
    resize: Size | None = None
    """The short side, or `[height, width]`. The default is the model's own, or else a fixed input's size."""
    fit: Literal["stretch", "inside", "outside", "nearest"] = "stretch"
    """For `resize: [height, width]`. All but `stretch` keep the aspect ratio: the image fits inside that size, covers
    it, or does whichever changes it less."""
    min_side: Count | None = None
    """Enlarge the image if its short side would be below this."""
    max_side: Count | None = None
    """Shrink the image further if its long side would be above this."""
    rounding: Literal["nearest", "down", "half-up", "detr"] | None = None
    """How each of those steps makes whole sides. `half-up` rounds once, after all. `detr` rounds the short side, and
    truncates the long one. By default only resizing to a short side does, and truncates."""
    multiple_of: Count | None = None
    """Round the resized height and width to a multiple of this."""
    multiple_rounding: Literal["nearest", "down", "up"] = "nearest"
    """Which multiple that is."""
    thumbnail: Size | None = None
    """Then resize again, where the image's long side is above this size's in that direction."""
    crop: Size | None = None
    """A centre crop: one side, or `[height, width]`."""
    crop_fill: Annotated[tuple[Level, ...], ONE_OR_MORE] = (0,)
    """The grey or the RGB colour that fills a crop which is larger than the image."""
    letterbox: Size | None = None
    """Fit the whole image into this size, centred, and fill the rest with `fill`."""
    fill: Level = 114
    """The grey of the letterbox's margins."""
    centering: Literal["nearest", "down", "torchvision"] = "nearest"
    """How an odd margin is halved. `torchvision` rounds what it crops to the nearest, and what it fills down."""
    pad_to: Size | None = None
    """After normalising, add zeros below and on the right, up to this size. An input `pixel_mask` hides them."""
    pad_multiple: Count | None = None
    """After normalising, add zeros on all sides, up to a multiple of this."""
    mirror_multiple: Count | None = None
    """After normalising, mirror the image below and on the right, up to the next greater multiple of this."""
    line_height: Count | None = None
    """For a line of text: resize it to this height, and after normalising, add zeros on the right."""
    line_widths: tuple[Count, Count] = (320, 3200)
    """Such a line is padded to the first width or to a multiple of 32, and squeezed if it would be above the second."""
    placement: Literal["exact", "stretch"] = "exact"
    """How boxes and masks get back to the image. `exact` undoes cropping and padding. `stretch` spreads the model's
    whole input over the whole image, as Transformers does."""

    def __post_init__(self) -> None:
        others = (*RESIZING, *PADDING)
        for sole, rivals in (("letterbox", others), ("line_height", (*others, "letterbox"))):
            if getattr(self, sole) and (given := [key for key in rivals if getattr(self, key)]):
                raise ValueError(f"`{sole}` sets the size by itself. Remove `{given[0]}`.")
        if self.line_widths[0] > self.line_widths[1]:
            raise ValueError("`line_widths` is `[least, most]`, with the lower first.")
        if self.fit != "stretch" and not isinstance(self.resize, tuple):
            raise ValueError("`fit` needs `resize: [height, width]`.")
        if self.rounding == "detr" and (not isinstance(self.resize, int) or self.min_side):
            raise ValueError("`rounding: detr` is for a short side in `resize`, with or without `max_side`.")
        if sum(map(bool, (self.pad_to, self.pad_multiple, self.mirror_multiple))) > 1:
            raise ValueError("give only one of `pad_to`, `pad_multiple` and `mirror_multiple`.")
        if self.thumbnail and not self.crop:
            raise ValueError("`thumbnail` needs a `crop`, which fills the rest.")
        if len(self.crop_fill) not in (1, 3):
            raise ValueError("`crop_fill` is one grey, or red, green and blue.")

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and width of every image, where the options fix them."""
        if self.line_height and len(set(self.line_widths)) == 1:
            return self.line_height, self.line_widths[0]
        if fixed := self.pad_to or self.letterbox or self.crop:
            return self.padded_size(*pair(fixed))
        stretched = isinstance(self.resize, tuple) and self.fit == "stretch"
        return self.padded_size(*self.resized_size(1, 1)) if stretched else None

    @property
    def resizes(self) -> bool:
        """Whether the options decide an image's size, and not the model's input."""
        return bool(self.sets_size or self.min_side or self.max_side)

    @property
    def sets_size(self) -> bool:
        """Whether they do so for an input of fixed size too."""
        return bool(self.resize or self.crop or self.letterbox or self.pad_to or self.line_height)

    @property
    def pads(self) -> bool:
        return bool(self.pad_to or self.pad_multiple or self.mirror_multiple or self.line_height)

    def _zoom(self, sides: Sequence[float], zoom: float) -> list[float]:
        return [_ROUND.get(self.rounding, float)(side * zoom) for side in sides]

    def _after_resize(self, height: int, width: int) -> Sequence[float]:
        if isinstance(self.resize, tuple):
            zooms = (self.resize[1] / width, self.resize[0] / height)
            chosen = {
                "inside": min(zooms),
                "outside": max(zooms),
                "nearest": min(zooms[::-1], key=lambda z: abs(1 - z)),
            }
            return self.resize if self.fit == "stretch" else self._zoom((height, width), chosen[self.fit])
        if self.resize is None:
            return height, width
        if self.rounding == "detr":
            return _detr_size(height, width, self.resize, self.max_side or math.inf)
        if self.rounding in ("nearest", "half-up"):
            return self._zoom((height, width), self.resize / min(height, width))
        return [self.resize * side // min(height, width) for side in (height, width)]

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        if self.letterbox:
            zoom = min(side / own for side, own in zip(pair(self.letterbox), (height, width), strict=True))
            return max(round(height * zoom), 1), max(round(width * zoom), 1)
        if self.line_height:
            # PaddleOCR rounds a line up where it is padded, and else down.
            exact, (least, most) = self.line_height * (width / height), self.line_widths
            return self.line_height, min(math.ceil(exact), max(least, int(exact)), most)
        sides = self._after_resize(height, width)
        if self.min_side and min(sides) < self.min_side:
            sides = self._zoom(sides, self.min_side / min(sides))
        if self.max_side and max(sides) > self.max_side and self.rounding != "detr":
            sides = self._zoom(sides, self.max_side / max(sides))
        if self.rounding == "half-up":
            sides = [int(side + 0.5) for side in sides]
        step = self.multiple_of or 1
        height, width = (max(int(_ROUND[self.multiple_rounding](side / step)), 1) * step for side in sides)
        return height, width

    def thumbnail_size(self, height: int, width: int) -> tuple[int, int]:
        low, narrow = map(min, (height, width), pair(self.thumbnail or (height, width)))
        if (low, narrow) == (height, width) or height == width:
            return low, narrow
        return (low, max(width * low // height, 1)) if height > width else (max(height * narrow // width, 1), narrow)

    def offset(self, side: int, frame: int) -> int:
        """Return where a side starts that is centred in a crop or a letterbox. It is negative if some is cut off."""
        down = self.centering == "down" or (self.centering == "torchvision" and side < frame)
        margin = abs(frame - side) // 2 if down else round(abs(frame - side) / 2)
        return margin if side < frame else -margin

    def padded_size(self, height: int, width: int) -> tuple[int, int]:
        if self.line_height:
            least, most = self.line_widths
            return height, least if width <= least else min(width + -width % _LINE_STEP, most)
        if step := self.mirror_multiple:
            return (height // step + 1) * step, (width // step + 1) * step
        step = self.pad_multiple or 1
        return pair(self.pad_to) if self.pad_to else (height + -height % step, width + -width % step)
