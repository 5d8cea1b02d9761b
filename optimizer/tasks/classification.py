"""classification: a score for each class."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from optimizer.errors import InputError
from optimizer.options import Names
from optimizer.system.lazy import np
from optimizer.tasks import Certainty, Clues, Sample, Task


def _scores(model: Clues) -> list[str]:
    """The outputs that have one row of numbers for each sample."""
    floats = (tensor.name for tensor in model.outputs if "float" in tensor.dtype)
    return [name for name in floats if len(model.shape(name)) == 2]


class Classification(Task):
    name: ClassVar[str] = "classification"

    output: str | None = None
    """The output that holds the scores. The default is the first that can."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if not _scores(model):
            return Certainty.NO
        return Certainty.SURE if model.labels is not None or model.files.classes() else Certainty.POSSIBLE

    def fitted(self, model: Clues) -> Self:
        if not (found := _scores(model)):
            raise InputError("no output has a row of scores for each sample.")
        labels = self.labels or model.files.classes() or tuple(model.classes)
        return self.model_copy(update={"output": self.output or found[0], "labels": labels})

    def decode(self, sample: Sample) -> Any:
        scores = sample.output(self.output or "").astype(float)
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
        names = dict(enumerate(self.labels))
        return [{"label": names.get(n, str(n)), "score": scores[n]} for n in np.argsort(-scores, kind="stable")]
