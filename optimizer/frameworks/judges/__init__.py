"""Each library as the judge of its own models. A module here has `load(Case) -> Judge`.

A judge shows what its library makes of a raw item, at that library's own settings but for those that the recipe states.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from optimizer.frameworks import ExportRequest, ModelSource
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.sentence_transformers import is_cross_encoder
from optimizer.frameworks.stated.tokenizer import NO_LIMIT, RESERVED_POSITIONS
from optimizer.frameworks.stated.ultralytics import exported_by_ultralytics
from optimizer.runtime import Feed
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.processor import Processor


@dataclass(frozen=True)
class Case:
    request: ExportRequest
    # The recipe's names for the model and for its tokenizer.
    files: ModelFiles
    tokenizer: ModelFiles
    # Ours, and the keys of its preprocessor and of its task that the recipe states.
    processor: Processor
    stated: Collection[str]
    task_stated: Collection[str]
    # The ONNX file's.
    metadata: Mapping[str, str]
    # The one length of text that the engine takes, if it has one.
    length: int | None = None
    # For a model that generates: how many tokens.
    new_tokens: int | None = None

    @property
    def has_module(self) -> bool:
        """Whether the source is the library's own module, and not a graph that was exported elsewhere."""
        return self.request.source.framework != "onnx_file"

    def text_limit(self, own: int) -> int:
        """Return the length at which a library is to cut a text. `own` is its tokenizer's limit."""
        ours, positions = self.processor.preprocessor, self.files.positions()
        assert isinstance(ours, TextPreprocessor) and ours.max_length
        # A limit that the model cannot hold is none. Then the library would fail on a long text, and ours is judged.
        unusable = own >= NO_LIMIT or (positions is not None and positions < own + RESERVED_POSITIONS)
        chosen = "max_length" in self.stated or ours.stride is not None or self.request.generates
        return self.length or (ours.max_length if unusable or chosen else own)

    def apply_sides(self, tokenizer: Any) -> None:
        for key, name in (("cut_side", "truncation_side"), ("pad_side", "padding_side")):
            if key in self.stated:
                setattr(tokenizer, name, getattr(self.processor.preprocessor, key))
        if getattr(self.processor.preprocessor, "stride", None) is not None:
            # A text is then read in windows, and the first is compared.
            tokenizer.truncation_side = "right"


@dataclass(frozen=True)
class Judge:
    # From an item to the model's inputs for it alone, by the library's names. An image is upright and in RGB.
    prepare: Callable[[Any], Feed]
    # From an item, and those inputs with our pixels in them, to what `Task.decode` should give. None for an item of
    # which the library has no clear result, and in place of the function if it has none for this task.
    result: Callable[[Any, Feed], Any] | None = None
    # Ours, with any settings in which the library has no say set to the library's way.
    processor: Processor | None = None
    labels: Sequence[str] = ()


def libraries(source: ModelSource, files: ModelFiles) -> list[str]:
    """Return the distributions that may be the model's own. An ONNX file's metadata has to confirm Ultralytics."""
    if source.framework == "timm_hub":
        return ["timm"]
    if source.framework == "paddle":
        return ["paddleocr"] if files.file("inference.yml") else []
    if source.framework not in ("huggingface", "sentence_modules", "onnx_file"):
        return []
    if source.framework != "onnx_file" and (files.modules or is_cross_encoder(files)):
        return ["sentence-transformers", "transformers"]
    described = files.file("config.json") or files.file("preprocessor_config.json")
    return ["transformers"] if described else ["ultralytics"]


def choose(case: Case) -> str | None:
    """Return the distribution that the model came from."""
    if exported_by_ultralytics(case.metadata):
        return "ultralytics"
    found = [name for name in libraries(case.request.source, case.files) if name != "ultralytics"]
    options = case.request.options
    reshaped = options.pooling == "none" or options.outputs or options.architecture or case.request.tower
    return next(iter(found[-1:] if reshaped else found), None)


def load(library: str, case: Case) -> Judge:
    """Raises whatever the library does for files that it cannot load."""
    judge: Judge = import_module(f"{__name__}.{library.replace('-', '_')}").load(case)
    return judge
