"""regression: a quantity for each sample, or several."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Self

from optimizer.runtime import Array, np
from optimizer.runtime.recognition import Certainty, ModelInfo, heads
from optimizer.runtime.tasks import Mean, Measure, Metric, Sample, SampleStats, Task, Thresholds, Tolerance


def _value_and_label(task: Regression, result: Array, label: Array) -> tuple[Array, Array] | None:
    label = np.ravel(label)
    usable = label.size == result.size and label.dtype.kind in "fiub" and np.isfinite(label).all()
    return (result, label) if usable else None


def _nmse(stats: SampleStats) -> Measure | None:
    """Return the squared error, with each quantity in units of its labels' spread."""
    values, labels = np.array(stats.values, float).swapaxes(0, 1)
    varied = np.ptp(labels, axis=0) > 0
    errors = (values - labels)[:, varied] ** 2
    return Mean((errors / labels[:, varied].var(axis=0)).mean(axis=1)) if varied.any() else None


def _nmse_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    if (measure := _nmse(stats)) is None:
        return None
    own = measure.value(measure.rows)
    # Noise that adds `drop` on average adds this much more or less by chance, as it meets the model's own errors.
    chance = 2 * math.sqrt(allowed.drop * own / measure.count)
    return {"max_drop": allowed.drop * max(own, 1) + chance}


class Regression(Task):
    name = "regression"
    annotations = ()
    # Against the reference, the tensor gate `scaled_error` is the error over the spread already.
    metrics = (
        Metric(
            "nmse",
            "The mean squared error over the labels' variance: 1 - R².",
            _value_and_label,
            _nmse,
            _nmse_limit,
            against="labels",
            lower_is_better=True,
            needs="labels that vary, with a finite number for each that the model gives",
        ),
    )

    output: str | None = None
    """The output that holds the quantities. The default is the first that can."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if (output := heads.head(model)) is None or model.last_operators[output] == "Softmax":
            return Certainty.NO
        width, problem = heads.rows(model)[output], model.config.get("problem_type")
        if problem not in (None, "regression"):
            return Certainty.NO
        if problem or heads.has_targets(model, width):
            return Certainty.POSSIBLE if width == 1 and heads.may_rerank(model) else Certainty.SURE
        return Certainty.POSSIBLE if width == 1 and model.labels is None else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        return replace(self, output=heads.choose_output(model, self.output)[0])

    def decode(self, sample: Sample) -> Array:
        return np.ravel(sample.output(self.output or "")).astype(float)

    def format_result(self, result: Array) -> Any:
        return result[0] if len(result) == 1 else result

    def distance(self, result: Array, reference: Array) -> float:
        return float(np.abs(result - reference).max())
