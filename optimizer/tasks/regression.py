"""regression: a quantity for each sample, or several."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from optimizer.errors import InputError
from optimizer.system.lazy import np
from optimizer.tasks import (
    Averaged,
    Certainty,
    Clues,
    ErrorRate,
    Limit,
    Sample,
    Score,
    Tally,
    Task,
    Tolerance,
    View,
    heads,
)
from optimizer.tensors.arrays import Array


def _errors(tallies: Sequence[Tally]) -> Array | None:
    """Each sample's squared error, with each quantity in units of its labels' spread. None if they have no spread."""
    if any("label" not in tally for tally in tallies):
        return None
    labels, values = (np.array([tally[key] for tally in tallies], float) for key in ("label", "value"))
    varied = np.ptp(labels, axis=0) > 0
    if not varied.any():
        return None
    return np.asarray(((values - labels)[:, varied] ** 2 / labels[:, varied].var(axis=0)).mean(axis=1))


def _nmse(task: Task, tallies: Sequence[Tally], limit: Limit) -> Averaged:
    if (errors := _errors(tallies)) is None:
        raise InputError("nmse needs labels that vary, with a finite number for each that the model gives.")
    return Averaged(errors)


class Regression(Task):
    name: ClassVar[str] = "regression"
    has_classes: ClassVar[bool] = False
    scores: ClassVar[dict[str, Score]] = {
        "nmse": Score("The mean squared error over the labels' variance: 1 - R².", _nmse, ErrorRate, labelled=True)
    }

    output: str | None = None
    """The output that holds the quantities. The default is the first that can."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if (output := heads.head(model)) is None or model.last_operators[output] == "Softmax":
            return Certainty.NO
        width, problem = heads.rows(model)[output], model.config.get("problem_type")
        if problem not in (None, "regression"):
            return Certainty.NO
        if problem or heads.has_targets(model, width):
            return Certainty.POSSIBLE if width == 1 and heads.may_rerank(model) else Certainty.SURE
        return Certainty.POSSIBLE if width == 1 and model.labels is None else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        return self.model_copy(update={"output": heads.chosen(model, self.output)[0]})

    def decode(self, sample: Sample) -> Array:
        return np.ravel(sample.output(self.output or "")).astype(float)

    def predicted(self, result: Array) -> Any:
        return result[0] if len(result) == 1 else result

    def tally(self, result: Array, reference: Array, sample: Sample) -> Tally:
        tally = {"value": result, "moved": np.abs(result - reference).max()}
        label = np.ravel(() if sample.label is None else sample.label)
        usable = label.size == result.size and label.dtype.kind in "fiub" and np.isfinite(label).all()
        return tally | {"label": label} if usable else tally

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """Against the reference, the tensor gate `scaled_error` is the error over the spread already."""
        if (errors := _errors(tallies)) is None:
            return {}
        own = float(errors.mean())
        # Noise that adds `drop` on average adds this much more or less by chance, as it meets the model's own errors.
        chance = 2 * math.sqrt(allowed.drop * own / len(errors))
        return {"nmse": ErrorRate(max_drop=allowed.drop * max(own, 1) + chance)}

    def change(self, tally: Tally) -> float:
        return float(tally["moved"])

    def show(self, result: Array, sample: Sample) -> View:
        return View(text=", ".join(f"{value:.6g}" for value in result))
