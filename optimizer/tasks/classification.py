"""classification: a score for each class. One class is right, or with `multi_label`, any number of them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import PositiveInt

from optimizer.errors import InputError
from optimizer.options import AnyCase, Names, Share
from optimizer.system.lazy import np
from optimizer.tasks import Certainty, Clues, Floor, Limit, Ratio, Sample, Score, Tally, Task, Tolerance, View, heads
from optimizer.tensors.arrays import Array, Feed

if TYPE_CHECKING:
    from calibration.rewrites.ends import Ends

_NAMED_SCORES = re.compile("logit|prob|class|softmax", re.IGNORECASE)
_LINEAR = ("Gemm", "MatMul", "Add", "Conv")
_SHOWN = 5


def _overlap(ours: Array, theirs: Array) -> Array:
    """The two terms of F1."""
    return np.array([2 * (ours & theirs).sum(), ours.sum() + theirs.sum()])


def _f1(key: str) -> Any:
    def measure(task: Classification, tallies: Sequence[Tally], limit: Limit) -> Ratio:
        if not task.multi_label:
            raise InputError("this F1 is for several labels a sample. Use `top1`, or set the task's `multi_label`.")
        if any(key not in tally for tally in tallies):
            raise InputError("f1 needs a 0 or a 1 for each class, or class numbers, as each sample's labels.")
        return Ratio(*np.array([tally[key] for tally in tallies], float).T)

    return measure


def _is_multi_label(model: Clues, output: str, width: int) -> bool:
    if problem := model.config.get("problem_type"):
        return bool(problem == "multi_label_classification")
    if width == 1 or model.last_operators[output] in ("Softmax", "LogSoftmax"):
        return False
    labels = model.labels
    if model.last_operators[output] == "Sigmoid":
        return True
    if labels is None or labels.shape[1:] != (width,):
        return False
    return bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) != 1).any())


def _gives_probabilities(model: Clues, output: str) -> bool:
    last = model.last_operators[output]
    if last in ("Softmax", "Sigmoid"):
        return True
    if last in _LINEAR or (scores := model.trial.get(output)) is None:
        return False
    return bool(scores.min() >= 0 and np.allclose(scores.reshape(len(scores), -1).sum(axis=1), 1, atol=1e-3))


def _class_names(model: Clues, width: int) -> Sequence[str]:
    """The first list that names every class. Transformers' stand-ins, `LABEL_0` and so on, come last."""
    lists = [names for names in (model.files.classes(), model.classes) if len(names) in (width, max(width, 2))]
    return min(lists, key=lambda names: names[0] == "LABEL_0", default=())


class Classification(Task):
    name: ClassVar[str] = "classification"
    scores: ClassVar[dict[str, Score]] = {
        "f1": Score("With `multi_label`: F1 over all samples' labels together.", _f1("truth"), labelled=True),
        "label_agreement": Score("With `multi_label`: the same against the reference's labels.", _f1("reference")),
    }

    output: str | None = None
    """The output that holds the scores. The default is the first that can."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""
    multi_label: bool | None = None
    """Whether a sample may have several classes. The default follows the config, a last Sigmoid, or the labels."""
    threshold: Share = 0.5
    """With `multi_label`: the score from which the gates take a sample to have a class."""
    activation: Annotated[Literal["softmax", "sigmoid", "none"], AnyCase] | None = None
    """What makes probabilities of the output. The default is `none` where the model has done that itself."""
    top_k: PositiveInt | None = None
    """How many classes `predict` gives. The default is all."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if (output := heads.head(model)) is None:
            return Certainty.NO
        width, problem = heads.rows(model)[output], model.config.get("problem_type")
        last = model.last_operators[output]
        if problem == "regression" or (heads.has_targets(model, width) and last != "Softmax" and not problem):
            return Certainty.NO
        if width == 1:
            sure = (bool(problem) or last == "Sigmoid" or model.labels is not None) and not heads.may_rerank(model)
        else:
            named = model.architecture or _NAMED_SCORES.search(output) or _class_names(model, width)
            sure = bool(named) or model.labels is not None or last in ("Softmax", "LogSoftmax")
        return Certainty.SURE if sure else Certainty.POSSIBLE

    def fitted(self, model: Clues) -> Self:
        output, width = heads.chosen(model, self.output)
        if self.labels and len(self.labels) not in (width, max(width, 2)):
            raise InputError(f"`labels` names {len(self.labels)} classes, and `{output}` has {width} scores.")
        multi_label = _is_multi_label(model, output, width) if self.multi_label is None else self.multi_label
        if self.threshold != 0.5 and not multi_label:
            raise InputError("`threshold` is for several labels a sample. Remove it, or add `multi_label: true`.")
        usual = "sigmoid" if multi_label or width == 1 else "softmax"
        settings = {
            "output": output,
            "labels": self.labels or tuple(_class_names(model, width)),
            "multi_label": multi_label,
            "activation": self.activation or ("none" if _gives_probabilities(model, output) else usual),
        }
        return self.model_copy(update=settings)

    def _activated(self, scores: Array) -> Array:
        if self.activation == "softmax":
            return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)))
        return np.exp(-np.logaddexp(0, -scores)) if self.activation == "sigmoid" else scores

    def decode(self, sample: Sample) -> Array:
        """Each class's probability."""
        scores = self._activated(np.ravel(sample.output(self.output or "")).astype(float)[None])[0]
        # One score is a choice between two classes, unless it has a name of its own.
        binary = len(scores) == 1 and len(self.labels) != 1 and not self.multi_label
        return np.concatenate([1 - scores, scores]) if binary else scores

    def predicted(self, result: Array) -> list[dict[str, Any]]:
        best = np.argsort(-result, kind="stable")[: self.top_k]
        return [{"label": self.labels[n] if self.labels else str(n), "score": result[n]} for n in best]

    @property
    def judges(self) -> bool:
        return bool(self.multi_label)

    def tally(self, result: Array, reference: Array, sample: Sample) -> Tally:
        ours = result >= self.threshold
        tally = {"reference": _overlap(ours, reference >= self.threshold), "moved": np.abs(result - reference).max()}
        label = np.ravel(() if sample.label is None else sample.label)
        if label.size == ours.size and np.isin(label, (0, 1)).all():
            tally["truth"] = _overlap(ours, label == 1)
        elif label.size == 1 and label[0] in range(ours.size):
            tally["truth"] = _overlap(ours, np.arange(ours.size) == label[0])
        return tally

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """One score that crosses the threshold is let pass, since any rounding can move one that lies on it."""
        limits: dict[str, Limit] = {}
        if found := sum(int(tally["reference"][1]) for tally in tallies):
            limits["label_agreement"] = Floor(min=min(allowed.agreement, 1 - 2 / found))
        if all("truth" in tally for tally in tallies) and (both := sum(int(t["truth"][1]) for t in tallies)):
            limits["f1"] = Floor(max_drop=min(max(allowed.drop, 2 / both), 1))
        return limits

    def change(self, tally: Tally) -> float:
        shared, both = tally["reference"]
        return float(both - shared + tally["moved"])

    def show(self, result: Array, sample: Sample) -> View:
        return View(text=", ".join(f"{each['label']} {each['score']:.2f}" for each in self.predicted(result)[:_SHOWN]))

    def folded(self) -> Self:
        return self.model_copy(update={"activation": "none"})

    def append_to(self, ends: Ends) -> None:
        if self.activation != "none":
            scores = ends.output(name := self.output or "")
            softmax = self.activation == "softmax"
            ends.give(ends.add("Softmax", scores, axis=1) if softmax else ends.add("Sigmoid", scores), name)

    def final_outputs(self, outputs: Feed) -> Feed:
        name = self.output or ""
        return outputs | {name: self._activated(outputs[name].astype(np.float32))}
