"""text-to-text: an encoder reads a text, and a decoder writes another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from optimizer.errors import InputError
from optimizer.tasks import Certainty, Clues, Limit, Sample, Score, Tally, Tolerance, generating, transcripts
from optimizer.tasks.generating import Generated, Generating


class TextToText(Generating):
    name: ClassVar[str] = "text-to-text"
    scores: ClassVar[Mapping[str, Score]] = generating.SCORES | transcripts.SCORES

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        encodes = model.generation is not None and model.generation.start is not None
        return Certainty.SURE if encodes and model.items == "text" else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        if model.generation and model.generation.start is None:
            raise InputError("it has no encoder, so its task is `text-generation`.")
        return self.with_tokenizer(model)

    def tally(self, result: Generated, reference: Generated, sample: Sample) -> Tally:
        texts = transcripts.tally(result.text, reference.text, (sample.truth or {}).get("text"))
        return {**super().tally(result, reference, sample), **texts}

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """A text may be worded in many right ways, so only its errors against the targets count."""
        errors = {name: limit for name, limit in transcripts.limits(tallies, allowed).items() if name == "wer"}
        return super().limits(tallies, allowed, labelled=labelled) | errors
