"""What the report's pictures show, worked out for `templates/charts.svg`, which draws them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from optimizer.backends.description import Layer
from optimizer.core.storage.records import Record
from optimizer.release.manifest import EngineEntry, StepEntry
from optimizer.release.report import summary

# In pixels: a line of a label, and the width of its letters.
_LINE, _LETTER = 14, 7


class StepBox(NamedTuple):
    step: StepEntry
    column: int
    row: int
    # The boxes from which an edge leads here.
    sources: list[StepBox]


class Point(NamedTuple):
    name: str
    # In milliseconds a sample.
    latency: float
    score: float
    kind: str


class TensorHistogram(Record):
    """One tensor's values, counted in equal bins over `extent`, and the `range` that its 8 bits cover."""

    tensor: str
    noise: float
    extent: tuple[float, float]
    range: tuple[float, float]
    counts: list[float]

    @property
    def heights(self) -> dict[int, float]:
        """The pixels of each bin that is not empty: 54 for the fullest, and 8 fewer for each decade below it."""
        fullest = max(self.counts, default=0)
        decades = {index: math.log10(fullest / count) for index, count in enumerate(self.counts) if count > 0}
        return {index: round(max(54 - 8 * below, 1), 1) for index, below in decades.items()}


def layout(steps: Sequence[StepEntry]) -> list[StepBox]:
    """Return a box for each step, one column after the last that it needs. An edge that others imply is left out."""
    boxes: dict[str, StepBox] = {}
    ancestors: dict[str, set[str]] = {}
    filled = Counter[int]()
    for step in steps:
        implied = {earlier for need in step.needs for earlier in ancestors[need]}
        ancestors[step.id] = implied | set(step.needs)
        column = 1 + max((boxes[need].column for need in step.needs), default=-1)
        sources = [boxes[need] for need in step.needs if need not in implied]
        boxes[step.id] = StepBox(step, column=column, row=filled[column], sources=sources)
        filled[column] += 1
    return list(boxes.values())


def axis_range(values: Sequence[float | None]) -> tuple[float, float]:
    """Return the ends of an axis that holds `values` with a margin."""
    known = [value for value in values if value is not None]
    margin = (max(known) - min(known)) * 0.2 or abs(known[0]) * 0.01 or 1
    return min(known) - margin, max(known) + margin


def trade_off(engines: Sequence[EngineEntry]) -> tuple[str, list[Point]]:
    """Return a score that all timed engines have, and their points, fastest first, with FP32's on each target."""
    figures = {engine.id: summary.figures(engine) for engine in engines if engine.benchmark}
    metric = next((score for score in summary.SCORES if all(score in found for found in figures.values())), None)
    if metric is None:
        return "", []
    points = {name: Point(name, f["latency_ms"] / f["batch"], f[metric], "engine") for name, f in figures.items()}
    for name, found in figures.items():
        if "speedup" in found:
            label = f"FP32@{name.partition('@')[2]}"
            latency = points[name].latency * found["speedup"]
            itself = 0.0 if metric.endswith("error") else 1.0
            points.setdefault(label, Point(label, latency, found.get(f"reference_{metric}", itself), "reference"))
    return metric, sorted(points.values(), key=lambda point: point.latency)


def label_baselines(labels: Sequence[tuple[str, float, float]]) -> list[float]:
    """Return a y for each name at its x and y: the nearest line above or below where it meets no earlier name."""
    placed: list[tuple[str, float, float]] = []
    for name, x, y in labels:
        taken = [at for other, middle, at in placed if abs(x - middle) < _LETTER * (len(name) + len(other)) / 2]
        lines = [line for step in range(len(labels)) for line in (y - 10 - step * _LINE, y + 19 + step * _LINE)]
        free = (line for line in lines if line > _LINE and all(abs(line - at) >= _LINE for at in taken))
        placed.append((name, x, next(free, lines[0])))
    return [line for _, _, line in placed]


def widths(layers: Sequence[Layer]) -> list[float]:
    """Return each layer's share of a row: its share of the compute, but no narrower than can be seen."""
    visible = [max(layer.share, 0.003) for layer in layers]
    total = sum(visible)
    return [width / total for width in visible]
