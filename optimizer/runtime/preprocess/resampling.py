"""Resizing that does not smooth when it shrinks, as OpenCV's does not. Pillow has none."""

from optimizer.runtime import Array, np

_CUBIC = -0.75
# OpenCV weighs 8-bit pixels by whole multiples of one over this.
_UNIT = 2048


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


def _whole_taps(old: int, new: int, *, clamps: bool) -> tuple[Array, Array]:
    """Return bilinear taps as OpenCV rounds them. It `clamps` columns at the edges, and not rows."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    centres = centres.clip(0, old - 1) if clamps else centres
    first = np.floor(centres)
    weights = np.rint(np.stack([1 - (centres - first), centres - first]) * _UNIT).astype(np.int32)
    return np.stack([first, first + 1]).clip(0, old - 1).astype(int), weights


def _bilinear_8_bit(pixels: Array, height: int, width: int) -> Array:
    """Return the very levels that OpenCV does."""
    channels = pixels[0, 0].size
    rows, down = _whole_taps(len(pixels), height, clamps=False)
    columns, across = _whole_taps(pixels.shape[1], width, clamps=True)
    needed, rows = np.unique(rows, return_inverse=True)
    flat, across = pixels[needed].reshape(len(needed), -1), across.repeat(channels, axis=1)
    columns = (channels * columns[..., None] + np.arange(channels)).reshape(2, -1)
    lines = (flat.take(columns[0], axis=1) * across[0] + flat.take(columns[1], axis=1) * across[1]) >> 4
    upper, lower = ((lines[rows.reshape(2, -1)[tap]] * down[tap][:, None]) >> 16 for tap in (0, 1))
    return np.asarray((upper + lower + 2) >> 2, np.uint8).reshape(height, width, *pixels.shape[2:])


def resize(pixels: Array, height: int, width: int, interpolation: str) -> Array:
    """Resize `[height, width]` or `[height, width, channels]`, keeping the type."""
    if pixels.shape[:2] == (height, width):
        return pixels
    if interpolation == "bilinear" and pixels.dtype == np.uint8:
        return _bilinear_8_bit(pixels, height, width)
    columns = np.ascontiguousarray(_resize_rows(pixels, height, interpolation).swapaxes(0, 1))
    resized = _resize_rows(columns, width, interpolation).swapaxes(0, 1)
    return resized if pixels.dtype.kind == "f" else (resized + 0.5).clip(0, 255).astype(np.uint8)
