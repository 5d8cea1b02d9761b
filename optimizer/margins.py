"""Judges metrics as they may turn out on unseen data, for searches that must not merely fit their own samples."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from optimizer import limits
from optimizer.limits import Closeness, Limit, Metrics
from optimizer.metrics import Comparison
from optimizer.verdicts import Gate

# The gate's own sampling error is allowed for as if it read this many samples.
_GATE_SAMPLES = 1000
# The largest error over unseen samples is taken to be this much larger.
_EXTREME_MARGIN = 1.25


def flip_rate(comparison: Comparison) -> float:
    """A cautious share of predictions that will change, one standard error above the estimate.

    Counting flips is too coarse: 1.5% of 256 samples is four. So the closest fifth of the decisions is taken to be
    spread evenly, and each is paired with every observed change in a lead.
    """
    wanted, got = (
        np.concatenate([s.reshape(-1, s.shape[-1]) for s in map(comparison.scores, arrays)])
        for arrays in (comparison.reference, comparison.engine)
    )
    top = np.arange(wanted.shape[1]) == wanted.argmax(axis=1)[:, None]
    before, after = (scores[top] - np.where(top, -np.inf, scores).max(axis=1) for scores in (wanted, got))
    order, close = np.argsort(before), max(len(before) // 5, 1)
    losses = np.sort((before - after)[order[: max(len(order) // 2, 1)]])
    reach = before[order[close - 1]]
    among_close = np.clip(losses / reach, 0, 1).mean() if reach > 0 else 1.0
    among_rest = 1 - np.searchsorted(losses, before[order[close:]]) / len(losses)
    rate = float(among_close * close + among_rest.sum()) / len(before)
    return rate + math.sqrt(rate**2 / close + rate / max(len(before), _GATE_SAMPLES))


def cautious(name: str, limit: Limit, comparison: Comparison) -> float:
    value = limits.measure(name, limit, comparison)
    if not math.isfinite(value) or name == "max_abs_error":
        return value * _EXTREME_MARGIN
    if isinstance(limit, Closeness):
        return float((comparison.needed_atol(limit.rtol / _EXTREME_MARGIN) <= limit.atol / _EXTREME_MARGIN).mean())
    if name == "agreement" and not comparison.discrete:
        return min(value, 1 - flip_rate(comparison))
    values = comparison.powers[:, 0] if name == "relative_error" else limits.per_sample(name, limit, comparison)
    if name in ("top1", "top5"):
        values = values - comparison.hits(int(name[3:]), of_reference=True)
    error = float(np.std(values)) * math.sqrt(1 / len(values) + 1 / max(len(values), _GATE_SAMPLES))
    if name == "relative_error":
        return value * math.sqrt(1 + 2 * error / (float(np.mean(values)) or 1))
    if name == "top1" and not comparison.discrete:
        # Each flip is a point gained or lost, so the drop is no larger than the flips, and varies as their root.
        flips, before = flip_rate(comparison), value - float(np.mean(values))
        return min(value, max(before - flips, value - math.sqrt(flips / len(values))))
    return value + 2 * error if name == "kl" else value - 2 * error


def judge(metrics: Metrics, comparisons: Mapping[str, Comparison]) -> list[Gate]:
    return [
        gate
        for name, limit, output in limits.targets(metrics, comparisons)
        for gate in limits.gates_for(name, limit, output, comparisons, cautious(name, limit, comparisons[output]))
    ]
