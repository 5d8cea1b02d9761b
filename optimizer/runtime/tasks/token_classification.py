"""token-classification: entities in a text, from a tag for each token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from optimizer.runtime import InputError, np
from optimizer.runtime.activations import softmax
from optimizer.runtime.entities import entity_runs
from optimizer.runtime.metrics import Thresholds, f1_agreement_limit, f1_drop_limit, ratio
from optimizer.runtime.preprocess.text import OFFSETS, SEQUENCES, TEXTS, WORDS
from optimizer.runtime.tasks import Certainty, Metric, ModelInfo, Names, Sample, SampleStats, Task, Tolerance

Entity = dict[str, Any]
_STRIDE = 64


@dataclass(frozen=True)
class _Token:
    start: int
    end: int
    word: int
    tag: int
    score: float
    # How many tokens of its window lie on its nearer side.
    context: int


def _spans(entities: Sequence[Entity]) -> set[tuple[int, int, str]]:
    return {(each["start"], each["end"], each["label"]) for each in entities}


def _f1_terms(task: Task, entities: Sequence[Entity], expected: Sequence[Entity]) -> tuple[int, int]:
    ours, theirs = _spans(entities), _spans(expected)
    return 2 * len(ours & theirs), len(ours) + len(theirs)


def _f1_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    shared, both = stats.columns.sum(axis=1)
    if both > 20 and not shared:
        raise InputError(
            "the FP32 model finds none of the data's entities. Check that the data's tags have the model's "
            f"names ({', '.join(stats.task.labels)}), and the order of `classes`."
        )
    return f1_drop_limit(stats, allowed)


class TokenClassification(Task):
    name = "token-classification"
    text_counts = (1,)
    annotations = ("entities",)
    has_classes = True
    metrics = (
        Metric(
            "entity_f1",
            "F1 of entities: both ends and the label must match.",
            _f1_terms,
            ratio,
            _f1_limit,
            against="annotations",
            needs="entities among the data's tags",
        ),
        Metric(
            "entity_agreement",
            "The same against the reference's entities.",
            _f1_terms,
            ratio,
            f1_agreement_limit,
            needs="a text in which the model finds an entity",
        ),
    )

    output: str | None = None
    """The output that holds each token's scores. The default is the first that can."""
    labels: Names = ()
    """The tags, such as `O`, `B-PER` and `I-PER`, from class 0. The default is the model's, or else the data's."""
    aggregation: Literal["first", "simple"] = "first"
    """`first` gives a word its first token's tag. `simple` lets an entity begin or end within a word."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if model.items != "text" or not (outputs := model.sequence_outputs()):
            return Certainty.NO
        if model.architecture:
            return Certainty.SURE if model.architecture.endswith("ForTokenClassification") else Certainty.NO
        if len(model.classes) == model.shape(outputs[0])[-1]:
            return Certainty.SURE
        return Certainty.POSSIBLE if model.annotated else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        outputs = [name for name in model.sequence_outputs() if self.output in (None, name)]
        if model.items != "text" or not outputs:
            raise InputError("it needs a tokenizer, and an output with a row of scores for each token.")
        labels = self.labels or model.files.classes() or tuple(model.classes)
        if len(labels) != (width := model.shape(outputs[0])[-1]):
            raise InputError(f"`{outputs[0]}` has {width} tags, and {len(labels)} are named. List them with `labels`.")
        return replace(self, output=outputs[0], labels=labels)

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        return {"stride": _STRIDE}

    def _window_tokens(self, sample: Sample, row: int) -> Iterator[_Token]:
        probabilities = softmax(sample.outputs[self.output or ""][row].astype(float))
        places = np.flatnonzero(sample.extras[SEQUENCES][row] == 0)
        for place in places:
            start, end = sample.extras[OFFSETS][row, place].tolist()
            word, context = sample.extras[WORDS][row, place], min(place - places[0], places[-1] - place)
            yield _Token(start, end, word, int(probabilities[place].argmax()), probabilities[place].max(), context)

    def _tokens(self, sample: Sample) -> list[_Token]:
        """Return each token from the window in which it has most context. Under `first`, a word is one token."""
        rows = range(sample.rows.start, sample.rows.stop)
        seen = (token for row in rows for token in self._window_tokens(sample, row))
        best = {(token.start, token.end): token for token in sorted(seen, key=lambda token: token.context)}
        tokens: list[_Token] = []
        for _, token in sorted(best.items()):
            if self.aggregation == "first" and tokens and tokens[-1].word == token.word:
                tokens[-1] = replace(tokens[-1], end=token.end)
            else:
                tokens.append(token)
        return tokens

    def decode(self, sample: Sample) -> list[Entity]:
        if OFFSETS not in sample.extras:
            return []
        tokens, text, entities = self._tokens(sample), str(sample.extra(TEXTS)[0]), []
        for run in entity_runs([self.labels[token.tag] for token in tokens]):
            # Some tokenizers count the space before a word as part of it.
            end, score = tokens[run.last].end, np.mean([token.score for token in tokens[run.first : run.last + 1]])
            words = text[tokens[run.first].start : end].lstrip()
            entities.append({"label": run.label, "text": words, "start": end - len(words), "end": end, "score": score})
        return entities

    def read_label(self, sample: Sample) -> list[Entity] | None:
        if "entities" not in sample.annotations:
            return None
        return [{"start": start, "end": end, "label": label} for start, end, label in sample.annotations["entities"]]

    def found_classes(self, result: list[Entity], label: list[Entity] | None) -> list[str]:
        return [name for *_, name in sorted(_spans(result) & _spans(result if label is None else label))]

    def distance(self, result: list[Entity], reference: list[Entity]) -> float:
        shared, both = _f1_terms(self, result, reference)
        return both - shared
