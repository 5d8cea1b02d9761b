"""text-generation: a decoder continues a text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from optimizer.errors import InputError
from optimizer.tasks import Certainty, Clues, Score
from optimizer.tasks.generating import SCORES, Generating


class TextGeneration(Generating):
    name: ClassVar[str] = "text-generation"
    scores: ClassVar[Mapping[str, Score]] = SCORES

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        return Certainty.SURE if model.generation and model.generation.start is None else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        if model.generation and model.generation.start is not None:
            raise InputError("it has an encoder, so its task is `text-to-text` or `speech-recognition`.")
        return self.with_tokenizer(model)

    def preparation(self, model: Clues) -> dict[str, Any]:
        return {"max_length": min(model.generation.context, 512)} if model.generation else {}
