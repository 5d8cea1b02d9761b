"""The gates of a recipe that names no metrics: their limits for each precision, and which apply to which output."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from calibration.precisions import BF16, FP16, FP32, INT8
from optimizer.data.base import TRUTH
from optimizer.metrics.comparison import Comparison
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.limits import Ceiling, Floor, Limit, Metrics


@dataclass(frozen=True)
class Tolerance:
    """The default limits for one precision, each under its metric's name."""

    # Of a score against the labels.
    drop: float
    agreement: float
    decisions: float
    rare_values: float
    cosine: float
    relative_error: float
    scaled_error: float
    channel_error: float
    sample_error: float
    score_shift: float


# For recipe version 1, by the lowest precision in the engine.
TOLERANCES = {
    FP32.name: Tolerance(
        drop=0.001,
        agreement=0.995,
        decisions=0.995,
        rare_values=0.98,
        cosine=0.99999,
        relative_error=0.001,
        scaled_error=0.02,
        channel_error=0.1,
        sample_error=0.1,
        score_shift=0.01,
    ),
    FP16.name: Tolerance(
        drop=0.005,
        agreement=0.98,
        decisions=0.99,
        rare_values=0.9,
        cosine=0.999,
        relative_error=0.03,
        scaled_error=0.1,
        channel_error=0.3,
        sample_error=0.3,
        score_shift=0.03,
    ),
    BF16.name: Tolerance(
        drop=0.01,
        agreement=0.95,
        decisions=0.98,
        rare_values=0.85,
        cosine=0.995,
        relative_error=0.1,
        scaled_error=0.25,
        channel_error=0.5,
        sample_error=0.5,
        score_shift=0.08,
    ),
    INT8.name: Tolerance(
        drop=0.01,
        agreement=0.95,
        decisions=0.98,
        rare_values=0.85,
        cosine=0.98,
        relative_error=0.2,
        scaled_error=0.25,
        channel_error=0.5,
        sample_error=0.5,
        score_shift=0.08,
    ),
}


def tolerance(asked: str, *, tf32: bool) -> Tolerance:
    """For an engine whose lowest precision is `asked`. FP32 layers that may multiply in TF32 have FP16's digits."""
    return TOLERANCES[FP16.name if tf32 and asked == FP32.name else asked]


def label_scores(evaluation: Evaluation, drop: float) -> dict[str, tuple[Floor, ...]]:
    """Limits on the scores that the data's own labels allow."""
    found: dict[str, tuple[Floor, ...]] = {}
    if (main := evaluation.comparisons.get(evaluation.class_output)) and (main.fits_labels or main.label_problem):
        found["top1"] = (Floor(output=evaluation.class_output, max_drop=drop),)
    if TRUTH in evaluation.extras and evaluation.boxes is not None:
        found["map"] = (Floor(max_drop=drop),)
    return found


def _for_output(name: str, found: Comparison | None, allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
    limits: dict[str, Limit] = {}
    if labelled or (found and found.discrete):
        limits["agreement"] = Floor(output=name, min=allowed.agreement)
    if found and found.discrete:
        return limits | {"rare_values": Floor(output=name, min=allowed.rare_values)}
    # The cosine of two numbers is only whether their signs agree.
    if found is None or found.values.max() > 1:
        limits["cosine"] = Floor(output=name, min=allowed.cosine)
    for metric in ("relative_error", "scaled_error", "channel_error", "sample_error"):
        limits[metric] = Ceiling(output=name, max=getattr(allowed, metric))
    if found and found.clear is not None and found.clear.any():
        # Among few decisions, one that changes says little.
        limits["decisions"] = Floor(output=name, min=min(allowed.decisions, 1 - 1 / int(found.clear.sum())))
    if found and found.score_shift:
        limits["score_shift"] = Ceiling(output=name, max=allowed.score_shift)
    return limits


def default_metrics(allowed: Tolerance, evaluation: Evaluation) -> Metrics:
    limits: dict[str, Any] = defaultdict(tuple, label_scores(evaluation, allowed.drop))
    for name in evaluation.outputs:
        labelled = "top1" in limits and name == evaluation.class_output
        for metric, limit in _for_output(name, evaluation.comparisons.get(name), allowed, labelled=labelled).items():
            limits[metric] += (limit,)
    return Metrics(**limits)
