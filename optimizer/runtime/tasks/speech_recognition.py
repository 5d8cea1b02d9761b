"""speech-recognition: a recording's transcript."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from optimizer.runtime import InputError
from optimizer.runtime.files import read_text
from optimizer.runtime.metrics.error_rates import CER, TRANSCRIPT_ERROR, WER, count_edits, word_count
from optimizer.runtime.metrics.next_token import NEXT_TOKEN_METRICS, Generated
from optimizer.runtime.preprocess.audio import SPANS
from optimizer.runtime.speech.joining import Frames, Segment, join_frames, join_segments, text_of
from optimizer.runtime.tasks import Certainty, Index, ModelInfo, Sample, SampleStats
from optimizer.runtime.tasks.generative import GenerativeTask

_SPACES = re.compile("[|\N{LOWER ONE EIGHTH BLOCK}\\s]")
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
    language: str | None = None
    """For Whisper: the code or the English name of the language that is spoken. The default is to detect it."""
    task: str | None = None
    """For Whisper: `transcribe`, or `translate` into English."""
    timestamps: bool = False
    """Give the text with its segments and their times."""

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
            if self.timestamps and not model.generation.has_timestamps:
                raise InputError("the model writes no timestamps. Remove `timestamps`.")
            return super().resolve_defaults(model)
        if stray := [key for key in ("language", "task") if getattr(self, key)]:
            raise InputError(f"`{stray[0]}` is for a model that generates, as Whisper does. Remove it.")
        if self.tokenizer:
            raise InputError("`tokenizer` is for a model that generates. Give a CTC model's tokens as `vocabulary`.")
        if not (outputs := [name for name in model.sequence_outputs() if self.output in (None, name)]):
            raise InputError("no output has a row of scores for each frame.")
        if not (given := self.vocabulary or model.files.file("vocab.json")):
            raise InputError("the model comes with no `vocab.json`. Name one with `vocabulary`.")
        tokens = _read_vocabulary(given) if isinstance(given, Path) else given
        blank = next((tokens.index(token) for token in _BLANKS if token in tokens), 0)
        return replace(self, output=outputs[0], vocabulary=tokens, blank=blank if self.blank is None else self.blank)

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        return {"split": True}

    def words(self, windows: Iterable[Frames]) -> Iterator[Segment]:
        """For CTC: yield the words of a recording, given what was heard in its windows."""
        assert not isinstance(self.vocabulary, Path)
        word = None
        for start, end, number in join_frames(windows, self.blank or 0):
            token = _SILENT.sub("", self.vocabulary[number]) if number < len(self.vocabulary) else ""
            for place, part in enumerate(_SPACES.split(token)):
                if place and word:
                    yield word
                    word = None
                if part:
                    word = Segment(word.start, end, word.text + part) if word else Segment(start, end, f" {part}")
        if word:
            yield word

    def decode(self, sample: Sample) -> Generated:
        rows = [replace(sample, rows=slice(row, row + 1)) for row in range(sample.rows.start, sample.rows.stop)]
        spans = sample.extras[SPANS][sample.rows] if SPANS in sample.extras else [(0, 1, 0)]
        if self.vocabulary:
            classes = (row.output(self.output or "").argmax(axis=1) for row in rows)
            frames = (Frames(start, seconds, own) for (start, seconds, _), own in zip(spans, classes, strict=True))
            return Generated(self.tidy(text_of(self.words(frames))).strip(), {})
        heard = [GenerativeTask.decode(self, row) for row in rows]
        windows = ((shared, [Segment(0, 0, each.text)]) for (*_, shared), each in zip(spans, heard, strict=True))
        return Generated(text_of(join_segments(windows)).strip(), heard[0].arrays)

    def distance(self, result: Generated, reference: Generated) -> float:
        wrong, total = count_edits(result, reference, "characters")
        return wrong / max(total, 1)
