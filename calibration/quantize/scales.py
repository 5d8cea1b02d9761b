"""From the distribution of a tensor's values to the range that its quantised form covers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calibration.graphs.graph import Array
from calibration.graphs.precision import data_type
from calibration.precisions import Precision
from calibration.quantize.schemes import Scheme
from calibration.statistics import ChannelStats

_BINS = 2048
_SUMMARY_BINS = 48
# Clipping errs one way at the positions that matter most, where rounding errors cancel.
_CLIPPING_WEIGHT = 3.0
_MIN_SCALE = 1e-12


@dataclass(frozen=True)
class Distribution:
    """Weighted points that stand for a tensor's non-zero values."""

    values: Array
    counts: Array
    # The counts, times how much an error in each point's channel matters downstream.
    weights: Array

    @classmethod
    def of(cls, channels: ChannelStats, divisors: Array, importance: Array, floor: Array | None) -> Distribution:
        """Return the tensor's values, each channel raised to its `floor`, below which nothing matters, and divided."""
        channel, values, counts = channels.histogram.points()
        every = np.arange(len(channels.low))
        values = values.clip(channels.low[channel], channels.high[channel])
        # The sample may have missed the extremes, which are known exactly.
        values = np.concatenate([values, channels.low, channels.high])
        extreme_counts = np.full(2 * len(every), 1 / max(channels.seen, 1))
        counts = np.concatenate([counts / channels.histogram.sampled, extreme_counts])
        channel = np.concatenate([channel, every, every])
        if floor is not None:
            values = np.maximum(values, floor[channel])
        return cls(values / divisors[channel], counts, counts * (importance / (importance.mean() or 1))[channel])

    @classmethod
    def concatenate(cls, parts: Sequence[Distribution]) -> Distribution:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def extremes(self) -> tuple[float, float]:
        return min(float(self.values.min()), 0.0), max(float(self.values.max()), 0.0)

    def binned(self, weights: Array) -> tuple[Array, Array, Array]:
        """Return magnitudes on an even grid, with the weight of the negative and of the positive values at each."""
        peak = float(np.abs(self.values).max())
        index = np.minimum((np.abs(self.values) * (_BINS / peak)).astype(np.intp), _BINS - 1)
        both = np.bincount(index + _BINS * (self.values > 0), weights, 2 * _BINS)
        return (np.arange(_BINS) + 0.5) * (peak / _BINS), both[:_BINS], both[_BINS:]

    def summary(self, grid: QuantGrid) -> dict[str, Any]:
        """Return a coarse histogram, the range that `grid` covers, and the share of the power that is lost to it."""
        error = np.minimum(self.values**2, grid.scale**2 / 12) + (self.values - self.values.clip(*grid.limits)) ** 2
        counts, edges = np.histogram(self.values, _SUMMARY_BINS, self.extremes, weights=self.counts)
        return {
            "extent": [float(edges[0]), float(edges[-1])],
            "range": list(grid.limits),
            "noise": float(error @ self.weights / (self.values**2 @ self.weights or 1)),
            "counts": [float(f"{count:.2g}") for count in counts],
        }


def _percentile(data: Distribution, percentile: float) -> tuple[float, float]:
    grid, negative, positive = data.binned(data.counts)
    allowed = (1 - percentile / 100) * data.counts.sum()
    sides = (negative, positive)
    low, high = (grid[max(int((side[::-1].cumsum() > allowed).sum()) - 1, 0)] + grid[0] for side in sides)
    return -float(low), float(high)


def _entropy(data: Distribution, levels: int) -> tuple[float, float]:
    """Return the range whose quantised magnitudes diverge least (Kullback-Leibler) from the clipped ones."""
    grid, negative, positive = data.binned(data.counts)
    mass = negative + positive
    mass[0] = mass[1]

    def divergence(end: int) -> float:
        clipped = mass[:end].copy()
        clipped[-1] += mass[end:].sum()
        level, filled = np.arange(end) * levels // end, clipped > 0
        quantised = (np.bincount(level, mass[:end]) / np.maximum(np.bincount(level, filled), 1))[level][filled]
        p, q = clipped[filled] / clipped.sum(), quantised / (quantised.sum() or 1)
        return float((p * np.log(p / np.maximum(q, 1e-12))).sum())

    # Where values are few and discrete, any tiny range "fits" them; so at most one in a thousand is clipped.
    start = max(levels, int((mass.cumsum() < 0.999 * mass.sum()).sum()) + 1)
    threshold = float(grid[min(range(_BINS, start - 1, -16), key=divergence) - 1] + grid[0])
    return -threshold, threshold


def _mse(data: Distribution, stored: Precision) -> tuple[float, float]:
    """Return the range with the least weighted squared error, rounding and clipping together."""
    grid, negative, positive = data.binned(data.weights)
    shrink = np.geomspace(1, 1 / 64, 96)
    low, high = data.extremes
    lows, highs = (max(-low, high) * shrink,) * 2 if stored.signed else (-low * shrink, high * shrink)
    sides = ((lows, negative), (highs, positive))
    below, above = (np.maximum(grid - ends[:, None], 0) ** 2 @ side for ends, side in sides)
    if stored.signed:
        step, clipping = highs / stored.largest, below + above
    else:
        step, clipping = (lows[:, None] + highs) / stored.largest, below[:, None] + above
    # A value much smaller than a step loses only itself.
    mass, noise = negative + positive, step / np.sqrt(12)
    small = np.interp(noise, grid, (mass * grid**2).cumsum(), left=0)
    rounding = small + noise**2 * (mass.sum() - np.interp(noise, grid, mass.cumsum(), left=0))
    best = np.unravel_index((rounding + _CLIPPING_WEIGHT * clipping).argmin(), step.shape)
    return -float(lows[best[0]]), float(highs[best[-1]])


def choose_range(data: Distribution, method: str, stored: Precision, percentile: float) -> tuple[float, float]:
    """Return the lowest and the highest value to keep when `data` is quantised to the format `stored`."""
    low, high = data.extremes
    if method == "minmax" or low == high:
        return low, high
    if method == "percentile":
        chosen = _percentile(data, percentile)
    elif method == "entropy":
        chosen = _entropy(data, stored.levels // 2 if stored.signed or low < 0 else stored.levels)
    else:
        chosen = _mse(data, stored)
    return max(low, chosen[0]), min(high, chosen[1])


def step_size(low: float, high: float, stored: Precision) -> float:
    """Return the scale at which the format `stored` just covers this range."""
    return (max(-low, high) if stored.signed else high - low) / stored.largest


def round_scale(scale: Array, stored: Precision) -> Array:
    """Return `scale` as the graph will hold it. FP16 scales round up, so that nothing new is clipped."""
    scale = np.maximum(scale, _MIN_SCALE).astype(np.float32)
    dtype = data_type(stored).numpy()
    with np.errstate(over="ignore"):
        rounded = scale.astype(dtype)
    rounded = np.where(rounded < scale, np.nextafter(rounded, dtype.type(np.inf)), rounded)
    return np.where(np.isfinite(rounded), rounded, scale).astype(np.float32)


@dataclass(frozen=True)
class QuantGrid:
    """The values that a quantised activation can take."""

    scale: float
    zero_point: int
    format: Precision

    @classmethod
    def covering(cls, low: float, high: float, scheme: Scheme) -> QuantGrid:
        if low == high:
            high = 1.0
        stored = scheme.activations.format
        scale = float(round_scale(np.array(step_size(low, high, stored)), scheme.float_format))
        return cls(scale, 0 if stored.signed else min(round(-low / scale), stored.levels - 1), stored)

    @property
    def limits(self) -> tuple[float, float]:
        first = -self.format.levels // 2 if self.format.signed else -self.zero_point
        return first * self.scale, (first + self.format.levels - 1) * self.scale
