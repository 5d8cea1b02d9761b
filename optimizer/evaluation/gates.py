"""Holds an evaluation against a recipe's limits: as a whole and slice by slice, on values or on their bounds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from optimizer.evaluation.estimates import Single, estimate, estimate_drop
from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.intervals import Estimate
from optimizer.evaluation.limits import Ceiling, Custom, Floor, GatedMetric, Limit
from optimizer.evaluation.lost_classes import counterpart
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.output_metrics import CLOSE
from optimizer.evaluation.verdicts import ADVICE, Gate, finite, passing
from optimizer.runtime import Array, InputError
from optimizer.runtime.metrics.measures import Measure, Pooled
from optimizer.runtime.preprocess import GROUPS

_USUAL_CONFIDENCE = 0.95
_SLICES_LISTED = 20
# By `scaled_error`: an engine this far off is not worth a looser threshold.
_RUINED = 0.7


@dataclass(frozen=True)
class Check:
    """One limit on one output."""

    metric: GatedMetric
    limit: Limit
    output: str
    evaluation: Evaluation
    # What a drop is measured from.
    before: Evaluation
    confidence: float | None
    # The measures of one class, of the engine and from before, in place of the whole metric's.
    part: tuple[Measure, Measure] | None = None

    @property
    def label(self) -> str:
        if isinstance(self.limit, Custom):
            return self.limit.function.name
        name = self.metric.name
        return f"{name}[{self.output}]" if self.output and len(self.evaluation.outputs) > 1 else name

    @property
    def stats(self) -> Any:
        return self.evaluation.stats(self.metric, self.output, self.limit)

    def _reduce(self, stats: Any) -> Measure:
        if stats is None or (measure := self.metric.reduce(stats)) is None:
            raise InputError(f"{self.metric.name} cannot be measured, since it needs {self.metric.needs}.")
        return measure

    @cached_property
    def measure(self) -> Measure:
        return self.part[0] if self.part else self._reduce(self.stats)

    @property
    def _earlier_stats(self) -> Any:
        return self.before.stats(self.before.metric(self.metric.name), self.output, self.limit)

    @cached_property
    def earlier(self) -> Measure:
        return self.part[1] if self.part else self._reduce(self._earlier_stats)

    @property
    def rises(self) -> bool:
        """Whether a higher value is the worse one, so that `max_drop` limits a rise."""
        return bool(self.limit.lower_is_better) if isinstance(self.limit, Custom) else self.metric.lower_is_better

    def _clip_interval(self, low: float, high: float) -> list[float | None]:
        """Return an interval, cut to the values that the metric can take."""
        least, most = -math.inf, math.inf
        if isinstance(self.limit, Ceiling):
            least = 0
        elif isinstance(self.limit, Floor):
            least, most = (-1 if self.metric.signed else 0), 1
        return [finite(min(max(end, least), most)) if math.isfinite(end) else None for end in (low, high)]

    def _decide(self, estimate: Estimate, key: str, threshold: float) -> tuple[float, tuple[float, float], str]:
        """Return the number that decides, the interval, and what to add if the data is too small to decide."""
        low, high = estimate.interval(self.confidence or _USUAL_CONFIDENCE)
        if self.confidence is None:
            return estimate.value, (low, high), ""
        remark = ""
        if low <= threshold <= high:
            needed = estimate.samples_to_decide(threshold, self.confidence)
            remark = f" {estimate.samples:g} samples are too few to decide"
            remark += f": about {needed:,} would." if needed else ", and no number would at this threshold."
        return low if key == "min" else high, (low, high), remark

    def _spell_interval(self, interval: Sequence[float | None], scale: float, digits: int) -> str:
        low, high = interval
        if low is None or high is None:
            return ""
        confidence = 100 * (self.confidence or _USUAL_CONFIDENCE)
        return f" ({confidence:g}% interval {scale * low:.{digits}g} to {scale * high:.{digits}g})"

    def gate(self, key: str, threshold: float, rows: Array, label: str) -> Gate:
        details: dict[str, Any] = {"metric": self.metric.name, "output": self.output or None, "samples": len(rows)}
        details["confidence"] = self.confidence or _USUAL_CONFIDENCE
        details["judged_on"] = "value" if self.confidence is None else "bound"
        if key == "max_drop":
            return self._drop_gate(threshold, rows, label, details)
        value = self.measure.value(rows)
        judged, ends, remark = self._decide(estimate(self.measure, rows), key, threshold)
        details["interval"] = interval = self._clip_interval(*ends)
        if isinstance(self.measure, Single):
            details |= {"samples": self.evaluation.count, "where": self.measure.where}
            remark += f" It is worst for {self.measure.where}."
        side = "at least" if key == "min" else "at most"
        shown = f"{value:.6g}{self._spell_interval(interval, 1, 6)}"
        failure = f"{label} is {shown}, and must be {side} {threshold:g}.{remark}"
        return Gate(label, value, key, threshold, failure, details | self._advice(key, threshold, judged), judged)

    def _drop_gate(self, limit: float, rows: Array, label: str, details: dict[str, Any]) -> Gate:
        value, before = self.measure.value(rows), self.earlier.value(rows)
        worse, better = (self.earlier, self.measure) if self.rises else (self.measure, self.earlier)
        drop, sign = estimate_drop(better, worse, rows), 1 if self.rises else -1
        stated = limit
        if self.metric.drop == "percent":
            limit *= before
        judged, ends, remark = self._decide(drop, "max_drop", limit)
        interval = self._clip_interval(*sorted(before + sign * end for end in ends))
        drops = [None if end is None else sign * (end - before) for end in interval[::sign]]
        scale, digits, unit = (1.0, 6, "") if self.metric.drop == "plain" else (100.0, 3, " points")
        if self.metric.drop == "percent":
            scale, unit = 100 / before, "%"
        failure = (
            f"{label} {'rose' if self.rises else 'fell'} {scale * drop.value:.3g}{unit}"
            f"{self._spell_interval(drops, scale, digits)}, from {before:.4g} to {value:.4g}; "
            f"the limit is {scale * limit:g}."
        )
        details |= {"reference": finite(before), "drop": finite(drop.value), "max_drop": limit}
        advice = self._advice("max_drop", stated, judged * (stated / limit if limit else 1))
        details |= {"drop_interval": drops, "interval": interval} | advice
        bound = "max" if self.rises else "min"
        return Gate(label, value, bound, before + sign * limit, failure + remark, details, before + sign * judged)

    def _advice(self, key: str, threshold: float, judged: float) -> dict[str, str]:
        """Return the threshold that would have passed, for a near miss or an engine close to the reference."""
        if self.metric.drop == "plain":
            near = abs(judged - threshold) <= abs(threshold) * (0.5 if key == "max_drop" else 0.1)
        elif key == "min":
            near = threshold - judged <= max(0.02, min(1 - threshold, 0.05))
        else:
            near = judged <= 1.5 * threshold + (0.01 if key == "max_drop" else 0)
        found = self.evaluation.comparisons.get(self.output)
        close = found is not None and found.scaled_error < CLOSE and self.metric.is_distance
        if not math.isfinite(judged) or not (near or close) or (found and found.scaled_error > _RUINED):
            return {}
        return {ADVICE: f"{key}: {passing(judged, key)}"}

    def _slices(self) -> Array:
        """Return the slice of each of the measure's units."""
        evaluation, names = self.evaluation, None
        if evaluation.scored and self.metric.scope == "results" and self.limit.slices == "group":
            if len(evaluation.scored.groups) == self.measure.count:
                return np.array(evaluation.scored.groups)
        elif self.limit.slices == "group":
            names = evaluation.extras.get(GROUPS)
        elif evaluation.labelled:
            names = evaluation.labels
        elif main := evaluation.comparisons.get(evaluation.class_output):
            names = main.reference.predictions
        step = self.measure.samples_per_unit
        if names is None or len(names) != evaluation.count or len(names) // step != self.measure.count:
            raise InputError(
                f"{self.label} cannot be sliced by {self.limit.slices}: it needs one value and one "
                f"{self.limit.slices} for each sample. Remove `slices`, or give the data set a `group`."
            )
        return np.asarray(names[::step][: self.measure.count])

    def _members(self) -> Iterator[tuple[str, int, "Check", Array]]:
        """Yield each slice's name, its size, and the check and the units that measure it."""
        rows = self.measure.rows
        if self.limit.slices == "class" and self.metric.by_class:
            own = {
                self.evaluation.class_name(n): measure for n, (_, measure) in self.metric.by_class(self.stats).items()
            }
            for number, (size, before) in self.metric.by_class(self._earlier_stats).items():
                name = counterpart(self.before.class_name(number), self.before.class_names, self.evaluation.class_names)
                nothing = Pooled(lambda _: 0, before.count)
                yield name, size, replace(self, part=(own.get(name, nothing), before)), rows
            return
        names = self._slices()[rows]
        for each in np.unique(names):
            yield str(each), int((names == each).sum()), self, rows[names == each]

    def worst_slice(self, key: str, threshold: float) -> Gate:
        """Return the worst slice's gate. Each must pass by itself, so the confidence needs no correction."""
        members, kind, least = list(self._members()), self.limit.slices, self.limit.min_samples
        gates = {
            name: check.gate(key, threshold, rows, f"{self.label} of {kind} {name}")
            for name, size, check, rows in members
            if size >= least
        }
        if not gates:
            raise InputError(
                f"no {kind} has {least} samples to judge {self.label} on. Lower `min_samples`, or add data."
            )
        ranked = sorted(gates, key=lambda name: -math.inf if math.isnan(gates[name].margin) else gates[name].margin)
        worst, failed = gates[ranked[0]], [name for name in ranked if not gates[name].passed]
        details = {"slice": ranked[0], "slices": len(gates), "slices_too_small": len(members) - len(gates)}
        others = f" It fails for {len(failed) - 1} more: {', '.join(failed[1:_SLICES_LISTED])}." if failed[1:] else ""
        merged = worst.details | details | {"failed_slices": failed[:_SLICES_LISTED]}
        return replace(worst, name=f"{self.label} by {kind}", failure=worst.failure + others, details=merged)

    def gates(self) -> Iterator[Gate]:
        if self.metric.all_or_nothing and not self.limit.thresholds():
            gate = replace(self, confidence=None).gate("min", 1.0, self.measure.rows, self.label)
            yield self.metric.all_or_nothing(gate, self.stats)
        for key, threshold in self.limit.thresholds().items():
            yield self.gate(key, threshold, self.measure.rows, self.label)
            if self.limit.slices:
                yield self.worst_slice(key, threshold)


def checks(
    metrics: Metrics, evaluation: Evaluation, confidence: float | None = None, before: Evaluation | None = None
) -> tuple[list[Check], list[Gate]]:
    """Return each limit with each output that it applies to, and a failed gate if some cannot be compared."""
    metrics.check_outputs(evaluation.outputs)
    before, found = before or evaluation.of_reference(), []
    for name, limit in metrics.with_implied().each():
        metric = evaluation.metric(name)
        if metric.scope in ("results", "function"):
            outputs = [""]
        else:
            usual = evaluation.outputs if metric.scope == "each output" else [evaluation.class_output]
            outputs = [limit.output] if limit.output else usual
        shared = confidence if metric.has_interval and not metric.has_margin else None
        found += [Check(metric, limit, each, evaluation, before, limit.confidence or shared) for each in outputs]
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
    metrics: Metrics,
    evaluation: Evaluation,
    confidence: float | None = None,
    before: Evaluation | None = None,
    *,
    advise: bool = True,
) -> list[Gate]:
    found, misshapen = checks(metrics, evaluation, confidence, before)
    return add_advice(misshapen + [gate for check in found for gate in check.gates()], offer=advise)


def add_advice(gates: Sequence[Gate], *, offer: bool) -> list[Gate]:
    """Return the gates with the thresholds that would have passed, if every failure is a near miss."""
    offer = offer and all(gate.passed or ADVICE in gate.details for gate in gates)
    worded = []
    for gate in gates:
        details = dict(gate.details)
        advice = details.pop(ADVICE, None)
        failure = f"{gate.failure} `{advice}` would have passed." if offer and advice else gate.failure
        worded.append(replace(gate, failure=failure, details=details))
    return worded


def caveats(metrics: Metrics, gates: Sequence[Gate]) -> list[str]:
    found = []
    customs = (limit for _, limit in metrics.each() if isinstance(limit, Custom))
    unstated = {limit.function.name for limit in customs if limit.lower_is_better is None}
    for gate in gates:
        if small := gate.details.get("slices_too_small"):
            found.append(f"{gate.name}: {small} slices were too small to judge")
        if gate.name in unstated and (gate.details.get("drop") or 0) < -gate.details.get("max_drop", math.inf):
            found.append(
                f"{gate.name} rose from {gate.details['reference']:.4g} to {gate.value:.4g}, which `max_drop` takes "
                "for a gain. Say which way is better with `lower_is_better`"
            )
    return found
