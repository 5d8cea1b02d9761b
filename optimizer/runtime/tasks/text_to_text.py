"""text-to-text: an encoder reads a text, and a decoder writes another."""

from dataclasses import replace
from typing import Self

from optimizer.runtime import InputError
from optimizer.runtime.metrics.error_rates import CER, TRANSCRIPT_ERROR, WER
from optimizer.runtime.metrics.next_token import NEXT_TOKEN_METRICS
from optimizer.runtime.recognition import Certainty, ModelInfo
from optimizer.runtime.tasks.generative import GenerativeTask


class TextToText(GenerativeTask):
    name = "text-to-text"
    # A text may be worded in many right ways, so by default only its wrong words against the targets count.
    metrics = (*NEXT_TOKEN_METRICS, WER, replace(CER, default=None), replace(TRANSCRIPT_ERROR, default=None))

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        encodes = model.generation is not None and model.generation.start is not None
        return Certainty.SURE if encodes and model.items == "text" else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        if model.generation and model.generation.start is None:
            raise InputError("it has no encoder, so its task is `text-generation`.")
        return super().resolve_defaults(model)
