"""speech-recognition: a clip's transcript."""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Self

from optimizer.runtime import InputError
from optimizer.runtime.files import read_text
from optimizer.runtime.metrics.error_rates import CER, TRANSCRIPT_ERROR, WER, count_edits, word_count
from optimizer.runtime.metrics.next_token import NEXT_TOKEN_METRICS, Generated
from optimizer.runtime.tasks import Certainty, Index, ModelInfo, Sample, SampleStats
from optimizer.runtime.tasks.generative import GenerativeTask

_SPACES = ("|", "\N{LOWER ONE EIGHTH BLOCK}")
_BLANKS = ("<pad>", "[PAD]", "<blk>", "<blank>")
_SILENT = re.compile(r"</?s>")
# With so many labelled words, a point of the word error rate is more than a word or two.
_ENOUGH_WORDS = 300


def _read_vocabulary(path: Path) -> tuple[str, ...]:
    try:
        tokens = {int(number): token for token, number in json.loads(read_text(path)).items()}
        return tuple(tokens.get(number, "") for number in range(max(tokens) + 1))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not map tokens to numbers, as a `vocab.json` does ({error}).") from error


def _frames_left_unjudged(stats: SampleStats) -> Collection[str]:
    """Return the output of frames, given enough words: CTC may move a letter by a frame at no cost."""
    return [stats.task.output] if stats.task.output and word_count(stats) >= _ENOUGH_WORDS else []


class SpeechRecognition(GenerativeTask):
    name = "speech-recognition"
    metrics = (*NEXT_TOKEN_METRICS, replace(WER, skip_tensor_gates=_frames_left_unjudged), CER, TRANSCRIPT_ERROR)

    output: str | None = None
    """For CTC: the output that holds each frame's scores. The default is the first that can."""
    vocabulary: tuple[str, ...] | Path = ()
    """For CTC: the tokens from class 0, or a `vocab.json`. The default is the model's own."""
    blank: Index | None = None
    """For CTC: the class that stands for no token. The default is that of `<pad>`, or else 0."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if model.items != "audio" or not model.sequence_outputs():
            return Certainty.NO
        if model.generation:
            return Certainty.SURE
        if model.architecture:
            return Certainty.SURE if model.architecture.endswith("ForCTC") else Certainty.NO
        return Certainty.POSSIBLE

    def resolve_defaults(self, model: ModelInfo) -> Self:
        if model.generation:
            if stray := [key for key in ("blank", "output", "vocabulary") if getattr(self, key) not in (None, ())]:
                raise InputError(f"`{stray[0]}` is for CTC, and this model generates its text. Remove it.")
            return super().resolve_defaults(model)
        if self.tokenizer:
            raise InputError("`tokenizer` is for a model that generates. Give a CTC model's tokens as `vocabulary`.")
        if not (outputs := [name for name in model.sequence_outputs() if self.output in (None, name)]):
            raise InputError("no output has a row of scores for each frame.")
        if not (given := self.vocabulary or model.files.file("vocab.json")):
            raise InputError("the model comes with no `vocab.json`. Name one with `vocabulary`.")
        tokens = _read_vocabulary(given) if isinstance(given, Path) else given
        blank = next((tokens.index(token) for token in _BLANKS if token in tokens), 0)
        return replace(self, output=outputs[0], vocabulary=tokens, blank=blank if self.blank is None else self.blank)

    def decode(self, sample: Sample) -> Generated:
        if not self.vocabulary:
            found = super().decode(sample)
            return Generated(found.text.strip(), found.arrays)
        assert not isinstance(self.vocabulary, Path)
        classes = (number for number, _ in groupby(sample.output(self.output or "").argmax(axis=1).tolist()))
        text = "".join(self.vocabulary[n] for n in classes if n != self.blank and n < len(self.vocabulary))
        words = _SILENT.sub("", text).translate(dict.fromkeys(map(ord, _SPACES), " ")).split()
        return Generated(self.tidy(" ".join(words)), {})

    def distance(self, result: Generated, reference: Generated) -> float:
        wrong, total = count_edits(result, reference, "characters")
        return wrong / max(total, 1)
