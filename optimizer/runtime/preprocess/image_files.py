"""Images as pixels from 0 to 255, whatever their depth. An image's own extremes never set its scale."""

from __future__ import annotations

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from optimizer.runtime import Array, InputError, np

if TYPE_CHECKING:
    from PIL.Image import Image

EXTENSIONS = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"})
MAX_PIXELS = 150_000_000
# Tags of TIFF and EXIF.
_SUBFILE_TYPE, _BITS_PER_SAMPLE, _ORIENTATION = 254, 258, 274
_PREVIEW_OR_MASK = 0b101
# What Pillow's readers raise for a damaged file.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, struct.error)
# A caller's image or open file may be several items, and two threads must not read it at once.
_CALLERS_OBJECTS = threading.RLock()


def is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _name(item: Any) -> str:
    return str(item) if is_path(item) else f"the {'file' if isinstance(item, bytes) else type(item).__name__}"


def _from_array(array: Array) -> Image:
    """Return an image of an array that is grey, or RGB with the channels last or first."""
    from PIL import Image

    pixels = array
    if pixels.ndim == 3 and pixels.shape[2] > 4 and pixels.shape[0] in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.dtype == np.int64 and np.array_equal(pixels, pixels.astype(np.uint8)):
        pixels = pixels.astype(np.uint8)
    grey = pixels.ndim == 2 and pixels.dtype.name in ("bool", "uint8", "uint16", "int16", "int32", "float32", "float64")
    if not pixels.size or not (grey or (pixels.shape[2:] in ((3,), (4,)) and pixels.dtype == np.uint8)):
        raise InputError(
            f"an array of {array.dtype} and shape {list(array.shape)} is not an image. Give one image's uint8 pixels, "
            "as [height, width, 3] in RGB or as [height, width]. Inputs that are prepared already are for `run`."
        )
    return Image.fromarray(pixels)


@contextmanager
def open_image(item: Any) -> Iterator[Image]:
    """Open a path, a file's bytes, an open file, a PIL image or an array of pixels."""
    from PIL import Image, UnidentifiedImageError

    shared = hasattr(item, "read") or isinstance(item, Image.Image)
    stored = is_path(item) or isinstance(item, bytes) or hasattr(item, "read")
    if not stored and not shared:
        if not hasattr(item, "__array__"):
            raise InputError(f"{_name(item)} is not an image. Give a path, bytes, a PIL image or an array of pixels.")
        item = _from_array(np.asarray(item))
    source = io.BytesIO(item) if isinstance(item, bytes) else item
    try:
        with (
            _CALLERS_OBJECTS if shared else nullcontext(),
            Image.open(source) if stored else nullcontext(item) as image,
        ):
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise ValueError(f"it is {image.width} x {image.height}, and the limit is {MAX_PIXELS:,} pixels")
            yield image
    except FileNotFoundError as error:
        raise InputError(f"{item} does not exist. Give the path of an image.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{_name(item)} cannot be read as an image (unknown format). Repair or remove it.") from error
    except (*_DAMAGE, Image.DecompressionBombError, Warning) as error:
        raise InputError(f"{_name(item)} cannot be read as an image ({error}). Repair or remove it.") from error


def orientation(item: Any) -> int:
    """Return EXIF's number for how the stored pixels are turned. 1 is upright."""
    with open_image(item) as image:
        return int(found) if (found := image.getexif().get(_ORIENTATION, 1)) in range(1, 9) else 1


def upright_size(path: Path) -> tuple[int, int]:
    """Return the height and width that `decode` would give."""
    with open_image(path) as image:
        return image.size if image.getexif().get(_ORIENTATION) in (5, 6, 7, 8) else (image.height, image.width)


def _stated_bits(image: Image) -> int | None:
    """Return the depth of an image of 9 to 16 unsigned bits. Pillow gives a deep PGM as 32-bit integers."""
    if image.mode.startswith("I;16"):
        return int(getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0])
    return 16 if image.mode == "I" and image.format in ("PPM", "PNG") else None


def peak_of_16_bits(path: Path) -> int | None:
    """Return the brightest pixel of a 16-bit image, or None for any other depth."""
    with open_image(path) as image:
        if _stated_bits(image) != 16:
            return None
        return int(cast(float, image.convert("I").getextrema()[1]))


def pages(image: Image) -> Iterator[Image]:
    """Yield `image` at each of its pages or frames. The previews in a phone's JPEG or in a TIFF are none."""
    from PIL import ImageSequence

    for page in ImageSequence.Iterator(image):
        if not getattr(page, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
            yield page


def has_several_pages(image: Image) -> bool:
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    shown = image.tell()
    several = len(list(islice(pages(image), 2))) > 1
    image.seek(shown)
    return several


def _backed(image: Image) -> Image:
    """Return it upright on white, or on black if what it shows is light."""
    from PIL import Image, ImageOps, ImageStat

    layer = ImageOps.exif_transpose(image).convert("RGBA")
    light = ImageStat.Stat(layer.convert("L"), layer.getchannel("A")).median[0] > 127
    return Image.alpha_composite(Image.new("RGBA", layer.size, "black" if light else "white"), layer)


def decode(item: Any, mode: str, *, pixel_range: tuple[float, float] | None, backed: bool = False) -> Image:
    """Return the upright image in `mode`. A deep one with a `pixel_range` is grey floats, to keep every level."""
    with open_image(item) as stored:
        if has_several_pages(stored):
            raise InputError(
                f"{_name(item)} has several pages or frames. Give each as a file, or as a `copy()`, of its own. "
                "`optimize predict` does that for a file that is its argument."
            )
        clear = backed and stored.has_transparency_data and not stored.mode.startswith("I")
        return upright(_backed(stored) if clear else stored, mode, pixel_range, _name(item))


def upright(stored: Image, mode: str, pixel_range: tuple[float, float] | None, name: str) -> Image:
    """Return a copy of an open image's current page, as `decode` gives it. `name` is for errors."""
    from PIL import Image, ImageOps

    bits, image = _stated_bits(stored), ImageOps.exif_transpose(stored)
    if not image.mode.startswith(("I", "F")):
        # Pillow warns of a palette's transparency, which no mode here keeps.
        image.info.pop("transparency", None)
        return image if image.mode == mode else image.convert(mode)
    pixels = np.asarray(image)
    if bits and pixel_range is None:
        return Image.fromarray((pixels >> (bits - 8)).astype(np.uint8)).convert(mode)
    if not np.isfinite(pixels).all():
        raise InputError(f"{name} holds NaN or infinity. Repair or remove it.")
    held = f"{name} holds {pixels.dtype.name} pixels from {pixels.min():g} to {pixels.max():g}"
    if pixel_range is None:
        raise InputError(
            f"{held}, and does not say which values are black and white. "
            "Give them for the whole data set, as in `pixel_range: [0, 1]`."
        )
    black, white = pixel_range
    if pixels.min() < black or pixels.max() > white:
        raise InputError(f"{held}, outside `pixel_range`. Widen that, or clip the image.")
    return Image.fromarray(((pixels.astype(np.float64) - black) * (255 / (white - black))).astype(np.float32))
