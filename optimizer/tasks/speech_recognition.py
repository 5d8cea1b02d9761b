"""speech-recognition: a clip's transcript."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import ClassVar, Self

from pydantic import NonNegativeInt

from optimizer.errors import InputError
from optimizer.options import InputPath
from optimizer.storage.files import read_text
from optimizer.tasks import Certainty, Clues, Limit, Sample, Score, Tally, Tolerance, generating, transcripts
from optimizer.tasks.generating import Generated, Generating

_SPACES = ("|", "\N{LOWER ONE EIGHTH BLOCK}")
_BLANKS = ("<pad>", "[PAD]", "<blk>", "<blank>")
_SILENT = re.compile(r"</?s>")
# With so many labelled words, a point of the word error rate is more than a word or two.
_ENOUGH_WORDS = 300


def _listed(path: Path) -> tuple[str, ...]:
    try:
        tokens = {int(number): token for token, number in json.loads(read_text(path)).items()}
        return tuple(tokens.get(number, "") for number in range(max(tokens) + 1))
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} does not map tokens to numbers, as a `vocab.json` does ({error}).") from error


def _frame_outputs(model: Clues) -> list[str]:
    return [t.name for t in model.outputs if "float" in t.dtype and len(model.shape(t.name)) == 3]


class SpeechRecognition(Generating):
    name: ClassVar[str] = "speech-recognition"
    scores: ClassVar[Mapping[str, Score]] = generating.SCORES | transcripts.SCORES

    output: str | None = None
    """For CTC: the output that holds each frame's scores. The default is the first that can."""
    vocabulary: tuple[str, ...] | InputPath = ()
    """For CTC: the tokens from class 0, or a `vocab.json`. The default is the model's own."""
    blank: NonNegativeInt | None = None
    """For CTC: the class that stands for no token. The default is that of `<pad>`, or else 0."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if model.items != "audio" or not _frame_outputs(model):
            return Certainty.NO
        if model.generation:
            return Certainty.SURE
        if model.architecture:
            return Certainty.SURE if model.architecture.endswith("ForCTC") else Certainty.NO
        return Certainty.POSSIBLE

    def fitted(self, model: Clues) -> Self:
        if model.generation:
            if stray := sorted(self.model_fields_set & {"output", "vocabulary", "blank"}):
                raise InputError(f"`{stray[0]}` is for CTC, and this model generates its text. Remove it.")
            return self.with_tokenizer(model)
        if not (outputs := [name for name in _frame_outputs(model) if self.output in (None, name)]):
            raise InputError("no output has a row of scores for each frame.")
        if not (given := self.vocabulary or model.files.file("vocab.json")):
            raise InputError("the model comes with no `vocab.json`. Name one with `vocabulary`.")
        tokens = _listed(given) if isinstance(given, Path) else given
        blank = next((tokens.index(token) for token in _BLANKS if token in tokens), 0)
        update = {"output": outputs[0], "vocabulary": tokens, "blank": blank if self.blank is None else self.blank}
        return self.model_copy(update=update)

    def decode(self, sample: Sample) -> Generated:
        if not self.vocabulary:
            found = super().decode(sample)
            return Generated(found.text.strip(), found.seen)
        assert not isinstance(self.vocabulary, Path)
        classes = (number for number, _ in groupby(sample.output(self.output or "").argmax(axis=1).tolist()))
        text = "".join(self.vocabulary[n] for n in classes if n != self.blank and n < len(self.vocabulary))
        return Generated(" ".join(_SILENT.sub("", text).translate(dict.fromkeys(map(ord, _SPACES), " ")).split()), {})

    def tally(self, result: Generated, reference: Generated, sample: Sample) -> Tally:
        texts = transcripts.tally(result.text, reference.text, (sample.truth or {}).get("text"))
        return {**super().tally(result, reference, sample), **texts}

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        return super().limits(tallies, allowed, labelled=labelled) | transcripts.limits(tallies, allowed)

    def judged_alone(self, tallies: Sequence[Tally]) -> Collection[str]:
        """CTC may write a letter a frame earlier or later, which changes two frames' scores and no transcript."""
        if self.output and transcripts.total(tallies, "words") >= _ENOUGH_WORDS:
            return (self.output,)
        return super().judged_alone(tallies)

    def change(self, tally: Tally) -> float:
        return transcripts.change(tally)
