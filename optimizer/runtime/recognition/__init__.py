"""What a task is told of a model and its data, in order to recognise it and to resolve its own settings."""

import ast
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from optimizer.runtime import Array, Feed, InputError, Signature, suggest
from optimizer.runtime.generation import GenerationConfig


class Certainty(IntEnum):
    NO = 0
    # It is named as a choice.
    POSSIBLE = 1
    # It is taken if no other task is as likely, and a warning names the other choices.
    LIKELY = 2
    SURE = 3


class Reading(NamedTuple):
    """Settings of a task under which the model's outputs make sense."""

    settings: dict[str, Any]
    # The outputs themselves favour it. Only labels can choose any other.
    likely: bool


def _literal(metadata: Mapping[str, str], key: str) -> Any:
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (ValueError, SyntaxError):
        return None


def metadata_classes(metadata: Mapping[str, str]) -> tuple[str, ...]:
    if isinstance(names := _literal(metadata, "names"), dict):
        return tuple(str(names.get(number, names.get(str(number), number))) for number in range(len(names)))
    return tuple(map(str, names)) if isinstance(names, list) else ()


class ModelFolder(Protocol):
    """The files that come with a model, on this host or on a hub."""

    def file(self, name: str) -> Path | None: ...

    def settings(self, name: str) -> dict[str, Any]:
        """Return the JSON or YAML file of this name, or an empty dict if there is none."""

    def classes(self) -> tuple[str, ...]:
        """Return the class names that they state, from class 0."""


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a model and its data."""

    inputs: Signature
    outputs: Signature
    # The ONNX file's own metadata, and the type of the operator that gives each output.
    metadata: Mapping[str, str]
    last_operators: Mapping[str, str]
    files: ModelFolder
    # The `kind` of the raw items' preprocessor: "images", "audio", "text" or "arrays".
    items: str
    # Some of the data's labels, the class names that it has, and whether it has annotations and groups.
    labels: Array | None
    classes: Sequence[str]
    annotated: bool
    grouped: bool
    # Runs the model on seeded inputs. It gives no outputs if the model takes none of those tried.
    run_trial: Callable[[], Feed]
    # The names that the data's annotations give their classes, by their own ids.
    categories: Mapping[int, str] = field(default_factory=dict)
    # Whether the data is raw items, and whether each is a pair of texts.
    raw: bool = True
    paired: bool = False
    generation: GenerationConfig | None = None
    # The `tokenizer.json` that the data names.
    tokenizer: Path | None = None
    # Whether it has an operator, such as NonZero, whose output's size depends on the data.
    data_dependent: bool = False
    # The keys of the data's annotations: "rows" of boxes, "mask", "entities", "answers", "text" or "role".
    annotations: Collection[str] = ()
    # Runs the model on a batch, or gives nothing if it refuses that.
    run: Callable[[Feed], Feed] = lambda feed: {}
    # Whether its images are lines of text, which an earlier stage has cut out.
    lines: bool = False

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.files.settings("config.json")

    @cached_property
    def trial(self) -> Feed:
        return self.run_trial()

    @property
    def architecture(self) -> str:
        """The Transformers class that its config names, or an empty text."""
        return str(next(iter(self.config.get("architectures") or ()), ""))

    def literal(self, key: str) -> Any:
        """Return a value of the ONNX file's metadata, where Ultralytics writes Python's literals."""
        return _literal(self.metadata, key)

    @property
    def own_classes(self) -> tuple[str, ...]:
        """The class names in its metadata, or else in its files."""
        return metadata_classes(self.metadata) or self.files.classes()

    @property
    def paddle_postprocess(self) -> dict[str, Any]:
        """What PaddlePaddle's `inference.yml` says of how the outputs are read."""
        return self.files.settings("inference.yml").get("PostProcess") or {}

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.outputs)

    def check_outputs(self, *names: str) -> None:
        if unknown := [name for name in names if name not in self.output_names]:
            raise InputError(f"there is no output `{unknown[0]}`. {suggest(unknown[0], self.output_names)}")

    def shape(self, name: str) -> tuple[int | str, ...]:
        """Return an output's shape: as it was in a trial, where the graph leaves more than its first axis open."""
        stated = next(tensor.shape for tensor in self.outputs if tensor.name == name)
        if (stated is None or any(isinstance(size, str) for size in stated[1:])) and name in self.trial:
            return self.trial[name].shape
        return stated or ()

    def sequence_outputs(self) -> list[str]:
        """Return the float outputs of three axes, which may have a row of scores for each token or frame."""
        return [t.name for t in self.outputs if "float" in t.dtype and len(self.shape(t.name)) == 3]
