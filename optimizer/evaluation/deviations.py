"""An engine's error on one float output, measured a few samples at a time against the reference's variation."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from optimizer.evaluation.output_layout import counts, filling, only, spread
from optimizer.evaluation.variation import Variation, compared, pool
from optimizer.runtime import Array

# Differences along a shorter axis, such as between the colours of a pixel, are too few to judge by themselves.
_LEAST_AXIS = 4
# A score this high, on either side, is one that somebody may act on.
_CONFIDENT = 0.25


@dataclass(frozen=True)
class Deviations:
    """Of some samples, on the scale of `compared`. Both are zero where `counted` is false."""

    # The engine's values from the reference's, and the reference's from their mean.
    error: Array
    signal: Array
    counted: Array

    @classmethod
    def of(cls, wanted: Array, got: Array, real: Array | None, variation: Variation) -> Self:
        counted = np.isfinite(wanted) & np.isfinite(got)
        if real is not None:
            counted &= spread(real, wanted.ndim)
        plain = counted
        if (filled := filling(wanted)) is not None:
            # Filling that the engine has too may be any large number. Filling that it lacks is an error.
            largest = np.abs(wanted[counted & ~filled]).max(initial=0)
            kept = (np.sign(got) == np.sign(wanted)) & (np.abs(got) > 4 * largest)
            plain, counted = counted & ~filled, counted & ~(filled & kept)
        before, after = (compared(only(side, counted), softmax=variation.softmax) for side in (wanted, got))
        mean = variation.sums.mean if _fits(variation.shape, wanted.shape) else variation.sums.mean.mean()
        after -= before
        before -= mean
        return cls(after.clip(-1e100, 1e100, out=after), only(before, plain), counted)

    def scaled(self, variation: Variation, rows: int) -> tuple[Array, Array, Array]:
        """Return each row's squared error, its variation and a typical row's, with the channels on one scale."""
        weights = variation.weights
        if not _fits(weights.shape, self.error.shape):
            weights = 1 / np.mean(1 / weights)
        parts = (self.error, self.signal)
        error, own = (np.einsum("ij,ij->i", by_row(part * weights, rows), by_row(part, rows)) for part in parts)
        return error, own, count_by_row(self.counted, rows) * variation.typical


def _fits(positions: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(shape) == len(positions) + 1 and all(n in (1, m) for n, m in zip(positions, shape[1:], strict=True))


def by_row(array: Array, rows: int) -> Array:
    return array.reshape(rows, array.size // max(rows, 1))


def count_by_row(counted: Array, rows: int) -> Array:
    return np.full(rows, counted.size // max(rows, 1)) if counted.all() else by_row(counted, rows).sum(axis=1)


class ChannelErrors:
    """Finds the part of an output that is most wrong: a channel along any axis, or the differences along one."""

    def __init__(self, variation: Variation) -> None:
        self._variation = variation
        self._squares = np.zeros(variation.shape)
        # By axis: the error and the signal, each without what is common to a whole line along that axis.
        self._along: dict[int, Array] = defaultdict(lambda: np.zeros(2))

    def add(self, deviations: Deviations) -> None:
        self._squares += pool(deviations.error**2, self._variation.shape)
        sides = (deviations.error, deviations.signal)
        totals = np.array([np.vdot(side, side) for side in sides])
        for axis, size in enumerate(deviations.error.shape[1:], 1):
            if size >= _LEAST_AXIS:
                lengths = counts(deviations.counted, axis)
                self._along[axis] += totals - [(side.sum(axis) ** 2 / lengths).sum() for side in sides]

    def worst(self) -> tuple[float, str]:
        """Its error over its variation, and its name."""
        found = []
        for channels in self._variation.divisions:
            ratios = pool(self._squares[None], channels.shape).ravel() / (channels.count * channels.variance)
            found.append((float(ratios.max()), channels.name(int(ratios.argmax()))))
        for axis, (error, signal) in self._along.items():
            # Values that are the same all along the axis have no differences to get wrong.
            if signal > 1e-10 * self._variation.sums.energy.sum() > 0:
                found.append((max(error, 0) / signal, f"the differences along axis {axis}"))
        ratio, name = max(found, key=lambda pair: pair[0])
        return float(np.sqrt(ratio)), name


class ScoreShift:
    """How far confident scores have moved one way. Noise cancels in this, and scores that have shrunk do not."""

    def __init__(self, variation: Variation) -> None:
        self._channels = variation.divisions[0]
        self._scores = self._channels.bounded | variation.softmax
        # For each channel and then for all: the scores' total, their change, and each sample's squared change.
        self._sums = np.zeros((3, len(self._scores) + 1))

    def add(self, wanted: Array, got: Array, counted: Array) -> None:
        shape = self._channels.shape
        if not self._scores.any() or not _fits(shape, wanted.shape):
            return
        confident = counted & (np.maximum(wanted, got) >= _CONFIDENT) & self._scores.reshape(shape)
        places, sizes = np.unravel_index(np.flatnonzero(confident), wanted.shape), (len(wanted), *shape)
        cells = np.ravel_multi_index(places, sizes, mode="clip")
        weights = (np.maximum(wanted[places], got[places]), got[places] - wanted[places])
        levels, changes = (np.bincount(cells, part, np.prod(sizes)).reshape(len(wanted), -1) for part in weights)
        levels, changes = (np.column_stack([part, part.sum(axis=1)]) for part in (levels, changes))
        self._sums += [levels.sum(axis=0), changes.sum(axis=0), (changes**2).sum(axis=0)]

    def worst(self) -> tuple[float, str] | None:
        """The largest share by which a channel moved, less two standard errors. None if no score is confident."""
        level, change, squares = self._sums
        if not level.any():
            return None
        shares = np.maximum(np.abs(change) - 2 * np.sqrt(squares), 0) / np.maximum(level, _CONFIDENT)
        index = int(shares.argmax())
        return float(shares[index]), "all scores" if index == len(self._scores) else self._channels.name(index)
