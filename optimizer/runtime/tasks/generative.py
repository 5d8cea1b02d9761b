"""What the tasks that generate share: the tokenizer that turns new tokens into text."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from optimizer.runtime import InputError
from optimizer.runtime.generation import GENERATED
from optimizer.runtime.metrics.next_token import Generated, compare_tokens
from optimizer.runtime.preprocess.text import TOKENIZER, load_tokenizer
from optimizer.runtime.tasks import ModelInfo, Sample, Task

_SPACED = re.compile(r" ([.?!,]|n't|'(?:m|s|ve|re))| (') ")
_OPEN_END = re.compile(r"(?: (?:n'?|'[vr]?)?)+$")


class GenerativeTask(Task):
    generates = True

    tokenizer: Path | None = None
    """The `tokenizer.json` that turns generated tokens into text. The default is the model's own."""
    clean_up_spaces: bool | None = None
    """Drop the space before punctuation and English contractions. The default is the tokenizer's."""

    def resolve_defaults(self, model: ModelInfo) -> Self:
        if model.generation is None:
            raise InputError("it has no cache under the usual names. Take it from `hf://`, without `use_cache: false`.")
        if (found := self.tokenizer or model.tokenizer or model.files.file(TOKENIZER)) is None:
            raise InputError(f"the model comes with no `{TOKENIZER}`. Name one with `tokenizer`.")
        return replace(self, tokenizer=None, files={TOKENIZER: found.read_bytes()})

    @cached_property
    def _detokenizer(self) -> Any:
        return load_tokenizer(self.files)

    def tidy(self, text: str) -> str:
        return _SPACED.sub(r"\1\2", text) if self.clean_up_spaces else text

    def token_named(self, name: str) -> int | None:
        return cast("int | None", self._detokenizer.token_to_id(name))

    def text_of(self, tokens: Iterable[int]) -> str:
        return self.tidy(self._detokenizer.decode([token for token in tokens if token >= 0]))

    def settled_text(self, tokens: Iterable[int]) -> str:
        """Return the text without an end that more tokens may change: part of a character, or a space that may go."""
        text = self._detokenizer.decode(list(tokens)).rstrip("\N{REPLACEMENT CHARACTER}")
        return self.tidy(_OPEN_END.sub("", text)) if self.clean_up_spaces else str(text)

    def decode(self, sample: Sample) -> Generated:
        arrays = {name: sample.output(name) for name in sample.outputs}
        return Generated(self.text_of(arrays[GENERATED].tolist()), arrays)

    def format_result(self, result: Generated) -> str:
        return result.text

    def read_label(self, sample: Sample) -> str | None:
        return sample.annotations.get("text")

    def distance(self, result: Generated, reference: Generated) -> float:
        compared = compare_tokens(self, result, reference)
        return compared["kl"][0] / max(compared["kl"][1], 1) if compared else 0
