"""Resizing that does not smooth when it shrinks, as OpenCV's does not. Pillow has none."""

from optimizer.runtime import Array, np

_CUBIC = -0.75


def _taps(old: int, new: int, interpolation: str) -> tuple[Array, Array]:
    """Return the old pixels that each new one is made of, and their weights, both as `[taps, new]`."""
    if interpolation == "nearest":
        return (np.arange(new) * old // new)[None], np.ones((1, new), np.float32)
    if interpolation == "nearest-exact":
        places = (np.arange(new) + 0.5).astype(np.float32) * np.float32(old / new)
        return places.astype(int).clip(0, old - 1)[None], np.ones((1, new), np.float32)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    places = np.floor(centres) + np.array((0, 1) if interpolation == "bilinear" else (-1, 0, 1, 2))[:, None]
    gap = np.abs(places - centres)
    if interpolation == "bilinear":
        weights = 1 - gap
    else:
        near, far = ((_CUBIC + 2) * gap - _CUBIC - 3) * gap**2 + 1, (((gap - 5) * gap + 8) * gap - 4) * _CUBIC
        weights = np.where(gap <= 1, near, far)
    return places.clip(0, old - 1).astype(int), weights.astype(np.float32)


def _resize_rows(pixels: Array, count: int, interpolation: str) -> Array:
    taps = zip(*_taps(len(pixels), count, interpolation), strict=True)
    return np.asarray(sum(pixels[rows] * weights.reshape(-1, *[1] * (pixels.ndim - 1)) for rows, weights in taps))


def resize(pixels: Array, height: int, width: int, interpolation: str) -> Array:
    """Resize `[height, width]` or `[height, width, channels]`, keeping the type."""
    if pixels.shape[:2] == (height, width):
        return pixels
    columns = np.ascontiguousarray(_resize_rows(pixels, height, interpolation).swapaxes(0, 1))
    resized = _resize_rows(columns, width, interpolation).swapaxes(0, 1)
    return resized if pixels.dtype.kind == "f" else (resized + 0.5).clip(0, 255).astype(np.uint8)
