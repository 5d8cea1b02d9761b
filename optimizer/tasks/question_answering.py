"""question-answering: the span of a context that answers a question."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveInt

from optimizer.data.tokenizing import OFFSETS, SEQUENCES, TEXTS, WORDS
from optimizer.errors import InputError
from optimizer.options import Names
from optimizer.system.lazy import np
from optimizer.tasks import Averaged, Certainty, Clues, Floor, Limit, Sample, Score, Tally, Task, Tolerance, View
from optimizer.tensors.arrays import Array

Answer = dict[str, Any]
_NO_ANSWER = {"text": "", "start": 0, "end": 0, "score": 0.0}
# What such models are trained with.
_LENGTH, _STRIDE = 384, 128


def _words(text: str) -> list[str]:
    """As SQuAD's own evaluation compares them."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def word_f1(answer: str, wanted: str) -> float:
    ours, theirs = Counter(_words(answer)), Counter(_words(wanted))
    return 2 * (ours & theirs).total() / both if (both := ours.total() + theirs.total()) else 1.0


def _mean(key: str, task: Task, tallies: Sequence[Tally], limit: Limit) -> Averaged:
    if any(key not in tally for tally in tallies):
        raise InputError("there are no answers to compare. Give SQuAD's JSON, or a `label` column that lists them.")
    return Averaged(np.array([tally[key] for tally in tallies]), decisions=key == "exact")


def _span_outputs(model: Clues) -> tuple[str, ...]:
    found = ([tensor.name for tensor in model.outputs if word in tensor.name.lower()] for word in ("start", "end"))
    return tuple(names[0] for names in found if len(names) == 1 and len(model.shape(names[0])) == 2)


def _chances(logits: Array, allowed: Array) -> Array:
    kept = np.where(allowed, logits.astype(float), -np.inf)
    return np.asarray(np.exp(kept - np.logaddexp.reduce(kept)))


class QuestionAnswering(Task):
    name: ClassVar[str] = "question-answering"
    has_classes: ClassVar[bool] = False
    scores: ClassVar[Mapping[str, Score]] = {
        "answer_f1": Score("SQuAD's F1 of words, with the closest true answer.", partial(_mean, "f1"), labelled=True),
        "exact_match": Score("The share of answers that equal a true one.", partial(_mean, "exact"), labelled=True),
        "answer_agreement": Score("F1 of words, with the reference's answer.", partial(_mean, "agreement")),
    }

    outputs: Names = Field((), max_length=2)
    """The outputs that score each token as the answer's start and as its end. The default goes by their names."""
    max_answer_tokens: PositiveInt = 15
    """The longest answer."""
    impossible: bool = False
    """The model may find that there is no answer, as in SQuAD 2. The answer is then an empty text."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        return Certainty.SURE if model.items == "text" and len(_span_outputs(model)) == 2 else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        outputs = self.outputs or _span_outputs(model)
        if model.items != "text" or len({tensor.name for tensor in model.outputs} & set(outputs)) != 2:
            raise InputError("it needs a tokenizer, and two `outputs` that score each token as a start and as an end.")
        if model.raw and not model.paired:
            raise InputError("it reads a question with its context. Name both, as in `column: [question, context]`.")
        return self.model_copy(update={"outputs": outputs})

    def preparation(self, model: Clues) -> dict[str, Any]:
        return {"stride": _STRIDE, "max_length": min(_LENGTH, model.config.get("max_position_embeddings", _LENGTH))}

    def _window(self, sample: Sample, row: int) -> tuple[Answer, float]:
        """Its best answer, and the chance that it has none, which the first token stands for."""
        context = sample.extras[SEQUENCES][row] == 1
        allowed = context | (np.arange(len(context)) == 0)
        starts, ends = (_chances(sample.outputs[name][row], allowed) for name in self.outputs)
        spans = np.tril(np.triu(np.outer(starts * context, ends * context)), self.max_answer_tokens - 1)
        if not context.any():
            return _NO_ANSWER, 1.0
        first, last = np.unravel_index(spans.argmax(), spans.shape)
        # An answer is whole words.
        words, offsets = np.where(context, sample.extras[WORDS][row], -2), sample.extras[OFFSETS][row]
        start, end = int(offsets[words == words[first], 0].min()), int(offsets[words == words[last], 1].max())
        text = str(sample.extra(TEXTS)[1])[start:end].lstrip()
        return {"text": text, "start": end - len(text), "end": end, "score": spans.max()}, starts[0] * ends[0]

    def decode(self, sample: Sample) -> Answer:
        if OFFSETS not in sample.extras:
            return _NO_ANSWER
        if not (sample.extras[SEQUENCES][sample.rows] == 1).any():
            raise InputError("the context is missing. Give a pair: a question, and the text that answers it.")
        answers, nulls = zip(
            *map(partial(self._window, sample), range(sample.rows.start, sample.rows.stop)), strict=True
        )
        best: Answer = max(answers, key=lambda answer: answer["score"])
        return _NO_ANSWER | {"score": min(nulls)} if self.impossible and min(nulls) > best["score"] else best

    def tally(self, result: Answer, reference: Answer, sample: Sample) -> Tally:
        tally = {"agreement": word_f1(result["text"], reference["text"])} if OFFSETS in sample.extras else {}
        if (truth := sample.truth) and "answers" in truth:
            answers = truth["answers"] or [""]
            tally["f1"] = max(word_f1(result["text"], answer) for answer in answers)
            tally["exact"] = float(_words(result["text"]) in map(_words, answers))
        return tally

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """One answer that changes is let pass, since any rounding can tip a near tie."""
        limits: dict[str, Limit] = {}
        if "f1" in tallies[0]:
            limits["answer_f1"] = limits["exact_match"] = Floor(max_drop=max(allowed.drop, 1 / len(tallies)))
        if "agreement" in tallies[0]:
            limits["answer_agreement"] = Floor(min=min(allowed.agreement, 1 - 1 / len(tallies)))
        return limits

    def change(self, tally: Tally) -> float:
        return 1 - float(tally.get("agreement", 1))

    def show(self, result: Answer, sample: Sample) -> View:
        return View(prompt=str(sample.extra(TEXTS)[0]), text=result["text"])
