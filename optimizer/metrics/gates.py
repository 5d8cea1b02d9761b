"""Holds an evaluation against a recipe's limits: as a whole and slice by slice, on values or on their bounds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from optimizer.data.base import GROUPS
from optimizer.errors import InputError
from optimizer.metrics import catalogue
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.intervals import Estimate
from optimizer.metrics.limits import Closeness, Custom, Limit, Metrics
from optimizer.metrics.measures import Measure
from optimizer.metrics.verdicts import Gate, finite, passing
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array

_USUAL_CONFIDENCE = 0.95
_SLICES_LISTED = 20


@dataclass(frozen=True)
class Check:
    """One limit on one output."""

    metric: str
    limit: Limit
    output: str
    evaluation: Evaluation
    # What a drop is measured from.
    before: Evaluation
    confidence: float | None

    @property
    def label(self) -> str:
        if isinstance(self.limit, Custom):
            return self.limit.function.name
        return f"{self.metric}[{self.output}]" if self.output and len(self.evaluation.reference[0]) > 1 else self.metric

    @cached_property
    def measure(self) -> Measure:
        return catalogue.measure(self.metric, self.limit, self.evaluation, self.output)

    @cached_property
    def earlier(self) -> Measure:
        return catalogue.measure(self.metric, self.limit, self.before, self.output)

    def _judged(self, estimate: Estimate, key: str, threshold: float) -> tuple[float, list[float | None], str]:
        """The number that decides, the interval, and what to add if the data is too small to decide."""
        confident = self.confidence is not None and self.metric != "max_abs_error"
        low, high = estimate.interval(self.confidence or _USUAL_CONFIDENCE)
        advice = ""
        if self.confidence and confident and low <= threshold <= high:
            needed = estimate.samples_to_decide(threshold, self.confidence)
            advice = f" {estimate.samples:g} samples are too few to decide"
            advice += f": about {needed:,} would." if needed else ", and no number would at this threshold."
        return (low if key == "min" else high) if confident else estimate.value, [finite(low), finite(high)], advice

    def gate(self, key: str, threshold: float, rows: Array, label: str) -> Gate:
        confidence, dropping = self.confidence or _USUAL_CONFIDENCE, key == "max_drop"
        estimate = self.measure.drop_from(self.earlier, rows) if dropping else self.measure.estimate(rows)
        judged, interval, advice = self._judged(estimate, key, threshold)
        value, bound = self.measure.value(rows), "max" if key == "max" else "min"
        details: dict[str, Any] = {"metric": self.metric, "output": self.output or None, "samples": len(rows)}
        details |= {"confidence": confidence, "judged_on": "value" if judged is estimate.value else "bound"}
        if math.isfinite(judged):
            advice += f" `{key}: {passing(judged, 'min' if key == 'min' else 'max')}` would have passed."
        scale, digits = (100, 3) if dropping and self.metric != "custom" else (1, 6)
        ends = " to ".join(f"{scale * end:.{digits}g}" for end in interval if end is not None)
        span = f" ({100 * confidence:g}% interval {ends})" if None not in interval else ""
        if not dropping:
            side = "at least" if key == "min" else "at most"
            failure = f"{label} is {value:.6g}{span}, and must be {side} {threshold:g}.{advice}"
            return Gate(label, value, bound, threshold, failure, details | {"interval": interval}, judged)
        before = self.earlier.value(rows)
        unit = " points" if scale > 1 else ""
        failure = f"{label} fell {scale * estimate.value:.3g}{unit}{span}, "
        failure += f"from {before:.4g} to {value:.4g}; the limit is {scale * threshold:g}.{advice}"
        details |= {"reference": finite(before), "drop": finite(estimate.value), "max_drop": threshold}
        details |= {"drop_interval": interval, "interval": [e if e is None else before - e for e in interval[::-1]]}
        return Gate(label, value, "min", before - threshold, failure, details, before - judged)

    def _slices(self) -> Array:
        """The slice of each of the measure's units."""
        evaluation, names = self.evaluation, None
        if self.limit.slices == "group":
            names = evaluation.extras.get(GROUPS)
        elif evaluation.labels is not None:
            names = np.concatenate([labels.reshape(-1) for labels in evaluation.labels])
        elif main := evaluation.comparisons.get(evaluation.class_output):
            names = np.concatenate([main.predictions(array).reshape(-1) for array in main.reference])
        step = evaluation.count // self.measure.count if self.metric == "spearman" else 1
        if names is None or len(names) != evaluation.count or len(names) // step != self.measure.count:
            raise InputError(
                f"{self.label} cannot be sliced by {self.limit.slices}: it needs one value and one "
                f"{self.limit.slices} for each sample. Remove `slices`, or give the data set a `group`."
            )
        return np.asarray(names[::step][: self.measure.count])

    def worst_slice(self, key: str, threshold: float) -> Gate:
        """Every slice must pass by itself, so their number needs no correction to the confidence."""
        names, kind, least = self._slices(), self.limit.slices, self.limit.min_samples
        members = {str(name): np.flatnonzero(names == name) for name in np.unique(names)}
        gates = {
            name: self.gate(key, threshold, rows, f"{self.label} of {kind} {name}")
            for name, rows in members.items()
            if len(rows) >= least
        }
        if not gates:
            raise InputError(
                f"no {kind} has {least} samples to judge {self.label} on. Lower `min_samples`, or add data."
            )
        ranked = sorted(gates, key=lambda name: -math.inf if math.isnan(gates[name].margin) else gates[name].margin)
        worst, failed = gates[ranked[0]], [name for name in ranked if not gates[name].passed]
        details = {"slice": ranked[0], "slices": len(gates), "slices_too_small": len(members) - len(gates)}
        others = f" It fails for {len(failed) - 1} more: {', '.join(failed[1:_SLICES_LISTED])}." if failed[1:] else ""
        return replace(
            worst,
            name=f"{self.label} by {kind}",
            failure=worst.failure + others,
            details=worst.details | details | {"failed_slices": failed[:_SLICES_LISTED]},
        )

    def _all_close(self, limit: Closeness) -> Gate:
        gate = replace(self, confidence=None).gate("min", 1.0, self.measure.rows, self.label)
        needed = float(self.evaluation.comparisons[self.output].needed_atol(limit.rtol).max())
        failure = f"{self.label} holds for {gate.value:.1%} of the samples at rtol {limit.rtol:g}, atol {limit.atol:g}."
        failure += f" `atol: {passing(needed, 'max')}` would have passed." if math.isfinite(needed) else ""
        details = {"rtol": limit.rtol, "atol": limit.atol, "needed_atol": finite(needed)}
        return replace(gate, failure=failure, details=gate.details | details)

    def gates(self) -> Iterator[Gate]:
        if isinstance(self.limit, Closeness) and not self.limit.thresholds():
            yield self._all_close(self.limit)
        for key, threshold in self.limit.thresholds().items():
            yield self.gate(key, threshold, self.measure.rows, self.label)
            if self.limit.slices:
                yield self.worst_slice(key, threshold)


def checks(
    metrics: Metrics, evaluation: Evaluation, confidence: float | None = None, before: Evaluation | None = None
) -> tuple[list[Check], list[Gate]]:
    """Each limit with each output that it applies to, and a failed gate if some of those cannot be compared."""
    names, found = list(evaluation.reference[0]), []
    metrics.check_outputs(names)
    before = before or evaluation.of_reference
    for metric, limit in metrics.each():
        implied = [evaluation.class_output] if metric in catalogue.FOR_ONE_OUTPUT else names
        outputs = [""] if metric in catalogue.FOR_ALL_OUTPUTS else [limit.output] if limit.output else implied
        found += [Check(metric, limit, name, evaluation, before, limit.confidence or confidence) for name in outputs]
    odd = list(dict.fromkeys(check.output for check in found if check.output in evaluation.odd + before.odd))
    failure = (
        f"{', '.join(odd)} is missing or has another shape than the reference's. No threshold passes that: "
        "judge detections by `box_agreement`, and other such outputs by a `custom` metric."
    )
    misshapen = [Gate("shapes", len(odd), "max", 0, failure)] if odd else []
    return [check for check in found if check.output not in odd], misshapen


def finite_gate(evaluation: Evaluation) -> Gate:
    broken = evaluation.non_finite
    failure = f"{', '.join(broken)} holds NaN or infinity, in the engine or the reference. No threshold passes that."
    return Gate("finite", sum(broken.values()), "max", 0, failure)


def judge(
    metrics: Metrics, evaluation: Evaluation, confidence: float | None = None, before: Evaluation | None = None
) -> list[Gate]:
    found, misshapen = checks(metrics, evaluation, confidence, before)
    return misshapen + [gate for check in found for gate in check.gates()]


def caveats(gates: list[Gate]) -> list[str]:
    return [
        f"{gate.name}: {gate.details['slices_too_small']} slices were too small to judge"
        for gate in gates
        if gate.details.get("slices_too_small")
    ]
