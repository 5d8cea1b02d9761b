"""JPEGs of every kind that cameras and editors write, and the ways that models prepare them."""

import io

import numpy as np
from PIL import Image

from optimizer.runtime.tensors import Tensor

FLOATS, PIXELS = Tensor("x", "float32", ("batch", 3, 48, 48)), Tensor("x", "uint8", ("batch", 48, 48, 3), pixels=True)
# Each is an `ImagePreprocessor`'s settings, and the input that it is for.
WAYS = {
    "cropped": ({"resize": 56, "crop": 48, "interpolation": "bicubic", "mean": (0.4, 0.5, 0.6), "std": (0.2,)}, FLOATS),
    "stretched": ({"color": "bgr", "mean": (0.1, 0.2, 0.3)}, FLOATS),
    "letterboxed": ({"letterbox": 48, "antialias": False, "centering": "down"}, FLOATS),
    "filled": ({"resize": 40, "crop": 48, "crop_fill": (9, 99, 199), "interpolation": "lanczos"}, PIXELS),
}


def photo(height, width, seed=0):
    """Soft patches of colour, which differ in every corner."""
    patches = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def turned(orientation):
    (exif := Image.Exif())[274] = orientation
    return encoded(photo(90, 130, orientation), exif=exif)


def plain_jpegs():
    """Those that the faster decoders take."""
    sizes = [(96, 128), (131, 77), (30, 41), (400, 640)]
    found = [encoded(photo(*size, n), subsampling=n % 3, quality=90) for n, size in enumerate(sizes)]
    return [*found, encoded(photo(70, 90).convert("L")), *map(turned, range(1, 9))]


def other_files():
    image = photo(64, 80)
    return [encoded(image, "PNG"), encoded(image.convert("CMYK")), encoded(image, keep_rgb=True)]


def damaged_headers():
    """JPEGs that Pillow refuses, and that nvJPEG would decode."""
    whole = encoded(photo(96, 128))
    frame, codes, scan = (whole.index(bytes([0xFF, marker])) for marker in (0xC0, 0xC4, 0xDA))
    changes = {
        "more codes than fit": (codes + 5, bytes([3, 1, 2])),
        "a difference of 200 bits": (codes + 21, bytes([200])),
        "two components of one name": (frame + 13, bytes([1])),
        "a scan of an unknown component": (scan + 5, bytes([9])),
    }
    return {name: whole[:at] + new + whole[at + len(new) :] for name, (at, new) in changes.items()}


def levels_apart(preprocessor, tensor, ours, theirs):
    """Return the mean and the largest difference of two batches, in levels of a pixel."""
    unit = 1 if tensor.dtype == "uint8" else preprocessor.scale / preprocessor.std[0]
    gaps = np.abs(np.asarray(ours, float) - theirs) / unit
    return gaps.reshape(len(gaps), -1).mean(axis=1).max(), gaps.max()
