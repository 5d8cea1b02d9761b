"""The mean and second moments of a layer's input, which say how an error in its weights reaches its output."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from calibration.graphs.graph import Array

# Correlations are kept within blocks of at most this many inputs, so cost grows with width and not its square.
BLOCK = 1152
_PENDING_ROWS = 1024


def block_size(inputs: int, taps: int) -> int:
    """Return the widest block of whole channels that divides `inputs`, or of taps where a channel is too wide."""
    if taps > BLOCK:
        return max(size for size in range(1, BLOCK + 1) if taps % size == 0)
    return taps * max(count for count in range(1, BLOCK // taps + 1) if inputs % count == 0)


def pack_triangles(products: Array, dtype: type[np.floating]) -> Array:
    """Return the lower half of each symmetric block, row by row."""
    blocks, size, _ = products.shape
    return products.astype(dtype).reshape(blocks, -1).compress(np.tri(size, dtype=bool).reshape(-1), axis=1)


def unpack_triangles(halves: Array, size: int) -> Array:
    """Return the symmetric blocks that `pack_triangles` took `halves` from."""
    return halves.take(_places(size), axis=1)


@lru_cache(8)
def _places(size: int) -> Array:
    steps = np.arange(size)
    row, column = np.maximum.outer(steps, steps), np.minimum.outer(steps, steps)
    return np.asarray(row * (row + 1) // 2 + column)


@dataclass
class Moments:
    """Sums over rows, a row being what one output position reads: every channel's taps, channel by channel.

    Each term is rounded to 32 bits and added in 64, so that the order of adding does not show in what is stored.
    """

    total: Array  # (blocks, size)
    products: Array  # (blocks, size, size)
    rows: int = 0
    _pending: list[Array] = field(default_factory=list)

    @classmethod
    def empty(cls, width: int, size: int) -> Moments:
        return cls(np.zeros((width // size, size)), np.zeros((width // size, size, size)))

    def add(self, rows: Array) -> None:
        self._pending.append(rows)
        if sum(map(len, self._pending)) >= _PENDING_ROWS:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        rows = np.concatenate(self._pending)
        self._pending.clear()
        blocks = rows.reshape(len(rows), *self.total.shape).transpose(1, 0, 2)
        self.products += blocks.transpose(0, 2, 1) @ blocks
        self.total += rows.sum(axis=0, dtype=np.float64).astype(np.float32).reshape(self.total.shape)
        self.rows += len(rows)

    def merged(self, other: Moments) -> Moments:
        return Moments(self.total + other.total, self.products + other.products, self.rows + other.rows)

    @property
    def mean(self) -> Array:
        return (self.total / max(self.rows, 1)).astype(np.float32)

    def second(self, *, centred: bool) -> Array:
        result: Array = self.products.astype(np.float32, copy=False) / np.float32(max(self.rows, 1))
        if centred:
            result -= self.mean[:, :, None] * self.mean[:, None, :]
        return result
