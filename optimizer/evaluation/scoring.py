"""Decodes an engine's and the reference's outputs as a task does, and keeps what its metrics make of each sample."""

import heapq
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PlainSerializer, PlainValidator

from optimizer.evaluation.comparison import Measured
from optimizer.evaluation.metrics import metrics_of
from optimizer.evaluation.reference import Expected, Outputs
from optimizer.evaluation.views import View, view_of
from optimizer.runtime.metrics import Metric, SampleStats
from optimizer.runtime.preprocess import ANNOTATIONS, GROUPS, NAMES
from optimizer.runtime.preprocess.text import TEXTS
from optimizer.runtime.tasks import Sample, Task, split_batch, to_plain

MOST_CHANGED = 10
# For the engine and for the reference: the class of each result, by its number or its name.
Found = dict[str, list[int | str]]


def _as_arrays(value: Any) -> Any:
    """Return copies, since a view would keep its whole batch in memory."""
    if isinstance(value, Mapping):
        return {name: np.array(part) for name, part in value.items()}
    return None if value is None else np.array(value)


def _as_lists(value: Any) -> Any:
    return {k: part.tolist() for k, part in value.items()} if isinstance(value, dict) else np.asarray(value).tolist()


SampleValue = Annotated[Any, PlainValidator(_as_arrays), PlainSerializer(_as_lists)]


class Changed(Measured):
    index: int
    name: str | None
    change: float
    reference: View
    engine: View


class Scores(Measured):
    # What `per_sample` gave for each item, under the name of the first metric that has that function.
    engine: dict[str, list[SampleValue]]
    reference: dict[str, list[SampleValue]]
    groups: list[str]
    labelled: bool
    # The most changed comes first.
    changed: list[Changed]
    # The task is not the model's, and read the outputs by their names.
    by_convention: bool
    # It is not stored, and `Evaluation.for_task` gives it back.
    task: Any = Field(None, exclude=True)

    def of_reference(self) -> Self:
        return self.model_copy(update={"engine": self.reference})

    def stats(self, metric: Metric, options: Any = None) -> SampleStats | None:
        """Return None unless the metric scored every sample."""
        values = self.engine[_sharing(metric, self.task).name]
        return None if any(v is None for v in values) else SampleStats(values, self.task, self.labelled, options)


def _sharing(metric: Metric, task: Task) -> Metric:
    """Return the first of the task's metrics that keeps of a sample what this one does."""
    calls = attrgetter("collector") if metric.collector else attrgetter("per_sample", "against", "max_samples")
    return next(other for other in metrics_of(task).values() if calls(other) == calls(metric))


class Scorer:
    def __init__(self, task: Task, *, by_convention: bool) -> None:
        self._task = task
        self._metrics = {first.name: first for first in (_sharing(each, task) for each in metrics_of(task).values())}
        sides: dict[str, Any] = {side: {name: [] for name in self._metrics} for side in ("engine", "reference")}
        self._scores = Scores(**sides, groups=[], labelled=False, changed=[], by_convention=by_convention, task=task)
        collected = ((name, metric.collector) for name, metric in self._metrics.items() if metric.collector)
        # For the reference and for the engine.
        self._collectors = {name: (collector(task), collector(task)) for name, collector in collected}
        self._count = 0
        self._changed: list[tuple[float, int, Changed]] = []
        self._labelled = False
        # Empty unless the task says which classes it finds.
        self.found: Found = {}

    def add(self, batch: Expected, wanted: Outputs, got: Outputs) -> None:
        task, scores = self._task, self._scores
        self._labelled = batch.labels is not None or ANNOTATIONS in batch.extras
        sides = (split_batch(outputs, batch.extras, batch.labels, batch.size) for outputs in (wanted, got))
        for before, after in zip(*sides, strict=True):
            reference, result, label = task.decode(before), task.decode(after), task.read_label(after)
            for name, metric in self._metrics.items():
                expected = reference if metric.against == "reference" else label
                if metric.per_sample and self._count < (metric.max_samples or math.inf):
                    for values, own in ((scores.reference, reference), (scores.engine, result)):
                        measured = None if expected is None else _as_arrays(metric.per_sample(task, own, expected))
                        values[name].append(measured)
            for collectors in self._collectors.values():
                for collector, own in zip(collectors, (reference, result), strict=True):
                    collector.add(own, reference, label)
            for side, own in (("reference", reference), ("engine", result)):
                if (classes := task.found_classes(own, label)) is not None:
                    self.found.setdefault(side, []).extend(classes)
            if GROUPS in batch.extras:
                scores.groups.append(str(after.extra(GROUPS)))
            if not scores.by_convention:
                self._keep_if_changed(reference, result, after)
            self._count += 1

    def _keep_if_changed(self, reference: Any, result: Any, sample: Sample) -> None:
        change, full = float(self._task.distance(result, reference)), len(self._changed) == MOST_CHANGED
        if change > (self._changed[0][0] if full else 0):
            name = str(sample.extra(NAMES)) if NAMES in sample.extras else None
            texts = sample.extra(TEXTS).tolist() if TEXTS in sample.extras else []
            before, after = (view_of(to_plain(self._task.format_result(each)), texts) for each in (reference, result))
            changed = Changed(index=self._count, name=name, change=change, reference=before, engine=after)
            (heapq.heapreplace if full else heapq.heappush)(self._changed, (change, -self._count, changed))

    def finish(self) -> Scores:
        for name, collectors in self._collectors.items():
            for values, collector in zip((self._scores.reference, self._scores.engine), collectors, strict=True):
                values[name] = list(map(_as_arrays, collector.finish()))
        changed = [changed for *_, changed in sorted(self._changed, reverse=True)]
        return self._scores.model_copy(update={"labelled": self._labelled, "changed": changed})
