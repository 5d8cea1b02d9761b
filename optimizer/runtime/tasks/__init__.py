"""One file a task, and all that such a file needs. `docs/writing-a-task.md` shows how to add one."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, ClassVar, Self

from optimizer.runtime import Array, Feed, InputError, SetupError, np, plugins, suggest
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance, mean, ratio
from optimizer.runtime.metrics.measures import Mean, Measure, NanMean, Pooled, Ratio
from optimizer.runtime.packages import Package
from optimizer.runtime.preprocess import ANNOTATIONS, ITEMS
from optimizer.runtime.recognition import Certainty, ModelInfo, Reading
from optimizer.runtime.settings import NOT_A_SETTING, Count, Index, Names, Settings, Share

__all__ = ["Certainty", "Count", "Index", "ModelInfo", "Names", "Reading", "Sample", "Settings", "Share", "Task"]
# For its metrics.
__all__ += ["Mean", "Measure", "Metric", "NanMean", "Pooled", "Ratio", "SampleStats", "Thresholds", "Tolerance"]
__all__ += ["mean", "ratio"]


@dataclass(frozen=True, slots=True)
class Sample:
    """One item of a batch. It has one row there, or one for each window of a long text."""

    # Of the whole batch.
    outputs: Mapping[str, Any]
    extras: Feed
    labels: Array | None
    rows: slice
    # How many rows the batch has.
    size: int = 1

    def output(self, name: str) -> Array:
        """Return its row of an output. Alone in its batch, it also has the whole of one that has no batch axis."""
        array = self.outputs[name]
        if isinstance(array, list) or array.shape[:1] == (self.size,):
            return np.asarray(array[self.rows.start])
        return self.whole_output(name)

    def whole_output(self, name: str) -> Array:
        """Return an output that has no batch axis. `predict` runs items one by one where this raises."""
        if self.size > 1:
            raise InputError(f"`{name}` has no batch axis. Give the data `batch_size: 1`.")
        found: Array = self.outputs[name]
        return found

    def extra(self, name: str) -> Any:
        """Return its entry of an array that has one for each row, or for each item."""
        array, row = self.extras[name], self.rows.start
        return array[self.extras[ITEMS][row] if ITEMS in self.extras and len(array) < self.size else row]

    @property
    def label(self) -> Any:
        return None if self.labels is None else self.labels[self.rows.start]

    @property
    def annotations(self) -> dict[str, Any]:
        """Its true boxes, mask, entities, answers or text, as JSON. Empty if the data has none."""
        return json.loads(self.extra(ANNOTATIONS)) if ANNOTATIONS in self.extras else {}


def split_batch(outputs: Mapping[str, Any], extras: Feed, labels: Array | None, size: int) -> Iterator[Sample]:
    """Yield the items of a batch of `size` rows."""
    if ITEMS not in extras:
        yield from (Sample(outputs, extras, labels, slice(row, row + 1), size) for row in range(size))
        return
    start = 0
    for _, rows in groupby(extras[ITEMS]):
        end = start + len(list(rows))
        yield Sample(outputs, extras, labels, slice(start, end), size)
        start = end


class Task(Settings):
    """Register a subclass under the entry-point group `optimizer.tasks`. Only `name` and `decode` are required.

    Its fields are the keys of `task:` in a recipe, and its settings in a release.
    """

    name: ClassVar[str]
    metrics: ClassVar[Sequence[Metric]] = ()
    # Whether whole-number labels may be classes of an output, which `top1` then judges by default.
    has_classes: ClassVar[bool] = False
    # The keys of a data set's annotations that it reads. Any others are an error, unless this is None.
    annotations: ClassVar[Collection[str] | None] = None
    # How many texts an item may be made of.
    text_counts: ClassVar[Collection[int]] = (1, 2)
    # Whether naming it has a model that can generate exported with its cache.
    generates: ClassVar[bool] = False
    # What `decode` needs besides NumPy.
    packages: ClassVar[Sequence[Package]] = ()
    # Whether its images are whole pages of any size, which run one at a time.
    takes_pages: ClassVar[bool] = False
    # Settings, with their `outputs`, under which its metrics also read a model that is not known to be of this task,
    # or what a `postprocess` function gives, if outputs of those names are there.
    conventions: ClassVar[Sequence[Mapping[str, Any]]] = ()

    # The content of the files that it needs, by name. The release carries them.
    files: Mapping[str, bytes] = field(default_factory=dict, metadata=NOT_A_SETTING, repr=False)

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        """Say whether the model is one of these, for a recipe that names no task."""
        return Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        """Return a copy with every setting decided. Raises InputError if it cannot decode the model's outputs."""
        return self

    def readings(self, model: ModelInfo) -> list[Reading]:
        """Return the ways to read the outputs that its settings leave open. `resolve_defaults` takes the first."""
        return []

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        """Return keys of a data set of `model.items`, for where neither the recipe nor the model's files say."""
        return {}

    @property
    def has_code(self) -> bool:
        """Whether a file of its own is Python, which runs only for a caller who trusts it."""
        return any(name.endswith(".py") for name in self.files)

    def decode(self, sample: Sample) -> Any:
        """Return one item's result, in terms of the raw item: its pixels, or its characters."""
        raise NotImplementedError

    def format_result(self, result: Any) -> Any:
        """Return what `predict` gives for it: JSON values, among which arrays and NumPy's numbers are converted."""
        return result

    def results(self, samples: Sequence[Sample]) -> list[Any]:
        """Return what `predict` gives for the items of one batch. A task may find the same values a faster way."""
        return [to_plain(self.format_result(self.decode(sample))) for sample in samples]

    def cut_out(self, pixels: Array, entry: Mapping[str, Any]) -> Array:
        """As the first of `stages`: return the crop of an image for one of the entries that `predict` gives."""
        raise NotImplementedError

    def rejects(self, result: Any) -> bool:
        """As a later one of `stages`: whether this result of a crop takes its entry out of the whole result."""
        return False

    def corrected(self, pixels: Array, result: Any) -> Array:
        """As a later one of `stages`: return the crop as the next stage is to see it."""
        return pixels

    def read_label(self, sample: Sample) -> Any:
        """Return what the data expects of a sample, for the metrics against labels. None if it does not say."""
        return sample.label

    def found_classes(self, result: Any, label: Any) -> list[int] | list[str] | None:
        """Return the class of each thing in a result, by number or by name. Given a `label`, of each right one.

        The gates count them, and fail a class that collapses. None if the task has no classes, or only a top one.
        """
        return None

    def distance(self, result: Any, reference: Any) -> float:
        """Return how far a result is from the reference's, or 0. The report shows the samples that are furthest."""
        return float(not np.array_equal(result, reference))


def task_names() -> list[str]:
    return plugins.names(plugins.TASKS)


def task_named(name: str) -> type[Task]:
    if name not in task_names():
        raise InputError(f"`{name}` is not a task. {suggest(name, task_names())}")
    found = plugins.load(plugins.TASKS, name, type)
    if not issubclass(found, Task) or getattr(found, "name", None) != name:
        raise SetupError(f"the entry point `{name}` must be a Task whose `name` is `{name}`.")
    return found


def to_plain(result: Any) -> Any:
    """Return it as JSON values. JSON has no NaN or infinity, so they become None."""
    if isinstance(result, np.ndarray) and result.dtype.kind in "fiub" and np.isfinite(result).all():
        return result.tolist()
    return json.loads(json.dumps(result, default=lambda array: array.tolist()), parse_constant=lambda _: None)


def batch_output(samples: Sequence[Sample], name: str) -> Array | None:
    """Return a row of an output for each of the first samples of a batch, if each has one and all is finite."""
    array, last = samples[0].outputs[name], samples[-1]
    usual = isinstance(array, np.ndarray) and array.shape[:1] == (last.size,) and last.rows.stop == len(samples)
    return rows if usual and np.isfinite(rows := array[: len(samples)].reshape(len(samples), -1)).all() else None
