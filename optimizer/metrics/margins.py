"""Judges metrics as they may turn out on unseen data, for searches that must not merely fit their own samples."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from calibration.precisions import INT8
from optimizer.metrics import defaults, gates
from optimizer.metrics.comparison import Comparison
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.limits import WITHOUT_INTERVAL, Closeness, Floor, Metrics
from optimizer.metrics.request import Request
from optimizer.metrics.task import Task
from optimizer.metrics.tolerances import TOLERANCES
from optimizer.metrics.verdicts import Gate
from optimizer.options.usercode import Function

# The gate's own sampling error is allowed for as if it read this many samples.
_GATE_SAMPLES = 1000
# The largest error over unseen samples is taken to be this much larger.
_EXTREME_MARGIN = 1.25


@dataclass(frozen=True)
class Budget:
    """What a search has to meet: the user's `metrics`, the default gates for a score `within` a drop, or both."""

    metrics: Metrics | None = None
    within: float | None = None
    postprocess: Function | None = None
    # Sampling error counts in the model's favour, and not against it.
    lenient: bool = False

    def request(self, task: Task | None) -> Request:
        """What to measure for `gates`."""
        wanted = self.metrics
        if wanted:
            tighter = (limit.model_copy(update={"rtol": limit.rtol / _EXTREME_MARGIN}) for limit in wanted.allclose)
            wanted = wanted.model_copy(update={"allclose": (*wanted.allclose, *tighter)})
        return Request(wanted, self.postprocess, leads=True, task=task)

    def gates(self, evaluation: Evaluation) -> list[Gate]:
        if evaluation.non_finite:
            return [gates.finite_gate(evaluation)]
        metrics = self.metrics or Metrics.model_construct()
        if self.within is not None:
            allowed = TOLERANCES[INT8.name]
            # The gate's data may have labels that the search's lacks, and they may show that more can change.
            labelled = self.lenient or defaults.scores_labels(evaluation, allowed)
            metrics = metrics.over(defaults.default_metrics(allowed.within(self.within, labelled=labelled), evaluation))
        return _leniently(metrics, evaluation) if self.lenient else _cautiously(metrics, evaluation)


def flip_rate(comparison: Comparison) -> float:
    """A cautious share of predictions that will change, two standard errors above the estimate.

    Counting flips is too coarse: 1.5% of 256 samples is four. So the closest fifth of the decisions is taken to be
    spread evenly, and each is paired with every observed change in a lead.
    """
    before, after = comparison.reference.leads, comparison.engine.leads
    if before is None or after is None or not len(before):
        return 0.0
    order, close = np.argsort(before), max(len(before) // 5, 1)
    losses = np.sort((before - after)[order[: max(len(order) // 2, 1)]])
    reach = before[order[close - 1]]
    among_close = np.clip(losses / reach, 0, 1).mean() if reach > 0 else 1.0
    among_rest = 1 - np.searchsorted(losses, before[order[close:]]) / len(losses)
    rate = float(among_close * close + among_rest.sum()) / len(before)
    return rate + 2 * math.sqrt(rate**2 / close + rate / max(len(before), _GATE_SAMPLES))


def cautious(check: gates.Check) -> float:
    measure, limit = check.measure, check.limit
    value, found = measure.value(measure.rows), check.evaluation.comparisons.get(check.output)
    if not math.isfinite(value) or (check.metric in WITHOUT_INTERVAL and check.rises):
        return value * _EXTREME_MARGIN
    if check.metric in WITHOUT_INTERVAL:
        return value
    if found and isinstance(limit, Closeness):
        return float((found.needed_atols[str(limit.rtol / _EXTREME_MARGIN)] <= limit.atol / _EXTREME_MARGIN).mean())
    if found and not found.discrete and check.metric in ("agreement", "top1"):
        flips = flip_rate(found)
        if check.metric == "agreement":
            return min(value, 1 - flips)
        # Each flip is a point gained or lost, so the drop is no larger than the flips, and varies as their root.
        return min(value, max(check.earlier.value(measure.rows) - flips, value - math.sqrt(flips / measure.count)))
    spread = measure.spread(measure.rows)
    if isinstance(limit, Floor) or "max_drop" in limit.thresholds():
        spread = spread - check.earlier.spread(measure.rows)
    error = float(np.std(spread)) * math.sqrt(1 / len(spread)) * math.sqrt(1 + min(measure.count / _GATE_SAMPLES, 1))
    return value + 2 * error if check.rises or "max" in limit.thresholds() else value - 2 * error


def _leniently(metrics: Metrics, evaluation: Evaluation) -> list[Gate]:
    """Each gate at the favourable end of its interval."""
    found = []
    for gate in gates.judge(metrics, evaluation, advise=False):
        low, high = gate.details.get("interval", (None, None))
        best = high if gate.bound == "min" else low
        found.append(gate if best is None or gate.passed else replace(gate, judged=best))
    return found


def _cautiously(metrics: Metrics, evaluation: Evaluation) -> list[Gate]:
    checks, found = gates.checks(metrics, evaluation)
    for check in checks:
        shift = cautious(check) - check.measure.value(check.measure.rows)
        for gate in check.gates():
            # A gate on a confidence bound has its margin already.
            exact = gate.details["judged_on"] == "bound"
            found.append(gate if exact else replace(gate, value=gate.value + shift, judged=None))
    return gates.advised(found, offer=False)
