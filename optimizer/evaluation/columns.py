"""What is kept of each sample, gathered batch by batch."""

import numpy as np

from optimizer.runtime import Array

# An array costs more memory than a small batch's numbers do, so this many are joined into one.
_MOST_PIECES = 256


class ColumnBuilder:
    def __init__(self) -> None:
        self.batches = 0
        self._joined: list[Array] = []
        self._pieces: list[Array] = []
        self._row_shapes: set[tuple[int, ...]] = set()

    def add(self, piece: Array) -> None:
        self.batches += 1
        self._row_shapes.add(piece.shape[1:])
        if self.ragged:
            return
        self._pieces.append(piece)
        if len(self._pieces) == _MOST_PIECES:
            self._joined.append(np.concatenate(self._pieces))
            self._pieces = []

    @property
    def ragged(self) -> bool:
        """Whether its rows differ in shape, so that they make no column."""
        return len(self._row_shapes) > 1

    def finish(self) -> Array:
        return np.concatenate(self._joined + self._pieces)
