"""From an engine's evaluation to the verdict on its accuracy, with what the user should know of how far to trust it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optimizer.evaluation import corners, defaults, gates, lost_classes, summary
from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.reference import ReferenceDescription
from optimizer.evaluation.tolerances import within
from optimizer.evaluation.verdicts import Gate, Verdict
from optimizer.runtime.generation import GENERATED
from optimizer.runtime.metrics import Tolerance

# The engine as it runs here, and on a CPU that emulates FP16, the same graph with real FP16 rounding.
EXACT, ROUNDED = "exact", "rounded"
# With fewer samples, an engine that ruins one in ten may well meet none of those.
_FEW_SAMPLES = 30
# A sample stands out when its error is this many times the median, and half of what fails the engine.
_OUTLIER = 5


@dataclass(frozen=True)
class Accuracy:
    reference: ReferenceDescription
    allowed: Tolerance
    # The recipe's own, which replace the defaults unless `keep_defaults`.
    metrics: Metrics | None = None
    keep_defaults: bool = False
    confidence: float | None = None
    postprocessed: bool = False
    # How far the task's score may fall, which sets the defaults' limits.
    within: float | None = None
    may_lose: tuple[str, ...] = ()

    def judge(self, evaluations: Mapping[str, Evaluation]) -> Verdict:
        """Return the verdict. Where there is a rounded variant, each gate has the worse of its two results."""
        exact = self.verdict(evaluations[EXACT])
        if ROUNDED not in evaluations:
            return exact
        rounded = self.verdict(evaluations[ROUNDED])
        found = [replace(gate, failure=f"with real FP16 rounding, {gate.failure}") for gate in rounded.gates]
        if [gate.name for gate in found] == [gate.name for gate in exact.gates]:
            return replace(rounded, gates=list(map(_worse, found, exact.gates)))
        return replace(rounded, gates=found) if exact.passed else exact

    def verdict(self, evaluation: Evaluation) -> Verdict:
        if self.within is None:
            return self._verdict(evaluation)
        labelled = defaults.label_metrics(self.allowed, evaluation) is not None
        verdict = replace(self, allowed=within(self.allowed, self.within, labelled=labelled))._verdict(evaluation)
        gated = {gate.name for gate in verdict.gates}
        relative = any(metric.drop == "percent" and name in gated for name, metric in evaluation.task_metrics.items())
        if labelled or evaluation.non_finite or relative:
            return verdict
        unlabelled = "no score against labels could be measured, so `within` limits how much may differ from FP32"
        return replace(verdict, caveats=[*verdict.caveats, unlabelled])

    def _verdict(self, evaluation: Evaluation) -> Verdict:
        found, caveats = [gates.finite_gate(evaluation)], list(self.reference.corner_caveats)
        if not evaluation.non_finite:
            metrics = self.metrics
            if metrics is None or self.keep_defaults:
                usual = defaults.default_metrics(self.allowed, evaluation)
                metrics = metrics.over(usual) if metrics else usual
                caveats += _unused_labels(evaluation, metrics) + _outliers(evaluation, self.allowed)
            found += gates.judge(metrics, evaluation, self.confidence, advise=not self.reference.random_nodes)
            caveats += gates.caveats(metrics, found)
            found += lost_classes.gates(evaluation, evaluation.of_reference(), self.may_lose)
        by_value = set() if self.postprocessed else {gate.details.get("output") for gate in found}
        at_corners, unjudged = corners.judge(evaluation, self.allowed, by_value)
        figures = summary.figures(evaluation, found)
        caveats += unjudged + self._data_caveats(evaluation, summary.near_chance(evaluation, figures))
        measured: dict[str, Any] = {"metrics": figures, "changed": summary.most_changed(evaluation)}
        measured |= {} if evaluation.found is None else {"classes": dict(sorted(evaluation.found.items()))}
        return self._blame_randomness(Verdict(found + at_corners, measured, caveats))

    def _blame_randomness(self, verdict: Verdict) -> Verdict:
        if not (nodes := self.reference.random_nodes):
            return verdict
        cause = f"{', '.join(nodes[:3])} makes the FP32 model's own outputs differ from run to run"
        way_out = "Export the model with its noise as an input, or in evaluation mode"
        added, details = f" {cause}. {way_out}.", {"cause": "random"}
        found = [replace(gate, failure=gate.failure + added, details=gate.details | details) for gate in verdict.gates]
        return replace(verdict, gates=found, caveats=[*verdict.caveats, cause])

    def _data_caveats(self, evaluation: Evaluation, accuracy: float | None) -> list[str]:
        caveats = []
        if self.reference.random:
            caveats.append("judged on random data, which says little about accuracy on real data")
        elif evaluation.count < _FEW_SAMPLES:
            counted = "1 sample" if evaluation.count == 1 else f"{evaluation.count} samples"
            caveats.append(f"judged on only {counted}, too few to mean much. Give it at least {_FEW_SAMPLES}")
        if accuracy is not None:
            spans = self.reference.spans
            ranges = "".join(f"; `{name}` runs from {low:.3g} to {high:.3g}" for name, (low, high) in spans.items())
            advice = "Check labels and preprocessing"
            if any(low >= 0 and 50 < high <= 255 for low, high in spans.values()):
                advice = "Pixels from 0 to 255 may need `scale`, `mean` and `std`"
            caveats.append(f"the FP32 model's own top-1 is {accuracy:.1%}, near chance{ranges}. {advice}")
        return caveats


def _worse(first: Gate, second: Gate) -> Gate:
    return min(first, second, key=lambda g: (g.passed, -(g.details.get("needed_atol") or 0), g.margin))


def _unused_labels(evaluation: Evaluation, metrics: Metrics) -> list[str]:
    if not evaluation.labelled or metrics.reads_labels():
        return []
    return ["the labels were not used, since they are not one class number for each prediction of any output"]


def _outliers(evaluation: Evaluation, allowed: Tolerance) -> list[str]:
    """Warn of samples that are too few, or not quite wrong enough, to fail `sample_error`."""
    if GENERATED in evaluation.outputs:
        return []
    for name, found in evaluation.comparisons.items():
        errors = found.sample_errors
        far = np.flatnonzero(errors > max(allowed.sample_error / 2, _OUTLIER * np.median(errors)))
        if len(far) and not found.discrete and len(errors) == evaluation.count:
            worst = int(errors.argmax())
            return [
                f"{len(far)} of {len(errors)} samples are far more wrong in `{name}` than the rest: "
                f"sample {worst} has a scaled error of {errors[worst]:.2g}, and the median is {np.median(errors):.2g}. "
                "Calibration data like them would help"
            ]
    return []
