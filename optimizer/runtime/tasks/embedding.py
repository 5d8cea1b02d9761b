"""embedding: a vector for each text or image."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, Literal, Self

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.metrics import retrieval
from optimizer.runtime.preprocess import TOKEN_MASK
from optimizer.runtime.recognition import Certainty, ModelInfo, heads
from optimizer.runtime.tasks import Count, Sample, Task, batch_output

_TOKENS = ("last_hidden_state", "token_embeddings")
_SIMILARITIES = (None, "cosine", "dot", "euclidean")


def _vector_outputs(model: ModelInfo) -> list[str]:
    """Return the outputs that may be the embedding, the likeliest first.

    A text model's `pooler_output` was trained for another purpose, unless it is one tower of two."""
    rows = [name for name, width in heads.rows(model).items() if width > 1 and heads.named_as_features(name)]
    tokens = [name for name in model.output_names if name in _TOKENS and len(model.shape(name)) == 3]
    own = ("sentence_embedding", "image_embeds" if model.items == "images" else "text_embeds")
    for_other_purpose = model.items == "text" and not model.architecture.endswith("TextModel")
    return sorted([*rows, *tokens], key=lambda name: (name not in own, name == "pooler_output" and for_other_purpose))


class Embedding(Task):
    name = "embedding"
    text_counts = (1,)
    metrics = (retrieval.NDCG, retrieval.RECALL, retrieval.NEIGHBOUR_RECALL)

    output: str | None = None
    """The output that holds the vector, or one for each token. The default is the one that is named like that."""
    pooling: Literal["mean", "cls"] | None = None
    """How one vector is made of the tokens' own. The default is `mean` for text, and `cls` for images."""
    neighbours: Count = 10
    """How many of a search's best the metrics look at."""
    similarity: Literal["cosine", "dot", "euclidean"] | None = None
    """What a search ranks by. The default is a Sentence Transformers model's own, and else `cosine`."""
    prompts: dict[str, str] = field(default_factory=dict)
    """Texts to put before an item, by the names that `prompt_name` takes. They are added to the model's own. A `beir`
    data set's queries get `query`, and its documents `document`, `passage` or `corpus`."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        outputs = _vector_outputs(model)
        if not outputs or "logits" in model.output_names or heads.head(model):
            return Certainty.NO
        return Certainty.SURE if outputs[0] in heads.rows(model) or not model.raw else Certainty.LIKELY

    def resolve_defaults(self, model: ModelInfo) -> Self:
        stated = model.files.settings("config_sentence_transformers.json")
        similarity = self.similarity or stated.get("similarity_fn_name")
        if similarity not in _SIMILARITIES and retrieval.ROLE in model.annotations:
            raise InputError(f"it ranks by `{similarity}`, which no gate does. Give the `similarity` of your index.")
        if self.prompts and model.items != "text":
            raise InputError(f"`prompts` are for texts, and it takes {model.items}. Remove them.")
        roles = [name for names in retrieval.PROMPTS.values() for name in names]
        if self.prompts and retrieval.ROLE in model.annotations and self.prompts.keys().isdisjoint(roles):
            raise InputError(f"no query or document would get these `prompts`. Name them: {', '.join(roles)}.")
        own = {name: text or "" for name, text in (stated.get("prompts") or {}).items()}
        if not self.prompts.keys().isdisjoint(retrieval.PROMPTS[retrieval.DOCUMENT]):
            # Sentence Transformers saves an empty `document`, which would hide the recipe's `passage`.
            own = {name: text for name, text in own.items() if name not in retrieval.PROMPTS[retrieval.DOCUMENT]}
        found = replace(
            self, similarity=similarity if similarity in _SIMILARITIES else None, prompts=own | self.prompts
        )
        return found._with_output(model)

    def _with_output(self, model: ModelInfo) -> Self:
        if self.output is not None:
            model.check_outputs(self.output)
        output = self.output or next(iter(_vector_outputs(model) or heads.rows(model) or model.output_names))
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

    def read_label(self, sample: Sample) -> dict[str, Any] | None:
        return true if retrieval.ROLE in (true := sample.annotations) else None

    def distance(self, result: Array, reference: Array) -> float:
        return float(np.linalg.norm(result - reference) / (np.linalg.norm(reference) or 1))
