"""Boxes: reading them from a model's outputs, matching two models' without labels, and COCO's mAP."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from optimizer.errors import InputError
from optimizer.metrics.measures import Measure, Pooled, Ratio
from optimizer.system import tools
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array

_PLAIN, _DETR = ("boxes", "scores", "labels"), ("logits", "pred_boxes")


@dataclass(frozen=True)
class Boxes:
    """One image's detections, as x1, y1, x2, y2 in the pixels of the model's input."""

    corners: Array
    scores: Array
    classes: Array

    def above(self, score: float) -> Boxes:
        keep = self.scores >= score
        return Boxes(self.corners[keep], self.scores[keep], self.classes[keep])


def readable(names: Any) -> bool:
    return set(_PLAIN) <= set(names) or set(_DETR) <= set(names)


def decode(samples: Mapping[str, Sequence[Array]], frames: Array | None) -> list[Boxes]:
    """`samples` holds each output's array for each image, and `frames` each image's height and width."""
    if not readable(samples):
        raise InputError(
            f"boxes are read from outputs named {', '.join(_PLAIN)} (or DETR's {' and '.join(_DETR)}), and there are "
            f"{', '.join(samples)}. Give `postprocess: file.py:function` to make those."
        )
    if set(_PLAIN) <= samples.keys():
        found = [np.reshape(b, (-1, 4)).astype(np.float64) for b in samples["boxes"]]
        flat = ([np.ravel(a) for a in samples[name]] for name in _PLAIN[1:])
        boxes = list(map(Boxes, found, *flat))
        if any(not len(b.corners) == len(b.scores) == len(b.classes) for b in boxes):
            raise InputError("`boxes`, `scores` and `labels` must have one entry for each detection of an image.")
        return boxes
    sizes = np.ones((len(samples["logits"]), 2)) if frames is None else frames
    return list(map(_from_queries, samples["logits"], samples["pred_boxes"], sizes))


def _from_queries(logits: Array, centred: Array, frame: Array) -> Boxes:
    """The last class is "no object"."""
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    chances = (powers / powers.sum(axis=-1, keepdims=True))[:, :-1]
    corners = np.concatenate([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2], axis=1)
    return Boxes(corners * np.tile(frame[::-1], 2), chances.max(axis=1), chances.argmax(axis=1))


def _overlaps(first: Array, second: Array) -> Array:
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(axis=-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12))


def _matches(wanted: Boxes, offered: Boxes, iou: float) -> int:
    overlaps = _overlaps(wanted.corners, offered.corners) * (wanted.classes[:, None] == offered.classes)
    found = 0
    for row in np.argsort(-wanted.scores, kind="stable"):
        if overlaps[row].max(initial=0) >= iou:
            overlaps[:, overlaps[row].argmax()] = 0
            found += 1
    return found


def agreement(reference: Sequence[Boxes], engine: Sequence[Boxes], score: float, iou: float) -> Measure:
    """The share of either side's confident boxes that the other has too.

    The match need only have half the score, so a box that wavers about the threshold is no disagreement.
    """
    matched, total = np.zeros((2, len(reference)))
    for image, pair in enumerate(zip(reference, engine, strict=True)):
        for own, other in (pair, pair[::-1]):
            confident = own.above(score)
            matched[image] += _matches(confident, other.above(score / 2), iou)
            total[image] += len(confident.scores)
    if not total.any():
        raise InputError(f"no box has a score of {score:g}, so there are none to compare. Check the preprocessing.")
    return Ratio(matched, total)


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
