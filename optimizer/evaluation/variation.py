"""How much one output of the reference varies from sample to sample, which is what an engine's error is judged against.

The size of a value says nothing of how much error it can bear. A logit of -10,000 is a mask, a coordinate of 320 may
vary by 3, and the score beside it lies between 0 and 1. So each position is taken about its own mean, and each channel
gets a scale of its own. A channel that hardly varies has no scale to go by, and borrows one from its like.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from optimizer.evaluation.output_layout import class_axis, class_count, counts, only, sums_to_one, unmasked
from optimizer.runtime import Array

# Past this many positions in a sample, some axes are pooled, to bound the memory.
_MOST_POSITIONS = 2**22
# Up to this many, every position is a channel, whatever the shape.
_FEW_POSITIONS = 256
# A variance needs this many values. With fewer samples, the longest axes are pooled.
_LEAST_VALUES = 4
# Probabilities are compared as logarithms, down to about a tenth of an even share, and no further than this.
_LEAST_PROBABILITY = 1e-4
# What stands for a probability of zero, which has no logarithm.
NEVER = 1e-12
# Below this share of its magnitude, a channel's variation is FP32's rounding.
_ROUNDING = 1e-6
# Channels whose deviations are within this factor hold the same kind of quantity.
_ALIKE = 4
# A channel that rests at zero is judged as if it had fired fully at least this often.
_LEAST_PEAKS = 2


@dataclass(frozen=True)
class Sums:
    """Over the samples, for each position. An axis that is pooled has size 1."""

    count: Array
    total: Array
    squares: Array

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Sums:
        return cls(np.zeros(shape), np.zeros(shape), np.zeros(shape))

    def add(self, values: Array, counted: Array) -> None:
        values = only(values, counted)
        for sums, part in ((self.count, counted), (self.total, values), (self.squares, values * values)):
            sums += pool(part, sums.shape)

    def pooled(self, shape: tuple[int, ...]) -> Sums:
        return Sums(*(pool(part[None], shape) for part in (self.count, self.total, self.squares)))

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.total / np.maximum(self.count, 1))

    @cached_property
    def energy(self) -> Array:
        """The sum of the squared deviations from `mean`."""
        return np.asarray(np.maximum(self.squares - self.total * self.mean, 0))


def pool(values: Array, shape: tuple[int, ...], operation: np.ufunc = np.add) -> Array:
    """Return `values` reduced over axis 0, and over each later axis that has size 1 in `shape`."""
    if values.ndim != len(shape) + 1:
        return np.asarray(operation.reduce(values, axis=None, dtype=np.float64)).reshape([1] * len(shape))
    axes = (0, *(axis for axis, size in enumerate(shape, 1) if size == 1))
    if values.shape == (1, *shape):
        return np.asarray(values[0], np.float64)
    return np.asarray(operation.reduce(values, axis=axes, keepdims=True, dtype=np.float64)[0])


class OutputStatistics:
    """Reads one output of the reference, a few samples at a time."""

    def __init__(self) -> None:
        self._parts: tuple[Sums, Sums, Array, Array] | None = None
        self._shape: tuple[int, ...] = ()
        self._softmax = False

    def add(self, values: Array, real: Array | None) -> None:
        """Count one batch. `real` is false at padding, and has the first two axes of `values`."""
        if not values.size:
            return
        if self._parts is None:
            self._shape, self._softmax = _affordable(values.shape), sums_to_one(values)
        shape = _shared(self._shape, values.shape[1:], padded=real is not None)
        if self._parts is None:
            self._parts = Sums.empty(shape), Sums.empty(shape), np.full(shape, np.inf), np.full(shape, -np.inf)
        elif shape != self._shape:
            self._parts = self._pooled(shape)
        self._shape, (sums, contrasts, low, high) = shape, self._parts
        counted = unmasked(values, real)
        plain = only(values, counted)
        values = compared(plain, softmax=self._softmax)
        logits = np.log(np.maximum(plain.astype(np.float64), NEVER)) if self._softmax else values
        axis = class_axis(values.shape)
        level = np.zeros(1)
        if axis is not None:
            level = only(logits, counted).sum(axis, keepdims=True) / np.expand_dims(counts(counted, axis), axis)
        sums.add(values, counted)
        contrasts.add(logits - level, counted)
        np.minimum(low, pool(only(values, counted, np.inf), shape, np.minimum), out=low)
        np.maximum(high, pool(only(values, counted, -np.inf), shape, np.maximum), out=high)

    def _pooled(self, shape: tuple[int, ...]) -> tuple[Sums, Sums, Array, Array]:
        assert self._parts is not None
        sums, contrasts, low, high = self._parts
        extremes = pool(low[None], shape, np.minimum), pool(high[None], shape, np.maximum)
        return sums.pooled(shape), contrasts.pooled(shape), *extremes

    def finish(self, *, by_position: bool) -> Variation:
        """Return the variation. Without `by_position` it is about one mean, as suits the outputs for noise."""
        if self._parts is None:
            return Variation(Sums(np.ones(()), np.zeros(()), np.zeros(())), np.zeros(()), np.zeros(()), 0.0, False)
        shape = list(self._shape)
        values = self._parts[0].count.sum()
        while prod(shape) > 1 and (not by_position or values < _LEAST_VALUES * prod(shape)):
            shape[int(np.argmax(shape))] = 1
        sums, contrasts, low, high = self._pooled(tuple(shape))
        contrast = float(np.sqrt(contrasts.energy.sum() / max(values, 1)))
        return Variation(sums, low, high, contrast, self._softmax)


def _affordable(whole: tuple[int, ...]) -> tuple[int, ...]:
    shape, kept = list(whole[1:]), class_axis(whole)
    for axis in range(1, len(whole)):
        if prod(shape) > _MOST_POSITIONS and axis != kept:
            shape[axis - 1] = 1
    return tuple(shape)


def _shared(known: tuple[int, ...], shape: tuple[int, ...], *, padded: bool) -> tuple[int, ...]:
    """Return `known`, with each axis pooled whose size varies, or that holds padding."""
    if len(known) != len(shape):
        return (1,) * len(known)
    sizes = [size if size == other else 1 for size, other in zip(known, shape, strict=True)]
    return (1, *sizes[1:]) if padded else tuple(sizes)


def compared(values: Array, *, softmax: bool) -> Array:
    """Return `values` on the scale where an error counts the same everywhere."""
    wide = values.astype(np.float64)
    if not softmax:
        return wide
    return np.asarray(np.log1p(np.maximum(wide, 0) / max(0.1 / class_count(values.shape), _LEAST_PROBABILITY)))


@dataclass(frozen=True)
class Channels:
    """One way to divide an output's positions: by their index along one axis, or each by itself."""

    # The positions' shape, with 1 for each axis that a channel spans.
    shape: tuple[int, ...]
    # For each channel, flat: how many values it had, and the variance that its error is judged against.
    count: Array
    variance: Array
    # It is at zero, or at a bound, for nearly every sample.
    resting: Array
    # Its values lie between 0 and 1.
    bounded: Array

    def name(self, index: int) -> str:
        places = np.unravel_index(index, self.shape)
        return f"[{', '.join([':', *(str(i) if n > 1 else ':' for i, n in zip(places, self.shape, strict=True))])}]"


@dataclass(frozen=True)
class Variation:
    sums: Sums
    low: Array
    high: Array
    # The typical deviation of a class's score from the others' of the same sample.
    contrast: float
    # The output is probabilities that sum to 1, and all else here is of their logarithms.
    softmax: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def probabilities(self) -> bool:
        return self.softmax or bool(self.low.min() >= 0 and self.high.max() <= 1)

    @cached_property
    def divisions(self) -> list[Channels]:
        """The one whose channels differ most in scale is first."""
        shapes = [self.shape]
        if self.low.size > _FEW_POSITIONS:
            axes = [axis for axis, size in enumerate(self.shape) if size > 1]
            shapes = [tuple(size if i == axis else 1 for i, size in enumerate(self.shape)) for axis in axes]
        return sorted(map(self._channels, shapes), key=lambda found: found.variance.min() / found.variance.max())

    @cached_property
    def mixed(self) -> bool:
        """Whether it holds quantities of different kinds, such as boxes and scores."""
        main = self.divisions[0]
        live = main.variance[~main.resting]
        return len(live) > 0 and bool(live.max() > 1000 * main.variance.min())

    @cached_property
    def weights(self) -> Array:
        """Multiplies squared errors so that each channel counts alike. Those at rest count as one kind."""
        main = self.divisions[0]
        variance = main.variance.copy()
        for kind in (main.resting & main.bounded, main.resting & ~main.bounded):
            if kind.any():
                variance[kind] = np.maximum(variance[kind], variance[kind].mean())
        return np.asarray(1 / variance).reshape(main.shape)

    @cached_property
    def typical(self) -> float:
        """A value's mean squared deviation under `weights`. It is 1 for an output that does not vary."""
        found = float((self.sums.energy * self.weights).sum() / max(self.sums.count.sum(), 1))
        return found if found > 1e-6 else 1.0

    def _channels(self, shape: tuple[int, ...]) -> Channels:
        whole = self.sums.pooled(shape)
        count, mean = np.maximum(whole.count.ravel(), 1), whole.mean.ravel()
        low, high = pool(self.low[None], shape, np.minimum).ravel(), pool(self.high[None], shape, np.maximum).ravel()
        own, power = pool(self.sums.energy[None], shape).ravel() / count, whole.squares.ravel() / count
        constant = own <= _ROUNDING**2 * power
        bounded = (low >= 0) & (high <= 1)
        top_score = high[bounded & ~constant].max(initial=0)
        sparse = (low >= 0) & (mean**2 <= whole.energy.ravel() / count)
        dead = bounded & (high < top_score / 20) & (top_score >= 0.1)
        saturated = (low >= -1) & (high <= 1) & (np.abs(mean) >= 0.9)
        peaks = high[(low >= 0) & ~constant]
        peak = np.where(bounded & (top_score > 0), top_score, np.median(peaks) if len(peaks) else 0)

        variance = np.maximum(_raised_to_peers(own), (10 * _ROUNDING) ** 2 * power)
        variance = np.where(sparse | dead, np.maximum(own, _LEAST_PEAKS * peak**2 / count), variance)
        variance = np.where(saturated, np.maximum(variance, 0.05**2), variance)
        borrowed = np.median(own[~constant]) if not constant.all() else power.max() or 1.0
        variance = np.where(constant, np.maximum(np.maximum(variance, power), borrowed), variance)
        return Channels(shape, count, variance, resting=sparse | dead | constant, bounded=bounded)


def _raised_to_peers(variances: Array) -> Array:
    """Return each raised to the median of those near it, since a channel may be quiet by chance."""
    ordered = np.sort(variances)
    first = np.searchsorted(ordered, variances / _ALIKE**2, "left")
    last = np.searchsorted(ordered, variances * _ALIKE**2, "right") - 1
    return np.asarray(np.maximum(variances, ordered[(first + last) // 2]))
