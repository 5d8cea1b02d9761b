"""The metrics of boxes: matching two models' without labels, and COCO's mAP."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from optimizer.errors import InputError
from optimizer.metrics.boxes import Boxes, overlaps
from optimizer.metrics.limits import Drift, Limit, Matching
from optimizer.metrics.measures import Averaged, Measure, Pooled, Ratio
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array

USUAL_SCORE = 0.5
# A box that falls below the threshold by less than this share of it has only wavered.
_WAVER = 0.2
# COCO's: overlaps from 0.5 to 0.95, points of the recall curve, and boxes that count of one class in one image.
_OVERLAPS, _RECALLS, _MOST = 10, 101, 100

Tally = Mapping[str, Any]


def tally(found: Boxes, reference: Boxes, truth: Array | None) -> Tally:
    """What the metrics need of one image. `truth` has rows of x, y, width, height, class and crowd."""
    ranked = found.best_first()
    kept = {"boxes": ranked.rows.round(6)}
    if reference is not found:
        kept["reference"] = reference.best_first().rows.round(6)
    if truth is not None:
        truth = np.reshape(truth, (-1, 6))
        kept["hits"], kept["ignored"] = _against_truth(ranked, truth)
        kept["true_classes"] = truth[truth[:, 5] == 0, 4]
    return kept


def _against_truth(ranked: Boxes, truth: Array) -> tuple[Array, Array]:
    """For each box, a bit for each of COCO's overlaps: whether it finds a true box, and whether it does not count."""
    crowds = truth[:, 5] != 0
    corners = np.concatenate([truth[:, :2], truth[:, :2] + truth[:, 2:4]], axis=1)
    shared = np.where(ranked.classes[:, None] == truth[:, 4], overlaps(ranked.corners, corners, crowds), 0)
    levels, bits = np.linspace(0.5, 0.95, _OVERLAPS), 1 << np.arange(_OVERLAPS)
    hits, ignored = np.zeros((2, len(ranked)), int)
    free = np.tile(~crowds, (_OVERLAPS, 1))
    for row in np.flatnonzero((shared >= levels[0]).any(axis=1)):
        offered = np.where(free, shared[row], 0)
        hit = offered.max(axis=1) >= levels
        # Of two that are as good, COCO takes the later.
        free[hit, -1 - offered[hit, ::-1].argmax(axis=1)] = False
        hits[row] = bits[hit].sum()
        ignored[row] = bits[~hit & (shared[row, crowds].max(initial=0) >= levels)].sum()
    for number in np.unique(ranked.classes):
        surplus = np.flatnonzero(ranked.classes == number)[_MOST:]
        hits[surplus], ignored[surplus] = 0, bits.sum()
    return hits, ignored


def _class_precision(hits: Array, ignored: Array, true_boxes: int) -> float:
    """From the bits of one class's boxes, best first."""
    bits = 1 << np.arange(_OVERLAPS)[:, None]
    found, counted = ((hits & bits) != 0).cumsum(axis=1), ((ignored & bits) == 0).cumsum(axis=1)
    precisions = np.pad(found / np.maximum(counted, 1), ((0, 0), (0, 1)))
    envelopes = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    points = np.linspace(0, 1, _RECALLS)
    curves = zip(envelopes, found / true_boxes, strict=True)
    return float(np.mean([envelope[recalls.searchsorted(points)] for envelope, recalls in curves]))


def average_precision(tallies: Sequence[Tally]) -> Measure:
    """mAP over IoU 0.5 to 0.95, of the classes that have a true box."""

    def joined(name: str) -> tuple[Array, Array]:
        """The values, and the image that each is of."""
        parts = [each[name] for each in tallies]
        return np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))

    (hits, images), (ignored, _), (true_classes, true_images) = map(joined, ("hits", "ignored", "true_classes"))
    if not len(true_classes):
        raise InputError("map cannot be measured: no true box is of a class that the model has. Check the annotations.")
    boxes = Boxes.of(np.concatenate([np.ravel(each["boxes"]) for each in tallies]))
    order = np.argsort(-boxes.scores, kind="stable")
    members = {number: order[boxes.classes[order] == number] for number in np.unique(true_classes)}

    def score(rows: Array) -> float:
        chosen, found = np.isin(images, rows), []
        for number, count in zip(*np.unique(true_classes[np.isin(true_images, rows)], return_counts=True), strict=True):
            own = members[number][chosen[members[number]]]
            found.append(_class_precision(hits[own].astype(int), ignored[own].astype(int), count))
        return float(np.mean(found)) if found else np.nan

    return Pooled(score, len(tallies))


def _partners(wanted: Boxes, offered: Boxes, iou: float) -> tuple[Array, Array]:
    """The score and overlap of each wanted box's match among those offered, or NaN. The most confident choose first."""
    # A box with no area overlaps nothing, and yet is itself.
    same = np.isclose(wanted.corners[:, None], offered.corners, rtol=1e-3, atol=1e-4).all(axis=-1)
    shared = overlaps(wanted.corners, offered.corners)
    shared = np.where(wanted.classes[:, None] == offered.classes, np.where(shared > 0, shared, same), 0)
    scores, ious = np.full((2, len(wanted)), np.nan)
    for row in np.argsort(-wanted.scores, kind="stable"):
        if shared[row].max(initial=0) >= iou:
            best = shared[row].argmax()
            scores[row], ious[row] = offered.scores[best], shared[row, best]
            shared[:, best] = 0
    return scores, ious


@dataclass(frozen=True)
class Matches:
    """For each image, of the boxes at the deployed threshold."""

    # The reference's, and how many of them the engine has.
    wanted: Array
    recalled: Array
    # The engine's, and how many of them the reference has.
    given: Array
    confirmed: Array
    # How many of the reference's the engine has at any score, and the sums of their changes in score and their IoUs.
    paired: Array
    drift: Array
    overlap: Array


def match(tallies: Sequence[Tally], score: float, iou: float = 0.5) -> Matches:
    rows = []
    for each in tallies:
        before, after = Boxes.of(each.get("reference", each["boxes"])), Boxes.of(each["boxes"])
        wanted, given = before.above(score), after.above(score)
        recalled, _ = _partners(wanted, after.above(score * (1 - _WAVER)), iou)
        confirmed, _ = _partners(given, before.above(score * (1 - _WAVER)), iou)
        paired, ious = _partners(wanted, after.above(score / 10), iou)
        counts = (np.isfinite(scores).sum() for scores in (wanted.scores, recalled, given.scores, confirmed, paired))
        rows.append((*counts, np.nansum(np.abs(paired - wanted.scores)), np.nansum(ious)))
    return Matches(*np.array(rows, float).T)


def _share(part: Array, whole: Array, otherwise: float) -> Measure:
    return Ratio(part, whole) if whole.any() else Averaged(np.full(len(whole), otherwise))


_MATCHED: dict[str, Callable[[Matches], Measure]] = {
    "box_agreement": lambda found: Ratio(found.recalled + found.confirmed, found.wanted + found.given),
    "box_recall": lambda found: _share(found.recalled, found.wanted, 1),
    "box_precision": lambda found: _share(found.confirmed, found.given, 1),
    "box_iou": lambda found: _share(found.overlap, found.paired, 1),
    "score_drift": lambda found: _share(found.drift, found.paired, 0),
}


def measure(name: str, tallies: Sequence[Tally], limit: Limit, score: float = USUAL_SCORE) -> Measure:
    """`score` is the deployed threshold, unless the limit states one."""
    if not isinstance(limit, Matching | Drift):
        return average_precision(tallies)
    score = score if limit.score is None else limit.score
    found = match(tallies, score, limit.iou)
    if not (found.wanted.any() or found.given.any()):
        raise InputError(f"no box has a score of {score:g}, so there are none to compare. Check the preprocessing.")
    return _MATCHED[name](found)
