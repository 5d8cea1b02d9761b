"""classification: a score for each class. One class is right, or with `multi_label`, any number of them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.activations import sigmoid, softmax
from optimizer.runtime.metrics import Metric, f1_agreement_limit, f1_drop_limit, ratio
from optimizer.runtime.recognition import Certainty, ModelInfo, heads
from optimizer.runtime.tasks import Count, Names, Sample, Share, Task, batch_output

_NAMED_SCORES = re.compile("logit|prob|class|softmax", re.IGNORECASE)
_USUAL_TOP_K = 5
_LINEAR = ("Gemm", "MatMul", "Add", "Conv")


def _f1_terms(ours: Array, theirs: Array) -> tuple[int, int]:
    return 2 * (ours & theirs).sum(), ours.sum() + theirs.sum()


def _true_classes(label: Array, count: int) -> Array | None:
    """Return whether a sample has each class, from a 0 or a 1 for each or from one's number."""
    label = np.ravel(label)
    if label.size == count and np.isin(label, (0, 1)).all():
        return np.asarray(label == 1)
    return np.arange(count) == label[0] if label.size == 1 and label[0] in range(count) else None


def _against_labels(task: Classification, scores: Array, label: Array) -> tuple[int, int] | None:
    true = _true_classes(label, scores.size)
    return None if true is None else _f1_terms(scores >= task.threshold, true)


def _against_reference(task: Classification, scores: Array, reference: Array) -> tuple[int, int]:
    return _f1_terms(scores >= task.threshold, reference >= task.threshold)


def _is_multi_label(model: ModelInfo, output: str, width: int) -> bool:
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


def _gives_probabilities(model: ModelInfo, output: str) -> bool:
    last = model.last_operators[output]
    if last in ("Softmax", "Sigmoid"):
        return True
    if last in _LINEAR or (scores := model.trial.get(output)) is None:
        return False
    return bool(scores.min() >= 0 and np.allclose(scores.reshape(len(scores), -1).sum(axis=1), 1, atol=1e-3))


def _class_names(model: ModelInfo, width: int) -> Sequence[str]:
    """Return the first list that names every class. Transformers' stand-ins, `LABEL_0` and so on, come last."""
    lists = [names for names in (model.own_classes, model.classes) if len(names) in (width, max(width, 2))]
    return min(lists, key=lambda names: names[0] == "LABEL_0", default=())


class Classification(Task):
    name = "classification"
    annotations = ()
    has_classes = True
    metrics: ClassVar[Sequence[Metric]] = (
        Metric(
            "f1",
            "With `multi_label`: F1 over all samples' labels together.",
            _against_labels,
            ratio,
            f1_drop_limit,
            against="labels",
            needs="a 0 or a 1 for each class, or class numbers, as each sample's labels",
            setting="multi_label",
        ),
        Metric(
            "label_agreement",
            "With `multi_label`: the same against the reference's labels.",
            _against_reference,
            ratio,
            f1_agreement_limit,
            needs="a score that reaches `threshold`",
            setting="multi_label",
        ),
    )

    output: str | None = None
    """The output that holds the scores. The default is the first that can."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""
    multi_label: bool | None = None
    """Whether a sample may have several classes. The default follows the config, a last Sigmoid, or the labels."""
    threshold: Share = 0.5
    """With `multi_label`: the score from which the gates take a sample to have a class."""
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    """What makes probabilities of the output. The default is `none` where the model has done that itself."""
    top_k: Count | None = None
    """How many classes `predict` gives. The default is 5, and with `multi_label` any more that reach `threshold`."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if (output := heads.head(model)) is None or heads.turns_lines(model):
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

    def resolve_defaults(self, model: ModelInfo) -> Self:
        output, width = heads.choose_output(model, self.output)
        if self.labels and len(self.labels) not in (width, max(width, 2)):
            raise InputError(f"`labels` names {len(self.labels)} classes, and `{output}` has {width} scores.")
        multi_label = _is_multi_label(model, output, width) if self.multi_label is None else self.multi_label
        if self.threshold != 0.5 and not multi_label:
            raise InputError("`threshold` is for several labels a sample. Remove it, or add `multi_label: true`.")
        usual = "sigmoid" if multi_label or width == 1 else "softmax"
        settings: dict[str, Any] = {
            "output": output,
            "labels": self.labels or tuple(_class_names(model, width)),
            "multi_label": multi_label,
            "activation": self.activation or ("none" if _gives_probabilities(model, output) else usual),
        }
        return replace(self, **settings)

    def activate(self, scores: Array) -> Array:
        """Return probabilities, for scores with the classes on axis 1."""
        if self.activation == "softmax":
            return softmax(scores, axis=1)
        return sigmoid(scores) if self.activation == "sigmoid" else scores

    def _probabilities(self, rows: Array) -> Array:
        scores = self.activate(rows.astype(float))
        # One score is a choice between two classes, unless it has a name of its own.
        binary = scores.shape[1] == 1 and len(self.labels) != 1 and not self.multi_label
        return np.hstack([1 - scores, scores]) if binary else scores

    def decode(self, sample: Sample) -> Array:
        """Return each class's probability."""
        return np.asarray(self._probabilities(np.ravel(sample.output(self.output or ""))[None])[0])

    def _name(self, number: int) -> str:
        return self.labels[number] if self.labels else str(number)

    def format_result(self, result: Array) -> list[dict[str, Any]]:
        present = int((result >= self.threshold).sum()) if self.multi_label else 0
        best = np.argsort(-result, kind="stable")[: self.top_k or max(_USUAL_TOP_K, present)]
        return [{"label": self._name(number), "score": result[number]} for number in best]

    def results(self, samples: Sequence[Sample]) -> list[Any]:
        count, rows = self.top_k or _USUAL_TOP_K, batch_output(samples, self.output or "")
        if rows is None or self.multi_label or count > _USUAL_TOP_K**2:
            return super().results(samples)
        scores, each, found = self._probabilities(rows), np.arange(len(rows)), []
        # A few passes for the best take less than a sort.
        for _ in range(min(count, scores.shape[1])):
            best = scores.argmax(axis=1)
            pairs = zip(best.tolist(), scores[each, best].tolist(), strict=True)
            found.append([{"label": self._name(number), "score": score} for number, score in pairs])
            scores[each, best] = -np.inf
        return list(map(list, zip(*found, strict=True)))

    def found_classes(self, result: Array, label: Array | None) -> list[int] | None:
        if not self.multi_label:
            return None
        true = None if label is None else _true_classes(label, result.size)
        return list(np.flatnonzero((result >= self.threshold) & (True if true is None else true)).tolist())

    def distance(self, result: Array, reference: Array) -> float:
        shared, both = _against_reference(self, result, reference)
        return float(both - shared + np.abs(result - reference).max())
