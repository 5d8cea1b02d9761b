"""Image files as pixels from 0 to 255, whatever their depth. A file's own extremes never set its scale."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from optimizer.system.lazy import np

if TYPE_CHECKING:
    from PIL.Image import Image

_BITS_PER_SAMPLE = 258


class UnusableImageError(Exception):
    """Its message names the file, the cause and the way out."""


@contextmanager
def _opened(path: Path, max_pixels: int) -> Iterator[Image]:
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            if image.width * image.height > max_pixels:
                raise ValueError(f"it is {image.width} x {image.height}, and the limit is {max_pixels:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnusableImageError(f"{path} cannot be read as an image ({error}). Repair or remove it.") from error


def _stated_bits(image: Image) -> int | None:
    """The depth of an image of 9 to 16 unsigned bits. Pillow gives a deep PGM as 32-bit integers up to 65,535."""
    if image.mode.startswith("I;16"):
        return int(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0])
    return 16 if image.mode == "I" and image.format in ("PPM", "PNG") else None


def peak_of_16_bits(path: Path, max_pixels: int) -> int | None:
    """The brightest pixel of a 16-bit image, or None for any other depth."""
    with _opened(path, max_pixels) as image:
        if _stated_bits(image) != 16:
            return None
        return int(cast(float, image.convert("I").getextrema()[1]))


def decode(path: Path, mode: str, *, pixel_range: tuple[float, float] | None, max_pixels: int) -> Image:
    """The upright image in `mode`. A deep one with a `pixel_range` is grey floats instead, which keep every level."""
    from PIL import Image, ImageOps

    with _opened(path, max_pixels) as opened:
        bits = _stated_bits(opened)
        image = ImageOps.exif_transpose(opened)
        if not image.mode.startswith(("I", "F")):
            return image.convert(mode)
        pixels = np.asarray(image)
    if bits and pixel_range is None:
        return Image.fromarray((pixels >> (bits - 8)).astype(np.uint8)).convert(mode)
    if not np.isfinite(pixels).all():
        raise UnusableImageError(f"{path} holds NaN or infinity. Repair or remove it.")
    held = f"{path} holds {pixels.dtype.name} pixels from {pixels.min():g} to {pixels.max():g}"
    if pixel_range is None:
        raise UnusableImageError(
            f"{held}, and does not say which values are black and white. "
            "Give them for the whole data set, as in `pixel_range: [0, 1]`."
        )
    black, white = pixel_range
    if pixels.min() < black or pixels.max() > white:
        raise UnusableImageError(f"{held}, outside `pixel_range`. Widen that, or clip the image.")
    return Image.fromarray(((pixels.astype(np.float64) - black) * (255 / (white - black))).astype(np.float32))
