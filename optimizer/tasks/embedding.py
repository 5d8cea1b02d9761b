"""embedding: a vector for each text or image."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PositiveInt

from optimizer.data.tokenizing import TEXTS
from optimizer.errors import InputError, suggest
from optimizer.metrics.reference import REAL
from optimizer.options import AnyCase
from optimizer.system.lazy import np
from optimizer.tasks import Averaged, Certainty, Clues, Floor, Limit, Sample, Score, Tally, Task, Tolerance, View, heads
from optimizer.tensors.arrays import Array

_TOKENS = ("last_hidden_state", "token_embeddings")
# A neighbour that is less near than the last by this share of the similarities' deviation ties with it.
_TIE = 0.2
# Among fewer samples than this for each neighbour, nearly all are neighbours.
_CROWD = 4
_SHOWN = 6


def _similarities(tallies: Sequence[Tally], key: str) -> Array:
    """Of each sample to every other."""
    vectors = np.array([tally[key] for tally in tallies], np.float64)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return np.asarray((vectors @ vectors.T)[~np.eye(len(vectors), dtype=bool)].reshape(len(vectors), -1))


def _neighbour_recall(task: Embedding, tallies: Sequence[Tally], limit: Limit) -> Averaged:
    if not (count := min(task.neighbours, len(tallies) // _CROWD)):
        raise InputError(f"neighbour_recall needs at least {_CROWD} samples.")
    wanted, got = _similarities(tallies, "reference"), _similarities(tallies, "vector")
    least = np.sort(wanted, axis=1)[:, -count] - _TIE * wanted.std(axis=1) - 1e-6
    found = np.take_along_axis(wanted, np.argsort(got, axis=1)[:, -count:], axis=1)
    return Averaged((found >= least[:, None]).mean(axis=1))


def _vector_outputs(model: Clues) -> list[str]:
    """The likeliest comes first. A text model's `pooler_output` was trained for another purpose."""
    rows = [name for name, width in heads.rows(model).items() if width > 1 and heads.named_as_features(name)]
    tokens = [tensor.name for tensor in model.outputs if tensor.name in _TOKENS and len(model.shape(tensor.name)) == 3]
    return sorted([*rows, *tokens], key=lambda name: name == "pooler_output" and model.items == "text")


class Embedding(Task):
    name: ClassVar[str] = "embedding"
    has_classes: ClassVar[bool] = False
    most_tallies: ClassVar[int] = 512
    scores: ClassVar[Mapping[str, Score]] = {
        "neighbour_recall": Score(
            "The share of each sample's nearest `neighbours` that are the reference's too, near ties aside. "
            "It is of the first 512 samples.",
            _neighbour_recall,
        )
    }

    output: str | None = None
    """The output that holds the vector, or one for each token. The default is the one that is named like that."""
    pooling: Annotated[Literal["mean", "cls"], AnyCase] | None = None
    """How one vector is made of the tokens' own. The default is `mean` for text, and `cls` for images."""
    neighbours: PositiveInt = 10
    """How many of each sample's `neighbour_recall` compares."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        outputs = _vector_outputs(model)
        if not outputs or "logits" in (tensor.name for tensor in model.outputs) or heads.head(model):
            return Certainty.NO
        return Certainty.SURE if outputs[0] in heads.rows(model) or not model.raw else Certainty.LIKELY

    def fitted(self, model: Clues) -> Self:
        names = [tensor.name for tensor in model.outputs]
        if self.output is not None and self.output not in names:
            raise InputError(f"there is no output `{self.output}`. {suggest(self.output, names)}")
        output = self.output or next(iter(_vector_outputs(model) or heads.rows(model) or names))
        if output in heads.rows(model):
            if self.pooling:
                raise InputError(f"`{output}` is one vector already. Remove `pooling`.")
            return self.model_copy(update={"output": output})
        if len(model.shape(output)) != 3:
            raise InputError(f"`{output}` has neither one vector for each sample nor one for each token.")
        usual = "cls" if model.items == "images" else "mean"
        return self.model_copy(update={"output": output, "pooling": self.pooling or usual})

    def decode(self, sample: Sample) -> tuple[Array, str]:
        """The vector, and the text that it is of."""
        values = sample.output(self.output or "").astype(np.float32)
        if self.pooling == "mean":
            real = sample.extra(REAL) if REAL in sample.extras else np.ones(len(values), bool)
            values = (values[real] if real.shape == values.shape[:1] and real.any() else values).mean(axis=0)
        elif self.pooling == "cls":
            values = values[0]
        return values.ravel(), sample.extra(TEXTS)[0] if TEXTS in sample.extras else ""

    def predicted(self, result: tuple[Array, str]) -> Any:
        return result[0]

    def tally(self, result: tuple[Array, str], reference: tuple[Array, str], sample: Sample) -> Tally:
        return {"vector": result[0], "reference": reference[0]}

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        return {"neighbour_recall": Floor(min=allowed.recall)} if len(tallies) >= _CROWD * self.neighbours else {}

    def change(self, tally: Tally) -> float:
        return float(np.linalg.norm(tally["vector"] - tally["reference"]) / (np.linalg.norm(tally["reference"]) or 1))

    def show(self, result: tuple[Array, str], sample: Sample) -> View:
        return View(prompt=result[1], text=" ".join(f"{value:.3f}" for value in result[0][:_SHOWN]) + " …")
