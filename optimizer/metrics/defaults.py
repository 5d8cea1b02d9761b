"""The gates of a recipe that names no metrics: which apply to which output."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from optimizer.metrics.comparison import Comparison
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.limits import Ceiling, Floor, Limit, Metrics
from optimizer.metrics.tolerances import Tolerance

# An error of this share of its deviation costs a regression 3 points of R².
_QUANTITY_ERROR = 0.17
# Whatever the labels are, an engine that agrees this often loses no more than 3 points of accuracy.
_BLIND_AGREEMENT = 0.97


def label_scores(evaluation: Evaluation, drop: float) -> dict[str, tuple[Floor, ...]]:
    """Limits on the scores that the data's own labels allow."""
    found: dict[str, tuple[Floor, ...]] = {}
    main = evaluation.comparisons.get(evaluation.class_output)
    if main and evaluation.has_classes and (main.fits_labels or main.label_problem):
        found["top1"] = (Floor(output=evaluation.class_output, max_drop=drop),)
    if any(len(image.get("true_classes", ())) for image in evaluation.boxes or ()):
        found["map"] = (Floor(max_drop=drop),)
    return found


def task_limits(allowed: Tolerance, evaluation: Evaluation) -> dict[str, tuple[Limit, ...]]:
    if (scored := evaluation.scored) is None:
        return {}
    limits = scored.task.limits(scored.reference, allowed, labelled=scored.labelled)
    return {name: (limit,) for name, limit in limits.items()}


def _for_discrete(name: str, found: Comparison, allowed: Tolerance, *, blind: bool) -> dict[str, Limit]:
    """`blind` says that no label and no score tells a near tie from damage, so that every change may be a loss."""
    agreement = allowed.agreement
    if blind:
        agreement = max(agreement, min(_BLIND_AGREEMENT, 1 - 1 / max(int(found.values.sum()), 1)))
    # The worst of many values needs more room than the worse of two.
    rare = allowed.rare_values if found.distinct > 2 else allowed.agreement
    limits: dict[str, Limit] = {
        "agreement": Floor(output=name, min=agreement),
        "rare_values": Floor(output=name, min=rare),
    }
    if found.is_mask:
        limits["sample_error"] = Ceiling(output=name, max=allowed.sample_error)
    return limits


def _for_output(name: str, evaluation: Evaluation, allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
    found = evaluation.comparisons.get(name)
    if found and found.discrete:
        blind = not labelled and all(other.discrete for other in evaluation.comparisons.values())
        return _for_discrete(name, found, allowed, blind=blind)
    limits: dict[str, Limit] = {"agreement": Floor(output=name, min=allowed.agreement)} if labelled else {}
    # The cosine of two numbers is only whether their signs agree.
    if found is None or found.values.max() > 1:
        limits["cosine"] = Floor(output=name, min=allowed.cosine)
    for metric in ("relative_error", "scaled_error", "channel_error", "sample_error"):
        limits[metric] = Ceiling(output=name, max=getattr(allowed, metric))
    if found is None:
        return limits
    if found.quantities and not labelled:
        limits["channel_error"] = Ceiling(output=name, max=min(allowed.channel_error, _QUANTITY_ERROR))
    if found.clear is not None and found.clear.any():
        # Among few decisions, one that changes says little.
        limits["decisions"] = Floor(output=name, min=min(allowed.decisions, 1 - 1 / int(found.clear.sum())))
    if found.stakes is not None and found.stakes.any():
        limits["expected_drop"] = Ceiling(output=name, max=max(allowed.expected_drop, 1 / float(found.stakes.sum())))
    if found.vocabulary:
        limits["kl"] = Ceiling(output=name, max=allowed.kl)
    if found.score_shift:
        limits["score_shift"] = Ceiling(output=name, max=allowed.score_shift)
    return limits


def scores_labels(evaluation: Evaluation, allowed: Tolerance) -> bool:
    """Whether any default gate is on a score against the data's labels."""
    scores = map(evaluation.task_score, task_limits(allowed, evaluation))
    return bool(label_scores(evaluation, allowed.drop)) or any(score and score.labelled for score in scores)


def default_metrics(allowed: Tolerance, evaluation: Evaluation) -> Metrics:
    alone = evaluation.scored.task.judged_alone(evaluation.scored.reference) if evaluation.scored else ()
    limits: dict[str, Any] = defaultdict(tuple, label_scores(evaluation, allowed.drop))
    if evaluation.class_output in alone:
        limits.pop("top1", None)
    limits |= task_limits(allowed, evaluation)
    for name in (name for name in evaluation.outputs if name not in alone):
        labelled = "top1" in limits and name == evaluation.class_output
        for metric, limit in _for_output(name, evaluation, allowed, labelled=labelled).items():
            limits[metric] += (limit,)
    return Metrics(**limits)
