"""One image's boxes, and how they are read from each layout of a detector's outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.activations import sigmoid, softmax

Layout = Literal["yolov5", "yolov8", "end-to-end", "rtdetr", "detr", "detr-sigmoid", "ssd", "boxes", "nvinfer"]
BoxFormat = Literal["xyxy", "yxyx", "cxcywh", "xywh"]
# In a row of these layouts, how many numbers come before the classes' scores.
CANDIDATES = {"yolov5": 5, "yolov8": 4}
YOLO = (*CANDIDATES, "end-to-end")
PLAIN, DETR = ("boxes", "scores", "labels"), ("logits", "pred_boxes")
# DeepStream's nvinfer measures a box from its cell's corner, in units of so many pixels.
_GRID_UNIT = 35.0
_BLOCK = 32


@dataclass(frozen=True)
class Boxes:
    # Rows of x1, y1, x2, y2.
    corners: Array
    scores: Array
    classes: Array
    # What each has besides: more numbers of the model's, or the mask, points or outline that a task makes of those.
    shapes: Array | None = None

    @classmethod
    def of(cls, rows: Array, extra: int = 0) -> Boxes:
        """Read rows of x1, y1, x2, y2, score and class, and of so many more numbers."""
        rows = np.reshape(rows, (-1, 6 + extra)).astype(np.float64)
        return cls(rows[:, :4], rows[:, 4], rows[:, 5], rows[:, 6:] if extra else None)

    @property
    def rows(self) -> Array:
        return np.column_stack([self.corners, self.scores, self.classes])

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Array | slice) -> Boxes:
        shapes = None if self.shapes is None else self.shapes[index]
        return Boxes(self.corners[index], self.scores[index], self.classes[index], shapes)

    def above(self, score: float) -> Boxes:
        return self[self.scores >= score]

    def best_first(self) -> Boxes:
        return self[np.argsort(-self.scores, kind="stable")]

    def scaled(self, height: float, width: float) -> Boxes:
        return replace(self, corners=self.corners * (width, height, width, height))

    def clipped(self, height: float, width: float) -> Boxes:
        """Return them cut to an image, without those that lie outside it."""
        inside = replace(self, corners=self.corners.clip(0, (width, height, width, height)))
        return inside[np.flatnonzero((inside.corners[:, 2:] > inside.corners[:, :2]).all(axis=1))]

    def suppressed(self, iou: float, most: int) -> Boxes:
        """Return those that non-maximum suppression within each class keeps, best first."""
        ranked = self.best_first()
        kept: list[int] = []
        alive = np.ones(len(ranked), bool)
        # Each block of candidates is compared with all that follow at once, since a call costs more than its numbers.
        for start in range(0, len(ranked), _BLOCK):
            own = start + np.flatnonzero(alive[start : start + _BLOCK])
            rivals = start + np.flatnonzero(alive[start:])
            apart = overlaps(ranked.corners[own], ranked.corners[rivals]) <= iou
            repeats = ~apart & (ranked.classes[own, None] == ranked.classes[rivals])
            for best, suppresses in zip(own.tolist(), repeats, strict=True):
                if alive[best] and len(kept) < most:
                    kept.append(best)
                    alive[rivals[suppresses]] = False
            if len(kept) == most:
                break
        return ranked[np.array(kept, int)]


def overlaps(first: Array, second: Array, crowds: Array | bool = False) -> Array:
    """Return each pair's IoU. With a crowd in `second`, it is the share of the first box that lies in it."""
    width = (np.minimum(first[:, None, 2], second[:, 2]) - np.maximum(first[:, None, 0], second[:, 0])).clip(0)
    height = (np.minimum(first[:, None, 3], second[:, 3]) - np.maximum(first[:, None, 1], second[:, 1])).clip(0)
    shared = width * height
    own, other = ((boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]) for boxes in (first, second))
    return np.asarray(shared / np.maximum(own[:, None] + np.where(crowds, 0, other - shared), 1e-12))


def _corners(centred: Array) -> Array:
    middle, half = centred[:, :2].astype(np.float64), centred[:, 2:4] / 2
    return np.concatenate([middle - half, middle + half], axis=1)


def from_plain(corners: Array, scores: Array, classes: Array) -> Boxes:
    if not corners.size == 4 * scores.size == 4 * classes.size:
        raise InputError("`boxes`, `scores` and `labels` must have one entry for each detection of an image.")
    return Boxes.of(np.column_stack([corners.reshape(-1, 4), scores.ravel(), classes.ravel()]))


def from_returned(returned: Any) -> Boxes:
    """Read what a user's function gives: boxes, scores and labels, in that order or by those names."""
    try:
        parts = [returned[name] for name in PLAIN] if isinstance(returned, Mapping) else returned
        corners, scores, classes = (np.asarray(part, float) for part in parts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"`decode` must return `boxes`, `scores` and `labels`, as numbers ({error!r}).") from error
    if (corners.size and corners.shape[-1:] != (4,)) or (classes % 1).any() or (classes < 0).any():
        raise InputError("`decode` must return rows of x1, y1, x2, y2 as `boxes`, and class numbers as `labels`.")
    if not corners.size == 4 * scores.size == 4 * classes.size:
        raise InputError("`decode` must return as many `scores` and `labels` as `boxes`.")
    return from_plain(corners, scores, classes)


def from_candidates(rows: Array, *, objectness: bool, least: float, extra: int = 0) -> Boxes:
    """Read YOLO's rows: a centre and a size, perhaps an objectness, and a score for each class. The best class wins."""
    # No class scores above its box's objectness.
    rows, end = rows[rows[:, 4] >= least] if objectness else rows, rows.shape[1] - extra
    probabilities = rows[:, 5:end] * rows[:, 4:5] if objectness else rows[:, 4:end]
    scores = probabilities.max(axis=1)
    kept = rows[keep := scores >= least]
    shapes = kept[:, end:].astype(np.float64) if extra else None
    return Boxes(_corners(kept), scores[keep].astype(np.float64), probabilities[keep].argmax(axis=1), shapes)


def from_centred(rows: Array, extra: int = 0) -> Boxes:
    """Read rows of a centre, a size, a score and a class."""
    return Boxes.of(np.column_stack([_corners(rows), rows[:, 4:]]), extra)


def from_priors(probabilities: Array, places: Array, form: BoxFormat, classes: slice, least: float) -> Boxes:
    """Read an SSD's candidates, each of which may be of several `classes`. Any other column is the background."""
    priors, columns = np.nonzero(probabilities[:, classes] >= least)
    columns, own = columns + (classes.start or 0), places[priors].astype(np.float64)
    own[:, 2:] += own[:, :2] * (form == "xywh")
    corners = _corners(own) if form == "cxcywh" else own[:, [1, 0, 3, 2]] if form == "yxyx" else own
    return Boxes.of(np.column_stack([corners, probabilities[priors, columns], columns]))


def from_queries(logits: Array, centred: Array) -> Boxes:
    """Read DETR's queries, as shares of the image. The last class is "no object"."""
    probabilities = softmax(logits.astype(np.float64))[:, :-1]
    return Boxes(_corners(centred), probabilities.max(axis=1), probabilities.argmax(axis=1))


def from_sigmoid_queries(logits: Array, centred: Array, most: int | None) -> Boxes:
    """Read the queries of DETR's successors, in which a query may give several classes."""
    best = np.argsort(-logits, axis=None, kind="stable")[: most or len(logits)]
    queries, classes = np.divmod(best, logits.shape[1])
    return Boxes(_corners(centred[queries]), sigmoid(logits.ravel()[best].astype(np.float64)), classes)


def grid_terms(cells: int, width: int) -> tuple[Array, Array]:
    """Return origins and units, each `[4, cells]`. A corner's pixel is `origins + units * bbox`."""
    across = np.arange(cells) * math.ceil(width / cells) + 0.5
    origins = np.stack([across, np.full(cells, 0.5)] * 2)
    return origins, np.broadcast_to(np.array([[-_GRID_UNIT], [-_GRID_UNIT], [_GRID_UNIT], [_GRID_UNIT]]), origins.shape)


def from_grid(cov: Array, bbox: Array, width: int) -> Boxes:
    """Read nvinfer's grid, of one row: `cov` has each class's score in each cell, and `bbox` its box there."""
    classes, cells = np.nonzero(cov[:, 0] > 0)
    origins, units = grid_terms(cov.shape[-1], width)
    corners = origins + units * bbox.reshape(len(cov), 4, -1)
    return Boxes(corners[classes, :, cells], cov[classes, 0, cells].astype(float), classes.astype(float))
