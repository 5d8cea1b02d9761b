"""embedding: a vector for each text or image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from optimizer.runtime import Array, InputError, np, suggest
from optimizer.runtime.preprocess import TOKEN_MASK
from optimizer.runtime.recognition import Certainty, ModelInfo, heads
from optimizer.runtime.tasks import (
    Count,
    Mean,
    Measure,
    Metric,
    Sample,
    SampleStats,
    Task,
    Thresholds,
    Tolerance,
    batch_output,
)

_TOKENS = ("last_hidden_state", "token_embeddings")
# A neighbour that is less near than the last by this share of the similarities' deviation ties with it.
_TIE = 0.2
# Among fewer samples than this for each neighbour, nearly all are neighbours.
_CROWD = 4


def _similarities(vectors: Array) -> Array:
    """Return the cosine of each vector with every other."""
    vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
    return np.asarray((vectors @ vectors.T)[~np.eye(len(vectors), dtype=bool)].reshape(len(vectors), -1))


def _neighbour_recall(stats: SampleStats) -> Measure | None:
    if not (count := min(stats.task.neighbours, len(stats.values) // _CROWD)):
        return None
    got, wanted = map(_similarities, np.array(stats.values, float).swapaxes(0, 1))
    least = np.sort(wanted, axis=1)[:, -count] - _TIE * wanted.std(axis=1) - 1e-6
    found = np.take_along_axis(wanted, np.argsort(got, axis=1)[:, -count:], axis=1)
    return Mean((found >= least[:, None]).mean(axis=1))


def _recall_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    return {"min": allowed.recall} if len(stats.values) >= _CROWD * stats.task.neighbours else None


def _vector_outputs(model: ModelInfo) -> list[str]:
    """Return the outputs that may be the embedding, the likeliest first.

    A text model's `pooler_output` was trained for another purpose, unless it is one tower of two."""
    rows = [name for name, width in heads.rows(model).items() if width > 1 and heads.named_as_features(name)]
    tokens = [tensor.name for tensor in model.outputs if tensor.name in _TOKENS and len(model.shape(tensor.name)) == 3]
    own = ("sentence_embedding", "image_embeds" if model.items == "images" else "text_embeds")
    for_other_purpose = model.items == "text" and not model.architecture.endswith("TextModel")
    return sorted([*rows, *tokens], key=lambda name: (name not in own, name == "pooler_output" and for_other_purpose))


class Embedding(Task):
    name = "embedding"
    text_counts = (1,)
    metrics = (
        Metric(
            "neighbour_recall",
            "The share of each sample's nearest `neighbours` that are the reference's too, near ties aside. "
            "It is of the first 512 samples.",
            lambda task, vector, reference: (vector, reference),
            _neighbour_recall,
            _recall_limit,
            needs=f"at least {_CROWD} samples",
            max_samples=512,
        ),
    )

    output: str | None = None
    """The output that holds the vector, or one for each token. The default is the one that is named like that."""
    pooling: Literal["mean", "cls"] | None = None
    """How one vector is made of the tokens' own. The default is `mean` for text, and `cls` for images."""
    neighbours: Count = 10
    """How many of each sample's `neighbour_recall` compares."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        outputs = _vector_outputs(model)
        if not outputs or "logits" in (tensor.name for tensor in model.outputs) or heads.head(model):
            return Certainty.NO
        return Certainty.SURE if outputs[0] in heads.rows(model) or not model.raw else Certainty.LIKELY

    def resolve_defaults(self, model: ModelInfo) -> Self:
        names = [tensor.name for tensor in model.outputs]
        if self.output is not None and self.output not in names:
            raise InputError(f"there is no output `{self.output}`. {suggest(self.output, names)}")
        output = self.output or next(iter(_vector_outputs(model) or heads.rows(model) or names))
        if output in heads.rows(model):
            if self.pooling:
                raise InputError(f"`{output}` is one vector already. Remove `pooling`.")
            return replace(self, output=output)
        if len(model.shape(output)) != 3:
            raise InputError(f"`{output}` has neither one vector for each sample nor one for each token.")
        return replace(self, output=output, pooling=self.pooling or ("cls" if model.items == "images" else "mean"))

    def decode(self, sample: Sample) -> Array:
        values = sample.output(self.output or "").astype(np.float32)
        if self.pooling:
            real = sample.extra(TOKEN_MASK) if TOKEN_MASK in sample.extras else np.ones(len(values), bool)
            tokens = values[real] if real.shape == values.shape[:1] and real.any() else values
            values = tokens.mean(axis=0) if self.pooling == "mean" else tokens[0]
        return values.ravel()

    def results(self, samples: Sequence[Sample]) -> list[Any]:
        rows = None if self.pooling else batch_output(samples, self.output or "")
        return super().results(samples) if rows is None else list(rows.astype(np.float32, copy=False).tolist())

    def distance(self, result: Array, reference: Array) -> float:
        return float(np.linalg.norm(result - reference) / (np.linalg.norm(reference) or 1))
