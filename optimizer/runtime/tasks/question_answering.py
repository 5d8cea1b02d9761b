"""question-answering: the span of a context that answers a question."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from optimizer.runtime import InputError, np
from optimizer.runtime.activations import softmax
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance
from optimizer.runtime.preprocess import TOKEN_MASK
from optimizer.runtime.preprocess.text import OFFSETS, SEQUENCES, TEXTS, WORDS
from optimizer.runtime.tasks import Certainty, Count, ModelInfo, Names, Sample, Task

Answer = dict[str, Any]
_NO_ANSWER = {"text": "", "start": 0, "end": 0, "score": 0.0}
# The result for tokens that came as arrays, with no text to find an answer in.
_UNREAD = dict(_NO_ANSWER)
# What such models are trained with.
_LENGTH, _STRIDE = 384, 128


def _words(text: str) -> list[str]:
    """Return its words as SQuAD's own evaluation compares them."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def word_f1(answer: str, wanted: str) -> float:
    ours, theirs = Counter(_words(answer)), Counter(_words(wanted))
    return 2 * (ours & theirs).total() / both if (both := ours.total() + theirs.total()) else 1.0


def _best_f1(task: Task, answer: Answer, true_answers: Sequence[str]) -> float:
    return max(word_f1(answer["text"], text) for text in true_answers)


def _is_exact(task: Task, answer: Answer, true_answers: Sequence[str]) -> bool:
    return _words(answer["text"]) in map(_words, true_answers)


def _agreement(task: Task, answer: Answer, reference: Answer) -> float | None:
    return None if answer is _UNREAD else word_f1(answer["text"], reference["text"])


def _drop_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets one answer change, since any rounding can tip a near tie."""
    return {"max_drop": max(allowed.drop, 1 / len(stats.values))}


def _agreement_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    return {"min": min(allowed.agreement, 1 - 1 / len(stats.values))}


def _span_outputs(model: ModelInfo) -> tuple[str, ...]:
    found = ([name for name in model.output_names if word in name.lower()] for word in ("start", "end"))
    return tuple(names[0] for names in found if len(names) == 1 and len(model.shape(names[0])) == 2)


_against_answers = partial(
    Metric,
    default=_drop_limit,
    against="annotations",
    needs="true answers, from SQuAD's JSON or a `label` column that lists them",
)


class QuestionAnswering(Task):
    name = "question-answering"
    annotations = ("answers",)
    metrics = (
        _against_answers("answer_f1", "SQuAD's F1 of words, with the closest true answer.", _best_f1),
        _against_answers("exact_match", "The share of answers that equal a true one.", _is_exact),
        Metric(
            "answer_agreement",
            "F1 of words, with the reference's answer.",
            _agreement,
            default=_agreement_limit,
            needs="a `text` data set",
        ),
    )

    outputs: Names = ()
    """The outputs that score each token as the answer's start and as its end. The default goes by their names."""
    max_answer_tokens: Count = 15
    """The longest answer."""
    impossible: bool = False
    """The model may find that there is no answer, as in SQuAD 2. The answer is then an empty text."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        return Certainty.SURE if model.items == "text" and len(_span_outputs(model)) == 2 else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        outputs = self.outputs or _span_outputs(model)
        if model.items != "text" or not len(outputs) == len(set(model.output_names) & set(outputs)) == 2:
            raise InputError("it needs a tokenizer, and two `outputs` that score each token as a start and as an end.")
        if model.raw and not model.paired:
            raise InputError("it reads a question with its context. Name both, as in `column: [question, context]`.")
        return replace(self, outputs=outputs)

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        return {"stride": _STRIDE, "max_length": _LENGTH}

    def _best_in_window(self, sample: Sample, row: int) -> tuple[Answer, float]:
        """Return a window's best answer, and the chance that it has none, which the first token stands for."""
        context = sample.extras[SEQUENCES][row] == 1
        null = sample.extras[TOKEN_MASK][row].argmax() if TOKEN_MASK in sample.extras else 0
        allowed = context | (np.arange(len(context)) == null)
        scores = (sample.outputs[name][row].astype(float) for name in self.outputs)
        starts, ends = (softmax(np.where(allowed, each, -np.inf)) for each in scores)
        spans = np.tril(np.triu(np.outer(starts * context, ends * context)), self.max_answer_tokens - 1)
        if not context.any():
            return _NO_ANSWER, 1.0
        first, last = np.unravel_index(spans.argmax(), spans.shape)
        # An answer is whole words.
        words, offsets = np.where(context, sample.extras[WORDS][row], -2), sample.extras[OFFSETS][row]
        start, end = int(offsets[words == words[first], 0].min()), int(offsets[words == words[last], 1].max())
        text = str(sample.extra(TEXTS)[1])[start:end].lstrip()
        return {"text": text, "start": end - len(text), "end": end, "score": spans.max()}, starts[null] * ends[null]

    def decode(self, sample: Sample) -> Answer:
        if OFFSETS not in sample.extras:
            return _UNREAD
        if not (sample.extras[SEQUENCES][sample.rows] == 1).any():
            raise InputError("the context is missing. Give a pair: a question, and the text that answers it.")
        rows = range(sample.rows.start, sample.rows.stop)
        answers, nulls = zip(*(self._best_in_window(sample, row) for row in rows), strict=True)
        best: Answer = max(answers, key=lambda answer: answer["score"])
        return _NO_ANSWER | {"score": min(nulls)} if self.impossible and min(nulls) > best["score"] else best

    def read_label(self, sample: Sample) -> Sequence[str] | None:
        return sample.annotations["answers"] or [""] if "answers" in sample.annotations else None

    def distance(self, result: Answer, reference: Answer) -> float:
        return 1 - word_f1(result["text"], reference["text"])
