"""Chooses a few batches that span a data set's shapes and values, in one pass and holding no others."""

import math
from collections.abc import Iterable

from optimizer.runtime import Feed

_MAX_BATCHES = 8
Numbered = tuple[int, Feed]


def _measures(feed: Feed) -> dict[str, float]:
    """Return what batches differ in, the most telling first. A mask's mean spans the lengths of texts padded alike."""
    measures: dict[str, float] = {"sample": sum(math.prod(array.shape[1:]) for array in feed.values())}
    measures |= {f"{name} {axis}": size for name, array in feed.items() for axis, size in enumerate(array.shape)}
    filled = {name: array for name, array in feed.items() if array.size and array.dtype.kind in "fiub"}
    for statistic in ("mean", "max", "min"):
        measures |= {f"{name} {statistic}": float(getattr(array, statistic)()) for name, array in filled.items()}
    return measures


def choose(batches: Iterable[Numbered]) -> list[Numbered]:
    """Return the first batch that is lowest and the first that is highest by each measure, in the data's order."""
    extremes: dict[tuple[str, int], tuple[float, Numbered]] = {}
    for batch in batches:
        for name, value in _measures(batch[1]).items():
            for sign in (-1, 1):
                if (name, sign) not in extremes or sign * value > extremes[name, sign][0]:
                    extremes[name, sign] = (sign * value, batch)
    distinct = {id(feed): (number, feed) for _, (number, feed) in extremes.values()}
    return sorted(list(distinct.values())[:_MAX_BATCHES], key=lambda batch: batch[0])
