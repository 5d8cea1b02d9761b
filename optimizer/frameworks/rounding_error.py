"""How far an export's output is from its framework's. Both compute in FP32, so only rounding may part them."""

from __future__ import annotations

import math

import numpy as np

from optimizer.core.tensors.comparison import SIGMOID_ERROR, on_sigmoid_grid
from optimizer.runtime.tensors import Array

# Rounding may move a value by this many units in its last place.
_ULPS = 16
# Fewer values than this do not show how much an output, or a channel of it, varies.
_ENOUGH = 8
# A channel that hardly varies is judged as if it varied by this share of the whole output.
_LEAST_SHARE = 0.01
# A spread is estimated from about this many values.
_SAMPLE = 1 << 16
# The share of ranked rows that near ties may replace.
_TIED_SHARE = 0.05


def sample(values: Array) -> Array:
    """Some of the distinct finite values. A mask constant or a ReLU's zero counts once, however often it occurs."""
    flat = values.reshape(-1)
    if flat.size > _SAMPLE:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE)]
    return np.unique(flat[np.isfinite(flat)]).astype(np.float64)


def _centre_and_spread(distinct: Array) -> tuple[float, float]:
    if not distinct.size:
        return 0.0, 0.0
    centre = float(np.median(distinct))
    return centre, float(np.median(np.abs(distinct - centre)))


def _beyond_rounding(wanted: Array, got: Array) -> Array:
    """The error of each finite value, less what rounding explains."""
    allowed = _ULPS * np.finfo(got.dtype).eps * np.abs(wanted)
    if ((got >= 0) & (got <= 1)).all() and on_sigmoid_grid(got[got < 0.25]):
        allowed = allowed + SIGMOID_ERROR
    return np.asarray(np.maximum(np.abs(wanted - got) - allowed, 0))


def _worst_slice(errors: Array, values: Array, least: float) -> float:
    """The largest error of any slice along any axis, against how much that slice varies."""
    worst = 0.0
    for axis, size in enumerate(values.shape):
        if size > 1 and values.size >= _ENOUGH * size:
            others = tuple(other for other in range(values.ndim) if other != axis)
            spread = np.maximum(values.std(axis=others, dtype=np.float64), least)
            worst = max(worst, float((np.sqrt(np.square(errors).mean(axis=others)) / spread).max()))
    return worst


def of_numbers(wanted: Array, got: Array, earlier: Array, noise: Array | float = 0.0) -> float:
    """The error against what varies, in the worst sample or channel. Both arrays have one shape.

    `earlier` holds the output's values on other batches, for when these are too few. `noise` is error to forgive.
    """
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return math.inf
    distinct = sample(wanted)
    centre, spread = _centre_and_spread(distinct if distinct.size >= _ENOUGH else np.union1d(distinct, earlier))
    wanted, got = (np.atleast_1d(np.where(finite, array, centre)) for array in (wanted, got))
    errors = np.maximum(_beyond_rounding(wanted, got) - noise, 0).astype(np.float64)
    if not errors.any():
        return 0.0
    spread = spread or abs(centre) or 1.0
    # A value far from the rest is judged by its own distance from them, and lends none of that to the others.
    shares = errors / np.maximum(np.abs(wanted - centre), spread)
    by_sample = np.sqrt(np.square(shares).reshape(len(shares), -1).mean(axis=1))
    return max(float(by_sample.max()), _worst_slice(errors, wanted, _LEAST_SHARE * spread))


def of_decisions(wanted: Array, got: Array, unstable: Array | bool = False) -> float:
    """The values that differ and are not `unstable`, as a share of those that are not the commonest value."""
    wrong = int(((wanted != got) & np.logical_not(unstable)).sum())
    if not wrong:
        return 0.0
    rare = wanted.size - np.unique(wanted, return_counts=True)[1].max()
    return wrong / max(int(rare), wrong)


def _tables(array: Array) -> Array:
    """As samples, rows and columns."""
    if array.ndim <= 1:
        return array.reshape(1, array.size, 1)
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def tied_at_the_cut(array: Array) -> int:
    """How many rows of a ranking score the same as the last one kept. Any as many others might stand there."""
    if array.dtype.kind != "f" or not array.ndim or array.size < 2:
        return 0
    tables = _tables(array)
    falling = (np.diff(tables, axis=1) <= 0).all(axis=(0, 1)) & (tables[:, 0] > tables[:, -1]).any(axis=0)
    tied = np.isclose(tables, tables[:, -1:], rtol=1e-5, atol=0).sum(axis=1).max(axis=0)
    return int(tied[falling].min()) if falling.any() else 0


def _unmatched(wanted: Array, got: Array, within: Array) -> int:
    """How many rows of the longer table find no row of their own in the other."""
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
        ours, theirs = (_tables(array).astype(np.float64) for array in pair)
        rows = ours.shape[1]
        if ours.shape[::2] != theirs.shape[::2] or rows < _ENOUGH // 2:
            continue
        within = np.zeros(ours.shape[2])
        if wanted.dtype.kind == "f":
            spreads = [_centre_and_spread(sample(column))[1] for column in np.moveaxis(ours, 2, 0)]
            within = tolerance * np.array(spreads) + _ULPS * np.finfo(got.dtype).eps * np.median(abs(ours), axis=(0, 1))
        allowed = max(tied, math.ceil(_TIED_SHARE * rows))
        if all(_unmatched(a, b, within) <= allowed for a, b in zip(ours, theirs, strict=True)):
            return True
    return False
