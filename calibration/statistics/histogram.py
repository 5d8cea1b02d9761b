"""Histograms for each channel, on a logarithmic grid that is the same for all data, so merging them is exact."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from calibration.graphs.graph import Array

# A float32's exponent and top three mantissa bits are its bin: eight bins an octave, with no logarithm to take.
_SHIFT = 20
STEPS = 1 << (23 - _SHIFT)
_CODES = 1 << (31 - _SHIFT)
BINS = 128


@dataclass
class LogHistogram:
    """`counts[channel, sign, bin]` over the 16 octaves up to `top`. Bin 0 holds zero and all that is smaller."""

    counts: Array
    top: int = BINS - 1

    @classmethod
    def empty(cls, channels: int) -> Self:
        return cls(np.zeros((channels, 2, BINS), np.uint32))

    @property
    def sampled(self) -> int:
        """How many values of each channel were counted, and at least 1."""
        return max(int(self.counts[0].sum()), 1)

    def _raise_top(self, top: int) -> None:
        shift = min(top - self.top, BINS - 1)
        if shift > 0:
            moved = np.zeros_like(self.counts)
            moved[..., 0] = self.counts[..., : shift + 1].sum(axis=-1)
            moved[..., 1 : BINS - shift] = self.counts[..., shift + 1 :]
            self.counts, self.top = moved, top

    def add(self, values: Array) -> None:
        """Count float32 `values`, whose channels lie along axis 1."""
        codes = np.ascontiguousarray(values).view(np.uint32) >> _SHIFT
        self._raise_top(int(np.float32(max(values.max(), -values.min())).view(np.uint32) >> _SHIFT) % _CODES)
        table = np.clip(np.arange(_CODES) - (self.top - BINS + 1), 0, BINS - 1)
        slots = np.concatenate([table, table + BINS]).take(codes)
        slots += (np.arange(len(self.counts)) * 2 * BINS).reshape(-1, *[1] * (values.ndim - 2))
        np.add.at(self.counts.reshape(-1), slots.reshape(-1), np.uint32(1))

    def merge(self, other: Self) -> None:
        aligned = LogHistogram(other.counts, other.top)
        aligned._raise_top(self.top)
        self._raise_top(other.top)
        self.counts = self.counts + aligned.counts

    def points(self) -> tuple[Array, Array, Array]:
        """Return channel, value and count of points that stand for the non-zero values, spread evenly in each bin."""
        edges = ((np.arange(BINS + 1) + self.top - BINS + 1).astype(np.uint32) << _SHIFT).view(np.float32)
        channel, sign, index = np.nonzero(self.counts[..., 1:])
        index += 1
        pieces = int(np.clip(512 // len(self.counts), 1, 32))
        # Each channel takes another place within the bin, so that together they fill it.
        place = (np.arange(pieces) + (0.5 + channel[:, None] * 0.618034) % 1) / pieces
        values = (edges[index, None] + place * np.diff(edges)[index, None]) * (1 - 2 * sign[:, None])
        counts = self.counts[channel, sign, index] / pieces
        return channel.repeat(pieces), values.reshape(-1), counts.repeat(pieces)
