"""How our result for an item differs from a library's, beyond what rounding explains."""

from collections.abc import Sequence
from typing import Any

from optimizer.runtime import Array, np
from optimizer.runtime.boxes import Boxes, overlaps
from optimizer.runtime.polygons import pair_up
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tasks.generative import GenerativeTask

# The share of a mask's pixels that may lie on a tie, and of a picture's longest box side by which a corner may move.
_TIED_PIXELS, _CORNER_SLACK = 0.002, 0.01
_SAME_BOX, _SAME_SHAPE, _SLIVER = 0.95, 0.8, 0.05


def _compare_numbers(ours: Array, theirs: Array, tolerance: float) -> str | None:
    if ours.shape != theirs.shape:
        return f"it has {ours.size} numbers here, and {theirs.size} there"
    worst = int(np.abs(ours - theirs).argmax())
    if abs(ours[worst] - theirs[worst]) <= tolerance * max(np.abs(theirs).max(), 1 if theirs.size == 1 else 0.01):
        return None
    return f"{f'number {worst}' if ours.size > 1 else 'it'} is {ours[worst]:.4g} here, and {theirs[worst]:.4g} there"


def _unmatched(task: Detection, boxes: Boxes, others: Boxes, tolerance: float) -> Boxes:
    """Return the boxes that `others` lack. A tie with the threshold, the last kept or a rival is excused."""
    slack = max(1.5, _CORNER_SLACK * np.abs(boxes.corners).max(initial=0))
    alike = (boxes.classes[:, None] == others.classes) & (np.abs(boxes.scores[:, None] - others.scores) <= tolerance)
    placed = np.abs(boxes.corners[:, None] - others.corners).max(axis=2, initial=0) <= slack
    if task.iou is not None:
        tied = (np.abs(boxes.scores[:, None] - boxes.scores) <= tolerance / 50).sum(axis=1) > 1
        placed |= tied[:, None] & (overlaps(boxes.corners, others.corners) > 0)
    excused = boxes.scores <= task.threshold + tolerance
    if len(others) == len(boxes) > 0 and (alike & placed).any(axis=1).mean() > 0.5:
        excused |= boxes.scores <= others.scores.min() + tolerance
    if task.clip:
        # A library keeps a box that the image's edge cuts to nothing.
        excused |= (boxes.corners[:, 2:] - boxes.corners[:, :2] <= slack).any(axis=1)
    if task.head == "segment":
        # A box whose mask is empty is dropped, and one pixel decides that.
        sizes = (boxes.corners[:, 2:] - boxes.corners[:, :2]).prod(axis=1)
        excused |= [mask.area for mask in np.asarray(boxes.shapes)] < _SLIVER * sizes
    return boxes[np.flatnonzero(~(alike & placed).any(axis=1) & ~excused)]


def _compare_boxes(task: Detection, ours: Boxes, theirs: Boxes, tolerance: float) -> str | None:
    ours = ours.above(task.threshold)
    for boxes, others, side in ((theirs, ours, "there"), (ours, theirs, "here")):
        if len(lone := _unmatched(task, boxes, others, tolerance)):
            box = f"class {lone.classes[0]:g} at {lone.corners[0].round().tolist()} with {lone.scores[0]:.3g}"
            return f"it has {len(ours)} boxes here and {len(theirs)} there, and {box} is only {side}"
    return None if ours.shapes is None or theirs.shapes is None else _compare_shapes(task, ours, theirs, tolerance)


def _compare_shapes(task: Any, ours: Boxes, theirs: Boxes, tolerance: float) -> str | None:
    """A library's mask may lie a pixel or so aside, which is much of a small one, so the mean is judged."""
    same = (ours.classes[:, None] == theirs.classes) & (np.abs(ours.scores[:, None] - theirs.scores) <= tolerance)
    pairs = pair_up(overlaps(ours.corners, theirs.corners) * same, _SAME_BOX)
    alike = [task.likeness(ours[row : row + 1], theirs[column : column + 1]) for row, column in pairs]
    if alike and (mean := np.mean(alike)) < _SAME_SHAPE:
        return f"the masks, points or outlines in its boxes are only {mean:.0%} alike"
    return None


def _compare_entities(ours: Sequence[Any], theirs: Sequence[Any], tolerance: float) -> str | None:
    got, wanted = ([(each["label"], each["text"]) for each in side] for side in (ours, theirs))
    if got != wanted:
        return f"its entities are {got[:8]} here, and {wanted[:8]} there"
    scores = [np.array([1, *(each["score"] for each in side)]) for side in (ours, theirs)]
    return _compare_numbers(scores[0], scores[1], tolerance)


def compare_results(task: Task, ours: Any, theirs: Any, tolerance: float) -> str | None:
    """Return a phrase on the difference, if there is one. `ours` is from `Task.decode`."""
    if isinstance(task, Detection):
        return _compare_boxes(task, ours, theirs, tolerance)
    if isinstance(task, GenerativeTask):
        return None if ours.text.strip() == theirs.strip() else f"it is {ours.text!r} here, and {theirs!r} there"
    if task.name == "segmentation":
        share = float((ours != theirs).mean())
        return f"{share:.1%} of its pixels have another class" if share > _TIED_PIXELS else None
    if task.name == "token-classification":
        return _compare_entities(ours, theirs, tolerance)
    ours, theirs = np.ravel(task.format_result(ours) if task.name == "reranking" else ours), np.ravel(theirs)
    # We give both classes of one score.
    binary = task.name == "classification" and (ours.size, theirs.size) == (2, 1)
    return _compare_numbers(ours[1:] if binary else ours, theirs, tolerance)
