"""text-generation: a decoder continues a text."""

from typing import Any, Self

from optimizer.runtime import InputError
from optimizer.runtime.metrics.next_token import NEXT_TOKEN_METRICS
from optimizer.runtime.recognition import Certainty, ModelInfo
from optimizer.runtime.tasks.generative import GenerativeTask


class TextGeneration(GenerativeTask):
    name = "text-generation"
    text_counts = (1,)
    metrics = NEXT_TOKEN_METRICS

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        return Certainty.SURE if model.generation and model.generation.start is None else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        if model.generation and model.generation.start is not None:
            raise InputError("it has an encoder, so its task is `text-to-text` or `speech-recognition`.")
        return super().resolve_defaults(model)

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        return {"max_length": min(model.generation.context, 512)} if model.generation else {}
