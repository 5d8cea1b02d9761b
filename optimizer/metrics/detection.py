"""Boxes: reading them from a model's outputs, matching two models' without labels, and COCO's mAP."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from optimizer.errors import InputError
from optimizer.metrics.measures import Averaged, Measure, Pooled, Ratio
from optimizer.system import tools
from optimizer.tensors.arrays import Array

# A box that falls below the threshold by less than this share of it has only wavered.
_WAVER = 0.2
_PLAIN, _DETR = ("boxes", "scores", "labels"), ("logits", "pred_boxes")


@dataclass(frozen=True)
class Boxes:
    """One image's detections, as x1, y1, x2, y2 in the pixels of the model's input."""

    corners: Array
    scores: Array
    classes: Array

    @classmethod
    def of(cls, rows: Array) -> Boxes:
        rows = np.reshape(rows, (-1, 6))
        return cls(rows[:, :4], rows[:, 4], rows[:, 5])

    def above(self, score: float) -> Boxes:
        keep = self.scores >= score
        return Boxes(self.corners[keep], self.scores[keep], self.classes[keep])


def readable(names: Any) -> bool:
    return set(_PLAIN) <= set(names) or set(_DETR) <= set(names)


def decode(samples: Sequence[Mapping[str, Array]], frames: Array | None) -> list[Array]:
    """For each image's outputs, rows of x1, y1, x2, y2, score and class. `frames` has each image's height and width."""
    if not readable(samples[0]):
        raise InputError(
            f"boxes are read from outputs named {', '.join(_PLAIN)} (or DETR's {' and '.join(_DETR)}), and there are "
            f"{', '.join(samples[0])}. Give `postprocess: file.py:function` to make those."
        )
    if set(_PLAIN) <= samples[0].keys():
        return list(map(_from_plain, samples))
    return list(map(_from_queries, samples, np.ones((len(samples), 2)) if frames is None else frames))


def _from_plain(outputs: Mapping[str, Array]) -> Array:
    corners, scores, classes = np.reshape(outputs["boxes"], (-1, 4)), outputs["scores"], outputs["labels"]
    if not len(corners) == scores.size == classes.size:
        raise InputError("`boxes`, `scores` and `labels` must have one entry for each detection of an image.")
    return np.column_stack([corners, scores.ravel(), classes.ravel()]).astype(np.float64)


def _from_queries(outputs: Mapping[str, Array], frame: Array) -> Array:
    """The last class is "no object"."""
    logits, centred = outputs["logits"].astype(np.float64), outputs["pred_boxes"]
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    chances = (powers / powers.sum(axis=-1, keepdims=True))[:, :-1]
    corners = np.concatenate([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2], axis=1)
    return np.column_stack([corners * np.tile(frame[::-1], 2), chances.max(axis=1), chances.argmax(axis=1)])


def _overlaps(first: Array, second: Array) -> Array:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(axis=-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def _partners(wanted: Boxes, offered: Boxes, iou: float) -> Array:
    """The score of each wanted box's match among those offered, or NaN. The most confident choose first."""
    overlaps = np.where(wanted.classes[:, None] == offered.classes, _overlaps(wanted.corners, offered.corners), 0)
    found = np.full(len(wanted.scores), np.nan)
    for row in np.argsort(-wanted.scores, kind="stable"):
        if overlaps[row].max(initial=0) >= iou:
            found[row] = offered.scores[best := overlaps[row].argmax()]
            overlaps[:, best] = 0
    return found


@dataclass(frozen=True)
class Matches:
    """For each image, of the boxes at the deployed threshold."""

    # The reference's, and how many of them the engine has.
    wanted: Array
    recalled: Array
    # The engine's, and how many of them the reference has.
    given: Array
    confirmed: Array
    # How many of the reference's the engine has at any score, and the sum of the changes in their scores.
    paired: Array
    drift: Array


def match(reference: Sequence[Boxes], engine: Sequence[Boxes], score: float, iou: float) -> Matches:
    rows = []
    for before, after in zip(reference, engine, strict=True):
        wanted, given = before.above(score), after.above(score)
        recalled = _partners(wanted, after.above(score * (1 - _WAVER)), iou)
        confirmed = _partners(given, before.above(score * (1 - _WAVER)), iou)
        changes = np.abs(_partners(wanted, after.above(score / 10), iou) - wanted.scores)
        counts = (np.isfinite(scores).sum() for scores in (wanted.scores, recalled, given.scores, confirmed, changes))
        rows.append((*counts, np.nansum(changes)))
    found = Matches(*np.array(rows, float).T)
    if not (found.wanted.any() or found.given.any()):
        raise InputError(f"no box has a score of {score:g}, so there are none to compare. Check the preprocessing.")
    return found


def _share(part: Array, whole: Array, otherwise: float) -> Measure:
    return Ratio(part, whole) if whole.any() else Averaged(np.full(len(whole), otherwise))


MATCHED: dict[str, Callable[[Matches], Measure]] = {
    "box_agreement": lambda found: Ratio(found.recalled + found.confirmed, found.wanted + found.given),
    "box_recall": lambda found: _share(found.recalled, found.wanted, 1),
    "box_precision": lambda found: _share(found.confirmed, found.given, 1),
    "score_drift": lambda found: _share(found.drift, found.paired, 0),
}


def _coco(images: int, classes: set[int], boxes: list[dict[str, Any]]) -> Any:
    from pycocotools.coco import COCO

    found = COCO()
    found.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": number} for number in sorted(classes)],
        "annotations": [box | {"id": n, "area": box["bbox"][2] * box["bbox"][3]} for n, box in enumerate(boxes, 1)],
    }
    found.createIndex()
    return found


def average_precision(detected: Sequence[Boxes], truth: Sequence[Sequence[Sequence[float]]]) -> Measure:
    """mAP over IoU 0.5 to 0.95. `truth` has, for each image, rows of x, y, width, height, class and crowd."""
    tools.require(["pycocotools"], "map")
    from pycocotools.cocoeval import COCOeval

    wanted: list[dict[str, Any]] = [
        {"image_id": image, "bbox": list(row[:4]), "category_id": int(row[4]), "iscrowd": int(row[5])}
        for image, rows in enumerate(truth)
        for row in rows
    ]
    got = [
        {"image_id": image, "bbox": [x, y, right - x, bottom - y], "category_id": int(number), "score": float(score)}
        for image, boxes in enumerate(detected)
        for (x, y, right, bottom), score, number in zip(
            boxes.corners.tolist(), boxes.scores, boxes.classes, strict=True
        )
    ]
    classes = {box["category_id"] for box in wanted}
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(_coco(len(truth), classes, wanted), _coco(len(truth), classes, got), "bbox")
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = [[0, 1e10]], ["all"], [100]
        scorer.evaluate()
    matched = scorer.evalImgs

    def score(rows: Array) -> float:
        kept = set(rows.tolist())
        scorer.evalImgs = [entry if entry and entry["image_id"] in kept else None for entry in matched]
        with redirect_stdout(io.StringIO()):
            scorer.accumulate()
        known = scorer.eval["precision"][scorer.eval["precision"] > -1]
        return float(known.mean()) if known.size else np.nan

    return Pooled(score, len(truth))
