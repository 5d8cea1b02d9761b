"""The metrics of a detector whose boxes each have a shape: a mask, key points or an outline.

Its task says how alike two shapes are, from 0 to 1. It has `against_truth(ranked, truth)`, which gives each pair's
likeness and the true things that do not count, and `likeness(ours, theirs)` for two of its own.
"""

from dataclasses import replace
from typing import Any

from optimizer.runtime import Feed, np
from optimizer.runtime.boxes import Boxes, overlaps
from optimizer.runtime.metrics import Metric, box_matching, ratio
from optimizer.runtime.polygons import pair_up
from optimizer.runtime.truth import Truth


def _find_hits(task: Any, found: Boxes, truth: Truth) -> Feed | None:
    ranked = found.best_first()
    if (compared := task.against_truth(ranked, truth)) is None:
        return None
    likeness, uncounted = compared
    return box_matching.hits_of(ranked, truth, likeness, uncounted, task.most_scored)


def _paired_likeness(task: Any, found: Boxes, reference: Boxes) -> tuple[float, int]:
    """Return the sum of the likenesses of the boxes that both sides have, and their number."""
    ours, theirs = found.above(task.threshold / 2), reference.above(task.threshold)
    pairs = pair_up(overlaps(ours.corners, theirs.corners) * (ours.classes[:, None] == theirs.classes))
    each = (task.likeness(ours[row : row + 1], theirs[column : column + 1]) for row, column in pairs)
    return float(np.sum(list(each))), len(pairs)


def average_precision(name: str, description: str, needs: str) -> Metric:
    return replace(box_matching.MAP, name=name, description=description, per_sample=_find_hits, needs=needs)


def agreement(name: str, description: str) -> Metric:
    needs = box_matching.BOX_IOU.needs
    return Metric(name, description, _paired_likeness, ratio, lambda _, allowed: {"min": allowed.overlap}, needs=needs)


def distance(task: Any, found: Boxes, reference: Boxes) -> float:
    """Return how far the shapes of the boxes that both sides have are from being alike, in all."""
    total, count = _paired_likeness(task, found, reference)
    return round(count - total, 6)
