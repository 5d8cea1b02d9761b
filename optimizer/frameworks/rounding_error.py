"""How far an export's output is from its framework's. Both compute in FP32, so only rounding may part them."""

import math

import numpy as np

from optimizer.core.tensors.comparison import SIGMOID_ERROR, on_sigmoid_grid
from optimizer.runtime import Array

# Rounding may move a value by this many units in its last place.
_ULPS = 16
# Fewer values than this do not show how much an output, or a channel of it, varies.
_MIN_VALUES = 8
# A channel that hardly varies is judged as if it varied by this share of the whole output.
_MIN_SHARE = 0.01
# A spread is estimated from about this many values.
_SAMPLE_SIZE = 1 << 16
# The share of ranked rows that near ties may replace.
_TIED_SHARE = 0.05


def sample(values: Array) -> Array:
    """Return some of the distinct finite values. A mask constant or a ReLU's zero counts only once."""
    flat = values.reshape(-1)
    if flat.size > _SAMPLE_SIZE:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE_SIZE)]
    return np.unique(flat[np.isfinite(flat)]).astype(np.float64)


def _centre_and_spread(distinct: Array) -> tuple[float, float]:
    if not distinct.size:
        return 0.0, 0.0
    centre = float(np.median(distinct))
    return centre, float(np.median(np.abs(distinct - centre)))


def _beyond_rounding(wanted: Array, got: Array) -> Array:
    """Return the error of each finite value, less what rounding explains."""
    allowed = _ULPS * np.finfo(got.dtype).eps * np.abs(wanted)
    if ((got >= 0) & (got <= 1)).all() and on_sigmoid_grid(got[got < 0.25]):
        allowed = allowed + SIGMOID_ERROR
    return np.asarray(np.maximum(np.abs(wanted - got) - allowed, 0))


def _worst_slice(errors: Array, values: Array, least: float) -> float:
    """Return the largest error of any slice along any axis, relative to how much that slice varies."""
    worst = 0.0
    for axis, size in enumerate(values.shape):
        if size > 1 and values.size >= _MIN_VALUES * size:
            others = tuple(other for other in range(values.ndim) if other != axis)
            spread = np.maximum(values.std(axis=others, dtype=np.float64), least)
            worst = max(worst, float((np.sqrt(np.square(errors).mean(axis=others)) / spread).max()))
    return worst


def relative_error(wanted: Array, got: Array, earlier: Array, noise: Array | float = 0.0) -> float:
    """Return the error relative to what varies, in the worst sample or channel. Both arrays have one shape.

    `earlier` holds the output's values on other batches, for when these are too few. `noise` is error to forgive.
    """
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return math.inf
    distinct = sample(wanted)
    centre, spread = _centre_and_spread(distinct if distinct.size >= _MIN_VALUES else np.union1d(distinct, earlier))
    wanted, got = (np.atleast_1d(np.where(finite, array, centre)) for array in (wanted, got))
    errors = np.maximum(_beyond_rounding(wanted, got) - noise, 0).astype(np.float64)
    if not errors.any():
        return 0.0
    spread = spread or abs(centre) or 1.0
    # A value far from the rest is judged by its own distance from them, and lends none of that to the others.
    shares = errors / np.maximum(np.abs(wanted - centre), spread)
    by_sample = np.sqrt(np.square(shares).reshape(len(shares), -1).mean(axis=1))
    return max(float(by_sample.max()), _worst_slice(errors, wanted, _MIN_SHARE * spread))


def mismatch_rate(wanted: Array, got: Array, unstable: Array | bool = False) -> float:
    """Return how many values differ and are not `unstable`, as a share of those that are not the commonest value."""
    wrong = int(((wanted != got) & np.logical_not(unstable)).sum())
    if not wrong:
        return 0.0
    rare = wanted.size - np.unique(wanted, return_counts=True)[1].max()
    return wrong / max(int(rare), wrong)


def _as_tables(array: Array) -> Array:
    """Reshape `array` to (samples, rows, columns)."""
    if array.ndim <= 1:
        return array.reshape(1, array.size, 1)
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def count_cutoff_ties(array: Array) -> int:
    """Return how many rows of a ranking score the same as the last one kept. As many others might stand there."""
    if array.dtype.kind != "f" or not array.ndim or array.size < 2:
        return 0
    tables = _as_tables(array)
    falling = (np.diff(tables, axis=1) <= 0).all(axis=(0, 1)) & (tables[:, 0] > tables[:, -1]).any(axis=0)
    tied = np.isclose(tables, tables[:, -1:], rtol=1e-5, atol=0).sum(axis=1).max(axis=0)
    return int(tied[falling].min()) if falling.any() else 0


def _count_unmatched(wanted: Array, got: Array, within: Array) -> int:
    """Return how many rows of the longer table find no row of their own in the other."""
    free = np.ones(len(got), bool)
    for row in wanted:
        close = np.flatnonzero(free & (np.abs(got - row) <= within).all(axis=1))
        free[close[:1]] = False
    return max(len(wanted), len(got)) - int((~free).sum())


def same_rows(wanted: Array, got: Array, tolerance: float, tied: int) -> bool:
    """Whether two rankings hold the same rows in any order, but for `tied` rows and the few that near ties replace."""
    if wanted.ndim != got.ndim or not wanted.ndim:
        return False
    # Two axes may be samples of ranked numbers, or the ranked rows of one sample.
    readings = [(wanted, got), (wanted[None], got[None])] if wanted.ndim == 2 else [(wanted, got)]
    for pair in readings:
        ours, theirs = (_as_tables(array).astype(np.float64) for array in pair)
        rows = ours.shape[1]
        if ours.shape[::2] != theirs.shape[::2] or rows < _MIN_VALUES // 2:
            continue
        within = np.zeros(ours.shape[2])
        if wanted.dtype.kind == "f":
            spreads = [_centre_and_spread(sample(column))[1] for column in np.moveaxis(ours, 2, 0)]
            within = tolerance * np.array(spreads) + _ULPS * np.finfo(got.dtype).eps * np.median(abs(ours), axis=(0, 1))
        allowed = max(tied, math.ceil(_TIED_SHARE * rows))
        if all(_count_unmatched(a, b, within) <= allowed for a, b in zip(ours, theirs, strict=True)):
            return True
    return False
