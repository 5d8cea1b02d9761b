"""The metrics of boxes: COCO's mAP, and how a detector's boxes match the reference's. Its task has a `threshold`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated

from optimizer.runtime import Array, Feed, InputError, np
from optimizer.runtime.boxes import Boxes, overlaps
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance
from optimizer.runtime.metrics.measures import Mean, Measure, Pooled, Ratio
from optimizer.runtime.settings import Range, Settings, Share
from optimizer.runtime.truth import Truth

# A box that falls below the threshold by less than this share of it still counts as found.
_THRESHOLD_SLACK = 0.2
_MAX_DRIFT = 0.1
_MOST_MATCHED = 30_000
# COCO's: overlaps from 0.5 to 0.95, points of the recall curve, and boxes that count of one class in one image.
_OVERLAPS, _RECALLS, MOST_SCORED = 10, 101, 100


class BoxMatching(Settings):
    score: Share | None = None
    """The threshold that the detector is deployed with. The default is the task's, or else 0.5."""
    iou: Annotated[Share, Range(gt=0)] = 0.5
    """The overlap at which two boxes of one class match."""


def both_sides(task: object, found: Boxes, reference: Boxes) -> Feed:
    sides = {"boxes": found} if reference is found else {"boxes": found, "reference": reference}
    if (count := max(len(found), len(reference))) > _MOST_MATCHED:
        raise InputError(
            f"an image has {count:,} boxes, and {_MOST_MATCHED:,} are compared at most. Set `max_detections`."
        )
    return {name: side.best_first().rows.round(6) for name, side in sides.items()}


def hits_of(ranked: Boxes, truth: Truth, likeness: Array, uncounted: Array, most: int = MOST_SCORED) -> Feed:
    """Return two bit masks a box, with a bit for each of COCO's overlaps: it finds a true thing, and it is ignored.

    It is ignored where it finds only an `uncounted` one, or where `most` better boxes have its class.
    """
    likeness, crowds = np.where(ranked.classes[:, None] == truth.rows[:, 4], likeness, 0), truth.crowds
    levels, bits = np.linspace(0.5, 0.95, _OVERLAPS), 1 << np.arange(_OVERLAPS)
    hits, ignored = np.zeros((2, len(ranked)), int)
    free = np.ones((_OVERLAPS, len(crowds)), bool)
    for row in np.flatnonzero((likeness >= levels[0]).any(axis=1)):
        unmatched = np.ones(_OVERLAPS, bool)
        for found, among in ((hits, ~uncounted), (ignored, uncounted))[: 1 + uncounted.any()]:
            offered = np.where((free | crowds) & among, likeness[row], 0)
            hit = unmatched & (offered.max(axis=1) >= levels)
            # Of two that are as good, COCO takes the later.
            free[hit, -1 - offered[hit, ::-1].argmax(axis=1)] = False
            found[row], unmatched = bits[hit].sum(), ~hit
    for number in np.unique(ranked.classes):
        surplus = np.flatnonzero(ranked.classes == number)[most:]
        hits[surplus], ignored[surplus] = 0, bits.sum()
    own = {"scores": ranked.scores.round(6), "classes": ranked.classes, "hits": hits, "ignored": ignored}
    return own | {"true_classes": truth.rows[~uncounted, 4]}


def find_hits(task: object, found: Boxes, truth: Truth) -> Feed:
    ranked = found.best_first()
    return hits_of(ranked, truth, overlaps(ranked.corners, truth.corners, truth.crowds), truth.crowds)


def true_positives(ranked: Boxes, truth: Truth) -> Boxes:
    """Return the boxes that find a true one, at an IoU of 0.5."""
    return ranked[np.flatnonzero(find_hits(None, ranked, truth)["hits"] & 1)]


def _class_precision(hits: Array, ignored: Array, true_boxes: int) -> float:
    """Return the average precision, from the bits of one class's boxes, best first."""
    bits = 1 << np.arange(_OVERLAPS)[:, None]
    found, counted = ((hits & bits) != 0).cumsum(axis=1), ((ignored & bits) == 0).cumsum(axis=1)
    precisions = np.pad(found / np.maximum(counted, 1), ((0, 0), (0, 1)))
    envelopes = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    points = np.linspace(0, 1, _RECALLS)
    curves = zip(envelopes, found / true_boxes, strict=True)
    return float(np.mean([envelope[recalls.searchsorted(points)] for envelope, recalls in curves]))


def _class_precisions(stats: SampleStats) -> dict[int, tuple[int, Measure]]:
    """Return each class's count of true boxes, and its average precision over IoU 0.5 to 0.95."""

    def joined(name: str) -> tuple[Array, Array]:
        """Return the values, and the image that each is of."""
        parts = [each[name] for each in stats.values]
        return np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))

    (hits, images), (ignored, _), (true_classes, true_images) = map(joined, ("hits", "ignored", "true_classes"))
    order, classes = np.argsort(-joined("scores")[0], kind="stable"), joined("classes")[0]

    def score(members: Array, true_members: Array, rows: Array) -> float:
        own, count = members[np.isin(images[members], rows)], int(np.isin(true_members, rows).sum())
        return _class_precision(hits[own].astype(int), ignored[own].astype(int), count) if count else np.nan

    found: dict[int, tuple[int, Measure]] = {}
    for number in np.unique(true_classes):
        true = true_images[true_classes == number]
        found[int(number)] = len(true), Pooled(partial(score, order[classes[order] == number], true), len(stats.values))
    return found


def _average_precision(stats: SampleStats) -> Measure | None:
    """Return mAP, of the classes that have a true box."""
    measures = [measure for _, measure in _class_precisions(stats).values()]

    def score(rows: Array) -> float:
        found = [value for measure in measures if not np.isnan(value := measure.value(rows))]
        return float(np.mean(found)) if found else np.nan

    return Pooled(score, len(stats.values)) if measures else None


def best_matches(wanted: Boxes, offered: Boxes, iou: float) -> tuple[Array, Array]:
    """Return the score and IoU of each wanted box's match among those offered, or NaN. `wanted` choose in order.

    Each is compared only with the stretch of boxes, by their left edges, that could overlap it so much.
    """
    ranks = np.argsort(offered.corners[:, 0], kind="stable")
    lefts, tops, rights, bottoms = np.ascontiguousarray(offered.corners[ranks].T)
    areas, classes = (rights - lefts) * (bottoms - tops), offered.classes[ranks].astype(float)
    edges = wanted.corners[:, 0]
    reach = np.abs(wanted.corners[:, 2] - edges) * (1 - iou) / iou + 2e-3 * np.abs(edges) + 2e-4
    stretches = map(slice, lefts.searchsorted(edges - reach), lefts.searchsorted(edges + reach, "right"))
    scores, ious = np.full((2, len(wanted)), np.nan)
    for row, ((left, top, right, bottom), near) in enumerate(zip(wanted.corners.tolist(), stretches, strict=True)):
        if right > left and bottom > top:
            shared = np.maximum(np.minimum(rights[near], right) - np.maximum(lefts[near], left), 0)
            shared *= np.maximum(np.minimum(bottoms[near], bottom) - np.maximum(tops[near], top), 0)
            shared /= np.maximum(areas[near] + (right - left) * (bottom - top) - shared, 1e-12)
        else:
            # A box with no area overlaps nothing, and yet is itself.
            shared = np.isclose(wanted.corners[row], offered.corners[ranks[near]], 1e-3, 1e-4).all(axis=1) * 1.0
        shared *= classes[near] == wanted.classes[row]
        if (most := shared.max(initial=0)) >= iou:
            ties = near.start + np.flatnonzero(shared == most)
            best = ties[ranks[ties].argmin()]
            scores[row], ious[row], classes[best] = offered.scores[ranks[best]], most, np.nan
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


@lru_cache(256)
def _match_image(reference: bytes, found: bytes, score: float, iou: float) -> tuple[float, ...]:
    """Return one image's `Matches`. Five metrics ask for them, so its boxes come as bytes, which a cache can hold."""
    before, after = (Boxes.of(np.frombuffer(rows)) for rows in (reference, found))
    wanted, given = before.above(score), after.above(score)
    if reference == found:
        return *[len(wanted)] * 5, 0, len(wanted)
    near, faint = after.above(score * (1 - _THRESHOLD_SLACK)), after.above(score / 10)
    paired, ious = best_matches(wanted, faint, iou)
    recalled = paired if len(near) == len(faint) else best_matches(wanted, near, iou)[0]
    confirmed, _ = best_matches(given, before.above(score * (1 - _THRESHOLD_SLACK)), iou)
    counts = (np.isfinite(scores).sum() for scores in (wanted.scores, recalled, given.scores, confirmed, paired))
    return *counts, np.nansum(np.abs(paired - wanted.scores)), np.nansum(ious)


def match_boxes(images: Sequence[Feed], score: float, iou: float = 0.5) -> Matches:
    """Return the matches in each of `images`, which are what `both_sides` returned."""
    sides = (
        [each.get(name, each["boxes"]).astype(float).tobytes() for name in ("reference", "boxes")] for each in images
    )
    return Matches(*np.array([_match_image(*both, score, iou) for both in sides], float).T)


def _matched(terms: Callable[[Matches], tuple[Array, Array]], otherwise: float, stats: SampleStats) -> Measure | None:
    """Return one sum of the matches over another, or `otherwise` where the second is zero."""
    score = stats.task.threshold if stats.options.score is None else stats.options.score
    found = match_boxes(stats.values, score, stats.options.iou)
    if not (found.wanted.any() or found.given.any()):
        return None
    part, whole = terms(found)
    return Ratio(part, whole) if whole.any() else Mean(np.full(len(whole), otherwise))


def box_count(stats: SampleStats) -> int:
    """Return how many boxes reach the task's threshold, from the statistics of a metric against the reference."""
    return sum(len(Boxes.of(each["boxes"]).above(stats.task.threshold)) for each in stats.values)


def _map_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets one box change."""
    return {"max_drop": max(allowed.drop, 1 / max(sum(len(each["true_classes"]) for each in stats.values), 10))}


def _kept_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    return {"min": min(allowed.recall, 1 - 1 / max(box_count(stats), 2))}


def _implied_by_agreement(limit: Thresholds) -> dict[str, Thresholds]:
    """Return limits on each side's boxes, since lost ones hide in a share of both sides'."""
    drift = {"max": _MAX_DRIFT, "score": limit["score"], "iou": limit["iou"]}
    return {"box_recall": limit, "box_precision": limit} | ({} if limit["min"] is None else {"score_drift": drift})


_matching = partial(
    Metric, per_sample=both_sides, options=BoxMatching, needs="a box that reaches `score`. Check the preprocessing"
)
MAP = Metric(
    "map",
    "COCO's mean average precision over IoU 0.5 to 0.95. It needs `annotations`.",
    find_hits,
    _average_precision,
    _map_limit,
    against="annotations",
    by_class=_class_precisions,
    needs="a true box of a class that the model has. Check the annotations",
)
BOX_AGREEMENT = _matching(
    "box_agreement",
    "The share of both sides' boxes at `score` that the other has too. It implies the next three limits.",
    reduce=partial(_matched, lambda m: (m.recalled + m.confirmed, m.wanted + m.given), 1),
    implies=_implied_by_agreement,
)
BOX_RECALL = _matching(
    "box_recall",
    "The share of the reference's boxes at `score` that the engine has too.",
    reduce=partial(_matched, lambda m: (m.recalled, m.wanted), 1),
    default=_kept_limit,
)
BOX_PRECISION = _matching(
    "box_precision",
    "The share of the engine's boxes at `score` that the reference has too.",
    reduce=partial(_matched, lambda m: (m.confirmed, m.given), 1),
    default=_kept_limit,
)
SCORE_DRIFT = _matching(
    "score_drift",
    f"The mean change in the score of a box that both have. `box_agreement` implies a limit of {_MAX_DRIFT}.",
    reduce=partial(_matched, lambda m: (m.drift, m.paired), 0),
    default=lambda stats, allowed: {"max": allowed.score_shift},
    lower_is_better=True,
    drop=None,
)
BOX_IOU = _matching(
    "box_iou",
    "The mean overlap of a box that both have with its counterpart.",
    reduce=partial(_matched, lambda m: (m.overlap, m.paired), 1),
    default=lambda stats, allowed: {"min": allowed.overlap},
)
