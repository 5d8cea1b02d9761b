"""One image's boxes, and how they are read from each layout of a detector's outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from optimizer.errors import InputError
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array

PLAIN, DETR = ("boxes", "scores", "labels"), ("logits", "pred_boxes")


@dataclass(frozen=True)
class Boxes:
    # Rows of x1, y1, x2, y2.
    corners: Array
    scores: Array
    classes: Array

    @classmethod
    def of(cls, rows: Array) -> Boxes:
        """From rows of x1, y1, x2, y2, score and class."""
        rows = np.reshape(rows, (-1, 6)).astype(np.float64)
        return cls(rows[:, :4], rows[:, 4], rows[:, 5])

    @property
    def rows(self) -> Array:
        return np.column_stack([self.corners, self.scores, self.classes])

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Array | slice) -> Boxes:
        return Boxes(self.corners[index], self.scores[index], self.classes[index])

    def above(self, score: float) -> Boxes:
        return self[self.scores >= score]

    def best_first(self) -> Boxes:
        return self[np.argsort(-self.scores, kind="stable")]

    def scaled(self, height: float, width: float) -> Boxes:
        return replace(self, corners=self.corners * (width, height, width, height))

    def clipped(self, height: float, width: float) -> Boxes:
        """Cut to an image, without those that lie outside it."""
        inside = replace(self, corners=self.corners.clip(0, (width, height, width, height)))
        return inside[np.flatnonzero((inside.corners[:, 2:] > inside.corners[:, :2]).all(axis=1))]

    def suppressed(self, iou: float, most: int) -> Boxes:
        """Non-maximum suppression within each class. The best comes first."""
        ranked = self.best_first()
        kept: list[int] = []
        alive = np.ones(len(ranked), bool)
        while alive.any() and len(kept) < most:
            best = int(alive.argmax())
            kept.append(best)
            rivals = np.flatnonzero(alive & (ranked.classes == ranked.classes[best]))
            alive[rivals] = overlaps(ranked.corners[[best]], ranked.corners[rivals])[0] <= iou
            alive[best] = False
        return ranked[np.array(kept, int)]


def overlaps(first: Array, second: Array, crowds: Array | bool = False) -> Array:
    """The IoU of each pair. With a box of `second` that is a crowd, it is the share of the first that lies in it."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(axis=-1)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    return np.asarray(shared / np.maximum(own[:, None] + np.where(crowds, 0, other - shared), 1e-12))


def _corners(centred: Array) -> Array:
    middle, half = centred[:, :2].astype(np.float64), centred[:, 2:4] / 2
    return np.concatenate([middle - half, middle + half], axis=1)


def from_plain(corners: Array, scores: Array, classes: Array) -> Boxes:
    if not corners.size == 4 * scores.size == 4 * classes.size:
        raise InputError("`boxes`, `scores` and `labels` must have one entry for each detection of an image.")
    return Boxes.of(np.column_stack([corners.reshape(-1, 4), scores.ravel(), classes.ravel()]))


def from_candidates(rows: Array, *, objectness: bool, least: float) -> Boxes:
    """YOLO's rows: a centre and a size, perhaps an objectness, and a score for each class. The best class wins."""
    chances = rows[:, 5:] * rows[:, 4:5] if objectness else rows[:, 4:]
    scores = chances.max(axis=1)
    keep = scores >= least
    return Boxes(_corners(rows[keep]), scores[keep].astype(np.float64), chances[keep].argmax(axis=1))


def from_queries(logits: Array, centred: Array) -> Boxes:
    """DETR's, as shares of the image. The last class is "no object"."""
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    chances = (powers / powers.sum(axis=-1, keepdims=True))[:, :-1]
    return Boxes(_corners(centred), chances.max(axis=1), chances.argmax(axis=1))


def from_sigmoid_queries(logits: Array, centred: Array) -> Boxes:
    """Those of DETR's successors, in which a query may give several classes."""
    best = np.argsort(-logits, axis=None, kind="stable")[: len(logits)]
    queries, classes = np.divmod(best, logits.shape[1])
    return Boxes(_corners(centred[queries]), (1 + np.tanh(logits.ravel()[best].astype(np.float64) / 2)) / 2, classes)


def readable(names: Collection[str]) -> bool:
    return set(PLAIN) <= set(names) or set(DETR) <= set(names)


def from_named(outputs: Mapping[str, Array], frame: Array) -> Boxes:
    """From one image's outputs, where no task decodes them. `frame` is the input's height and width."""
    if not readable(outputs):
        raise InputError(
            f"boxes are read from outputs named {', '.join(PLAIN)} (or DETR's {' and '.join(DETR)}), and there are "
            f"{', '.join(outputs)}. Give `task: detection`, or `postprocess: file.py:function` to make those."
        )
    if set(PLAIN) <= outputs.keys():
        return from_plain(*(outputs[name] for name in PLAIN))
    return from_queries(*(outputs[name] for name in DETR)).scaled(*frame)
