"""What a task is. One is a subclass of `Task`, registered under the entry-point group `optimizer.tasks`.

Its fields are the keys of `task:` in a recipe, and its settings in a release. Its methods are called in this order:

    recognise(model) -> Certainty         is the model one of these?
    fitted(model) -> Task                 the settings that the recipe left out
    preparation(model) -> dict            how raw items are prepared, where nothing else says
    decode(sample) -> result              in terms of the raw item: its pixels, or its characters
    predicted(result) -> JSON             what `predict` gives
    tally(result, reference, sample)      the little that is kept of a sample, which each of `scores` adds up
    limits(tallies, allowed) -> dict      the default gates
    change(tally), show(result, sample)   for the report's samples that changed most

With `folded`, `append_to` and `final_outputs`, the pass `fold` can move its decoding into an engine.

Planning imports a task's module, so it imports numpy from `optimizer.system.lazy`, and other libraries where it uses
them.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from optimizer.data.base import TRUTH
from optimizer.data.preparation import ITEMS
from optimizer.errors import InputError, suggest
from optimizer.metrics.limits import Floor, Limit
from optimizer.options import Options
from optimizer.storage.records import Record
from optimizer.system import plugins
from optimizer.tensors.arrays import Array, Feed

if TYPE_CHECKING:
    from calibration.rewrites.ends import Ends
    from optimizer.frameworks.companions import Companions
    from optimizer.metrics.measures import Measure
    from optimizer.metrics.tolerances import Tolerance
    from optimizer.tensors.generation import Generation
    from optimizer.tensors.signature import Signature

# Numbers, texts or small arrays by name. Each is read back as an array, of no axes for a number or a text.
Tally = Mapping[str, Any]


class Certainty(IntEnum):
    NO = 0
    # It is named as a choice.
    POSSIBLE = 1
    # It is taken if no other task is as likely, and a warning names the other choices.
    LIKELY = 2
    SURE = 3


@dataclass(frozen=True)
class Clues:
    """What is known of a model and its data."""

    inputs: Signature
    outputs: Signature
    # The ONNX file's own metadata, and the type of the operator that gives each output.
    metadata: Mapping[str, str]
    last_operators: Mapping[str, str]
    files: Companions
    # The `kind` of the raw items' preparation.
    items: str
    # Some of the data's labels, the class names that it has, and whether it has a `TRUTH` and groups.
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
    generation: Generation | None = None
    # The `tokenizer.json` that the data names.
    tokenizer: Path | None = None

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

    def shape(self, name: str) -> tuple[int | str, ...]:
        """An output's shape. Where the graph leaves more than its first axis open, the shape that it had in a trial."""
        stated = next(tensor.shape for tensor in self.outputs if tensor.name == name)
        if (stated is None or any(isinstance(size, str) for size in stated[1:])) and name in self.trial:
            return self.trial[name].shape
        return stated or ()


@dataclass(frozen=True)
class Sample:
    """One item of a batch. It has one row there, or one for each window of a long text."""

    # Of the whole batch.
    outputs: Feed
    extras: Feed
    labels: Array | None
    rows: slice
    # How many rows the batch has.
    size: int = 1

    def output(self, name: str) -> Array:
        """Of its first row, as for `extra`."""
        found: Array = self.outputs[name][self.rows.start]
        return found

    def extra(self, name: str) -> Any:
        return self.extras[name][self.rows.start]

    @property
    def label(self) -> Any:
        return None if self.labels is None else self.labels[self.rows.start]

    @property
    def truth(self) -> Any:
        """Its annotations, such as boxes or a transcript. None if the data has none."""
        return json.loads(self.extra(TRUTH)) if TRUTH in self.extras else None


def samples(outputs: Feed, extras: Feed, labels: Array | None, size: int) -> Iterator[Sample]:
    """The items of a batch of `size` rows."""
    start = 0
    for _, rows in groupby(extras.get(ITEMS, range(size))):
        end = start + len(list(rows))
        yield Sample(outputs, extras, labels, slice(start, end), size)
        start = end


class View(Record):
    """A result as the report draws it."""

    text: str = ""
    # What the model was asked, where `text` does not hold that.
    prompt: str = ""
    # In `text`, each with its `start`, `end` and `label`.
    spans: list[dict[str, Any]] = []
    # In the pixels of the sample's image, each with its `box`, `label` and `score`.
    boxes: list[dict[str, Any]] = []
    # A small PNG in base64, to lay over the whole image. It is clear where there is nothing.
    mask: str | None = None


@dataclass(frozen=True)
class Score:
    """A metric that `parity` can gate by name."""

    # For the reference.
    meaning: str
    # It gets the task, every sample's tally and the limit.
    measure: Callable[[Any, Sequence[Tally], Any], Measure]
    # `Floor`, `ErrorRate` or `Ceiling`, or a subclass with more options.
    limit: type[Limit] = Floor
    # It is against the data's labels. Otherwise it is against the reference's results.
    labelled: bool = False


class Task(Options):
    # This one is the task `none`, which leaves outputs as they are.

    name: ClassVar[str] = "none"
    scores: ClassVar[Mapping[str, Score]] = {}
    # Whether whole-number labels may be classes of an output, which `top1` then judges by default.
    has_classes: ClassVar[bool] = True
    # Whether naming it has a model that can generate exported with its cache.
    generates: ClassVar[bool] = False
    # How many samples are tallied, where tallies are large. The gates on tensors see them all.
    most_tallies: ClassVar[int | None] = None

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        return Certainty.NO

    def fitted(self, model: Clues) -> Self:
        """With every setting decided. Raises InputError if the model's outputs are not ones that it can decode."""
        return self

    def preparation(self, model: Clues) -> dict[str, Any]:
        """Options for the preparation that `model.items` names. The recipe's and the model's own come first."""
        return {}

    def decode(self, sample: Sample) -> Any:
        size = sample.rows.stop
        return {name: a[sample.rows.start] if a.ndim and len(a) >= size else a for name, a in sample.outputs.items()}

    def predicted(self, result: Any) -> Any:
        """As plain JSON values. Arrays and NumPy's numbers in it are converted for it."""
        return result

    @property
    def judges(self) -> bool:
        """Whether results are to be tallied. If not, the gates on tensors say all that there is to say."""
        return bool(self.scores)

    def tally(self, result: Any, reference: Any, sample: Sample) -> Tally:
        """It is called for the engine's result, and again with the reference's in its place."""
        return {}

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        """By metric. `tallies` are the reference's own. Leave out what they hold too little to judge."""
        return {}

    def judged_alone(self, tallies: Sequence[Tally]) -> Collection[str]:
        """Outputs whose values may well differ where the results do not, so that they get no default tensor gates."""
        return ()

    def change(self, tally: Tally) -> float:
        """How far a result is from the reference's. It is 0 for the same."""
        return 0.0

    def show(self, result: Any, sample: Sample) -> View:
        return View(text=str(result))

    def folded(self) -> Self:
        """The task of an engine that has `append_to`'s nodes. Raises InputError if there is nothing to append."""
        raise InputError(f"the task `{self.name}` has no decoding that a graph can hold. Set `postprocess: false`.")

    def for_deepstream(self, size: tuple[int, int]) -> Self:
        """With settings under which its folded decoding suits nvinfer's parsers. `size` is the input's."""
        return self

    def append_to(self, ends: Ends) -> None:
        """Add the decoding to the model, whose outputs then are what `final_outputs` makes of them."""
        raise NotImplementedError

    def final_outputs(self, outputs: Feed) -> Feed:
        """What `append_to`'s nodes should compute, by NumPy, for the gates to hold the engine against."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name} | self.model_dump(mode="json")

    def store(self, folder: Path) -> dict[str, Any]:
        """Write the files that it needs into `folder`, and return the rest of its settings as JSON."""
        return self.to_json()

    def restored(self, folder: Path) -> Self:
        """With the files that `store` wrote."""
        return self


def task_names() -> list[str]:
    return plugins.names(plugins.TASKS)


def task_named(name: str) -> type[Task]:
    if name not in task_names():
        raise InputError(f"`{name}` is not a task. {suggest(name, task_names())}")
    found: type[Task] = plugins.load(plugins.TASKS, name)
    return found


def task_from(stored: Mapping[str, Any]) -> Task:
    """The reverse of `Task.to_json`."""
    settings = {key: value for key, value in stored.items() if key != "name"}
    return task_named(stored["name"]).model_validate(settings, context={"inert": True})
