"""What the tasks that generate share: the tokenizer that turns new tokens into text."""

import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from optimizer.runtime import InputError
from optimizer.runtime.generation import GENERATED
from optimizer.runtime.metrics.next_token import Generated, compare_tokens
from optimizer.runtime.preprocess.text import TOKENIZER, load_tokenizer
from optimizer.runtime.tasks import ModelInfo, Sample, Task

_SPACED = re.compile(r" ([.?!,]|n't|'(?:m|s|ve|re))| (') ")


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

    def decode(self, sample: Sample) -> Generated:
        arrays = {name: sample.output(name) for name in sample.outputs}
        tokens = [token for token in arrays[GENERATED].tolist() if token >= 0]
        return Generated(self.tidy(self._detokenizer.decode(tokens)), arrays)

    def format_result(self, result: Generated) -> str:
        return result.text

    def read_label(self, sample: Sample) -> str | None:
        return sample.annotations.get("text")

    def distance(self, result: Generated, reference: Generated) -> float:
        compared = compare_tokens(self, result, reference)
        return compared["kl"][0] / max(compared["kl"][1], 1) if compared else 0
