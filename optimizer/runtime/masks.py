"""Masks of one thing: as pixels, as COCO's run lengths, and as filled polygons."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from optimizer.runtime import Array, np

# COCO traces an outline at so many steps a pixel.
_STEPS = 5


def to_run_lengths(mask: Array) -> dict[str, Any]:
    """Return COCO's `size` and `counts`, which go by columns and start with a run of zeros."""
    flat = mask.ravel("F")
    changes = np.flatnonzero(np.diff(flat, prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(changes, prepend=0, append=flat.size).tolist()}


def unpack_counts(packed: str) -> list[int]:
    """Return the counts in COCO's compressed form: five bits a letter, each from the fourth as a difference."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in packed):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            counts.append(value - (1 << shift) * bool(code & 16) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def from_run_lengths(runs: Mapping[str, Any]) -> Array:
    return np.repeat(np.arange(len(runs["counts"])) % 2 == 1, runs["counts"]).reshape(runs["size"], order="F")


def fill(polygons: Sequence[Array], height: int, width: int) -> Array:
    """Return the pixels whose centres lie in any of the polygons, rounded much as COCO does."""
    mask, columns = np.zeros((height, width), bool), np.arange(width) * _STEPS + _STEPS // 2
    for polygon in polygons:
        starts = np.floor(polygon * _STEPS + 0.5)
        ends = np.roll(starts, -1, axis=0)
        edges, crossed = np.nonzero((starts[:, :1] <= columns) != (ends[:, :1] <= columns))
        start, step = starts[edges], (ends - starts)[edges]
        slope = step[:, 1] / step[:, 0]
        # Of the two steps about a column's centre, the higher counts.
        level = start[:, 1] + slope * (columns[crossed] + 0.5 - start[:, 0]) - np.minimum(np.abs(slope), 1) / 2
        rows = np.ceil((np.floor(level + 0.5) + 0.5) / _STEPS - 0.5).clip(0, height).astype(int)
        flips = np.zeros((height + 1, width), bool)
        np.logical_xor.at(flips, (rows, crossed), True)
        mask |= np.logical_xor.accumulate(flips[:-1])
    return mask


@dataclass(frozen=True, eq=False)
class Patch:
    """The part of a mask that is not all empty."""

    pixels: Array
    top: int
    left: int
    # The height and the width of the whole mask.
    size: tuple[int, int]

    @classmethod
    def of(cls, mask: Array) -> Self:
        rows, columns = (np.flatnonzero(mask.any(axis=axis)).tolist() or [0] for axis in (1, 0))
        inside = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return cls(inside.copy(), rows[0], columns[0], (mask.shape[0], mask.shape[1]))

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def whole(self) -> Array:
        mask = np.zeros(self.size, bool, order="F")
        mask[self.top :, self.left :][: len(self.pixels), : self.pixels.shape[1]] = self.pixels
        return mask

    def shared(self, other: Self) -> int:
        top, left = max(self.top, other.top), max(self.left, other.left)
        ours, theirs = (each.pixels[top - each.top :, left - each.left :] for each in (self, other))
        height, width = map(min, ours.shape, theirs.shape)
        return int(np.count_nonzero(ours[:height, :width] & theirs[:height, :width]))
