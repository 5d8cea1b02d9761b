"""True masks: which file is an image's, the classes that it holds, and how those travel with a batch."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.preprocess import image_files

if TYPE_CHECKING:
    from PIL.Image import Image

Color = tuple[int, int, int]
# What may follow the image's name in its mask's.
MASK_SUFFIX = re.compile(r"[_.-](masks?|seg|segmentation|gt|labels?)$", re.IGNORECASE)


def pair_with_images(images: Sequence[Path], masks: Sequence[Path]) -> dict[Path, Path]:
    """Return the mask of each image that has one. All paths are relative to their folders."""
    stems = {image.with_suffix("") for image in images}
    by_stem: dict[Path, Path] = {}
    for mask in masks:
        stem = mask.with_suffix("")
        stem = stem if stem in stems else mask.parent / MASK_SUFFIX.sub("", mask.stem)
        if stem in stems and by_stem.setdefault(stem, mask) != mask:
            raise InputError(f"{by_stem[stem]} and {mask} are both masks of `{stem}`. Remove one.")
    return {image: by_stem[stem] for image in images if (stem := image.with_suffix("")) in by_stem}


def _colors_to_classes(pixels: Array, colors: Sequence[Color], path: Path) -> Array:
    classes = np.full(pixels.shape[:2], -1)
    for number, color in enumerate(colors):
        classes[(pixels == color).all(axis=-1)] = number
    if (classes < 0).any():
        stray = pixels[classes < 0][0].tolist()
        raise InputError(f"{path} has the colour {stray}, which is not in `colors`. Add it, or save the mask as a PNG.")
    return classes


def read(path: Path, colors: Sequence[Color] | None) -> Array:
    """Return each pixel's class: its index in a palette, its grey, or its place among `colors`."""
    from PIL import ImageOps

    with image_files.open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        in_color = bool(colors) or image.mode not in ("1", "L", "P", "F", "I", "I;16", "I;16B")
        pixels = np.asarray(image.convert("RGB") if in_color else image)
    if colors:
        return _colors_to_classes(pixels, colors, path)
    if in_color:
        if (pixels != pixels[..., :1]).any():
            raise InputError(
                f"{path} is in colour, and has no palette. List each class's colour, from class 0, as in "
                "`colors: [[0, 0, 0], [255, 0, 0]]`."
            )
        return pixels[..., 0]
    if not (pixels == pixels.astype(np.uint16)).all():
        raise InputError(f"{path} holds values that are no class numbers. Save it as a PNG of 8 or 16 bits.")
    return pixels


def to_base64_png(image: Image) -> str:
    """Return the image as a PNG in base64."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def encode(classes: Array) -> dict[str, str]:
    """Return a mask as a sample's annotations."""
    from PIL import Image

    return {"mask": to_base64_png(Image.fromarray(classes.astype(np.uint8 if classes.max() < 2**8 else np.uint16)))}
