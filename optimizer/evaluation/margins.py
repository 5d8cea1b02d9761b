"""Judges metrics as they may turn out on unseen data, for searches that must not merely fit their own samples."""

import math
from dataclasses import dataclass, replace

import numpy as np

from calibration.precisions import INT8
from optimizer.core.options.usercode import Function
from optimizer.evaluation import defaults, gates
from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.limits import Floor
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.output_metrics import EXTREME_MARGIN, GATE_SAMPLES
from optimizer.evaluation.request import EvaluationRequest
from optimizer.evaluation.tolerances import TOLERANCES, within
from optimizer.evaluation.verdicts import Gate
from optimizer.runtime.tasks import Task


@dataclass(frozen=True)
class Budget:
    """What a search has to meet: the user's `metrics`, the default gates for a score `within` a drop, or both."""

    metrics: Metrics | None = None
    within: float | None = None
    postprocess: Function | None = None
    # Sampling error counts in the model's favour, and not against it.
    lenient: bool = False

    def request(self, task: Task | None) -> EvaluationRequest:
        """Return what to measure for `gates`."""
        return EvaluationRequest(self.metrics, self.postprocess, leads=True, task=task)

    def gates(self, evaluation: Evaluation) -> list[Gate]:
        if evaluation.non_finite:
            return [gates.finite_gate(evaluation)]
        metrics = self.metrics or Metrics.of([])
        if self.within is not None:
            allowed = TOLERANCES[INT8.name]
            # The gate's data may have labels that the search's lacks, and they may show that more can change.
            labelled = self.lenient or defaults.label_metrics(allowed, evaluation) is not None
            allowed = within(allowed, self.within, labelled=labelled)
            metrics = metrics.over(defaults.default_metrics(allowed, evaluation))
        return _lenient_gates(metrics, evaluation) if self.lenient else _cautious_gates(metrics, evaluation)


def _cautious_value(check: gates.Check) -> float:
    """Return the metric's value, made worse by what sampling error may hide."""
    measure, limit = check.measure, check.limit
    value, metric = measure.value(measure.rows), check.metric
    if not math.isfinite(value) or not metric.has_interval:
        return value * EXTREME_MARGIN if check.rises else value
    unseen = metric.unseen and metric.unseen(check.stats, value, lambda: check.earlier.value(measure.rows))
    if unseen is not None:
        return unseen
    spread = measure.spread(measure.rows)
    if isinstance(limit, Floor) or "max_drop" in limit.thresholds():
        spread = spread - check.earlier.spread(measure.rows)
    error = float(np.std(spread)) * math.sqrt(1 / len(spread)) * math.sqrt(1 + min(measure.count / GATE_SAMPLES, 1))
    return value + 2 * error if check.rises or "max" in limit.thresholds() else value - 2 * error


def _lenient_gates(metrics: Metrics, evaluation: Evaluation) -> list[Gate]:
    """Return each gate at the favourable end of its interval."""
    found = []
    for gate in gates.judge(metrics, evaluation, advise=False):
        low, high = gate.details.get("interval", (None, None))
        best = high if gate.bound == "min" else low
        found.append(gate if best is None or gate.passed else replace(gate, judged=best))
    return found


def _cautious_gates(metrics: Metrics, evaluation: Evaluation) -> list[Gate]:
    checks, found = gates.checks(metrics, evaluation)
    for check in checks:
        shift = _cautious_value(check) - check.measure.value(check.measure.rows)
        for gate in check.gates():
            # A gate on a confidence bound has its margin already.
            exact = gate.details["judged_on"] == "bound"
            found.append(gate if exact else replace(gate, value=gate.value + shift, judged=None))
    return gates.add_advice(found, offer=False)
