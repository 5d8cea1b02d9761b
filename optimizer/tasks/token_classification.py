"""token-classification: entities in a text, from a tag for each token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from optimizer.data.corpora import entity_runs
from optimizer.data.tokenizing import OFFSETS, SEQUENCES, TEXTS, WORDS
from optimizer.errors import InputError
from optimizer.options import AnyCase, Names
from optimizer.system.lazy import np
from optimizer.tasks import Certainty, Clues, Floor, Limit, Ratio, Sample, Score, Tally, Task, Tolerance, View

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


def _f1(key: str, task: Task, tallies: Sequence[Tally], limit: Limit) -> Ratio:
    if not any(key in tally and tally[key][1] for tally in tallies):
        raise InputError("there are no entities to compare. Check the data's text and tags.")
    return Ratio(*np.array([tally[key] for tally in tallies], float).T)


def _spans(entities: Sequence[Entity]) -> set[tuple[int, int, str]]:
    return {(entity["start"], entity["end"], entity["label"]) for entity in entities}


def _overlap(ours: set[Any], theirs: set[Any]) -> tuple[int, int]:
    """The two terms of F1."""
    return 2 * len(ours & theirs), len(ours) + len(theirs)


def _tag_outputs(model: Clues) -> list[str]:
    return [t.name for t in model.outputs if "float" in t.dtype and len(model.shape(t.name)) == 3]


class TokenClassification(Task):
    name: ClassVar[str] = "token-classification"
    scores: ClassVar[Mapping[str, Score]] = {
        "entity_f1": Score("F1 of entities: both ends and the label must match.", partial(_f1, "truth"), labelled=True),
        "entity_agreement": Score("The same against the reference's entities.", partial(_f1, "reference")),
    }

    output: str | None = None
    """The output that holds each token's scores. The default is the first that can."""
    labels: Names = ()
    """The tags, such as `O`, `B-PER` and `I-PER`, from class 0. The default is the model's, or else the data's."""
    aggregation: Annotated[Literal["first", "simple"], AnyCase] = "first"
    """`first` gives a word its first token's tag. `simple` lets an entity begin or end within a word."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if model.items != "text" or not (outputs := _tag_outputs(model)):
            return Certainty.NO
        if model.architecture:
            return Certainty.SURE if model.architecture.endswith("ForTokenClassification") else Certainty.NO
        if len(model.classes) == model.shape(outputs[0])[-1]:
            return Certainty.SURE
        return Certainty.POSSIBLE if model.annotated else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        outputs = [name for name in _tag_outputs(model) if self.output in (None, name)]
        if model.items != "text" or not outputs:
            raise InputError("it needs a tokenizer, and an output with a row of scores for each token.")
        labels = self.labels or model.files.classes() or tuple(model.classes)
        if len(labels) != (width := model.shape(outputs[0])[-1]):
            raise InputError(f"`{outputs[0]}` has {width} tags, and {len(labels)} are named. List them with `labels`.")
        return self.model_copy(update={"output": outputs[0], "labels": labels})

    def preparation(self, model: Clues) -> dict[str, Any]:
        return {"stride": _STRIDE}

    def _window(self, sample: Sample, row: int) -> Iterator[_Token]:
        logits = sample.outputs[self.output or ""][row].astype(float)
        chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
        places = np.flatnonzero(sample.extras[SEQUENCES][row] == 0)
        for place in places:
            start, end = sample.extras[OFFSETS][row, place].tolist()
            word, context = sample.extras[WORDS][row, place], min(place - places[0], places[-1] - place)
            yield _Token(start, end, word, int(chances[place].argmax()), chances[place].max(), context)

    def _tokens(self, sample: Sample) -> list[_Token]:
        """Each from the window in which it has most context. Under `first`, a word is one token."""
        seen = (token for row in range(sample.rows.start, sample.rows.stop) for token in self._window(sample, row))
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

    def tally(self, result: list[Entity], reference: list[Entity], sample: Sample) -> Tally:
        tally = {"reference": _overlap(_spans(result), _spans(reference))}
        if truth := sample.truth:
            tally["truth"] = _overlap(_spans(result), set(map(tuple, truth.get("entities", ()))))
        return tally

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """One entity that changes is let pass, since any rounding can tip a near tie."""
        limits: dict[str, Limit] = {}
        if both := sum(int(tally["truth"][1]) for tally in tallies if "truth" in tally):
            if both > 20 and not any(tally["truth"][0] for tally in tallies):
                raise InputError(
                    "the FP32 model finds none of the data's entities. Check that the data's tags have the model's "
                    f"names ({', '.join(self.labels)}), and the order of `classes`."
                )
            limits["entity_f1"] = Floor(max_drop=min(max(allowed.drop, 2 / both), 1))
        if found := sum(int(tally["reference"][1]) for tally in tallies):
            limits["entity_agreement"] = Floor(min=min(allowed.agreement, 1 - 2 / found))
        return limits

    def change(self, tally: Tally) -> float:
        return float(tally["reference"][1] - tally["reference"][0])

    def show(self, result: list[Entity], sample: Sample) -> View:
        spans = [{key: entity[key] for key in ("start", "end", "label")} for entity in result]
        return View(text=str(sample.extra(TEXTS)[0]), spans=spans)
