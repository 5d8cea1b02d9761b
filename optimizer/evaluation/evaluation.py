"""Everything measured of one engine on one data set, and what each metric reads of it."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from pydantic import Field

from optimizer.core.options.derived import to_settings
from optimizer.evaluation.comparison import Column, Comparison, Measured
from optimizer.evaluation.limits import Custom, GatedMetric, Limit
from optimizer.evaluation.metrics import metric_named, metrics_of
from optimizer.evaluation.output_metrics import OutputStats
from optimizer.evaluation.request import conventional_task
from optimizer.evaluation.scoring import Scores
from optimizer.runtime import InputError
from optimizer.runtime.metrics import Metric
from optimizer.runtime.tasks import Task, task_named, task_names


class Corner(Measured):
    """One output at one corner of a profile."""

    label: str
    output: str
    # The error over the output's norm and over its variation. Both are infinite if it is not finite.
    relative: float
    scaled: float
    # The same two for the worst real sample.
    worst_relative: float
    worst_scaled: float
    # It has another shape than the reference's, here or on the data.
    misshapen: bool


class Evaluation(Measured):
    count: int
    # The outputs that metrics judge, which are those of `postprocess` if there is one.
    outputs: list[str]
    # Of those that have the reference's shape in every batch.
    comparisons: dict[str, Comparison]
    # How many values of each output are NaN or infinite, where any are.
    non_finite: dict[str, int]
    labelled: bool
    # Each sample's label, where it has just one, and what else the data says of it.
    labels: Column | None
    extras: dict[str, Column]
    corners: list[Corner] = []
    # What the task made of the outputs.
    scored: Scores | None = None
    # For a task with classes: their names, and how many results of each the engine and the reference have. Where the
    # data has labels, only the right ones count.
    class_names: list[str] = []
    found: dict[str, int] | None = None
    reference_found: dict[str, int] | None = None
    # By `Custom.key`. Their functions run each time, so these are not stored.
    custom: dict[str, Any] = Field({}, exclude=True)

    @property
    def odd(self) -> list[str]:
        """The outputs that cannot be compared value by value."""
        return [name for name in self.outputs if name not in self.comparisons]

    @cached_property
    def class_output(self) -> str:
        """The first output that the labels fit, or else that they are of the right form for, or else the first."""
        fitting = [name for name, found in self.comparisons.items() if found.fits_labels]
        fitting += [name for name, found in self.comparisons.items() if found.label_problem]
        return next(iter(fitting + self.outputs), "")

    def of_reference(self) -> Self:
        """Return it as if the engine were the reference, for the score that a drop is measured from."""
        comparisons = {name: found.of_reference() for name, found in self.comparisons.items()}
        custom = {key: replace(s, engine=s.reference) for key, s in self.custom.items() if s.reference is not None}
        scored = self.scored and self.scored.of_reference()
        own = {"comparisons": comparisons, "custom": custom, "scored": scored, "found": self.reference_found}
        return self.model_copy(update=own)

    def class_name(self, key: int | str) -> str:
        return self.class_names[key] if isinstance(key, int) and 0 <= key < len(self.class_names) else str(key)

    def for_task(self, task: Task | None) -> Self:
        """Return it with the task that scored it, after it is read from its file. `task` is the model's."""
        task = conventional_task(self.outputs) if self.scored and self.scored.by_convention else task
        return self.model_copy(update={"scored": self.scored and self.scored.model_copy(update={"task": task})})

    @property
    def has_classes(self) -> bool:
        return self.scored is None or self.scored.task.has_classes

    @cached_property
    def task_metrics(self) -> dict[str, GatedMetric]:
        return metrics_of(self.scored.task) if self.scored else {}

    def metric(self, name: str) -> GatedMetric:
        return self.task_metrics.get(name) or metric_named(name)

    def stats(self, metric: GatedMetric, output: str = "", limit: Limit | None = None) -> Any:
        """Return what the metric's `reduce` and `default` take. None if it could not score every sample."""
        if isinstance(limit, Custom):
            return self.custom[limit.key]
        if metric.scope == "results":
            if not self.scored or metric.name not in self.task_metrics:
                raise InputError(_needs_task(metric))
            return self.scored.stats(metric, metric.options and (to_settings(limit) if limit else metric.options()))
        found = self.comparisons[output]
        classified = output == self.class_output and self.has_classes and bool(found.fits_labels or found.label_problem)
        all_discrete = all(each.discrete for each in self.comparisons.values())
        column = metric.column(limit)[0] if limit else ""
        return OutputStats(found, self.labelled, self.labels, classified, all_discrete, limit, column)


def _needs_task(metric: Metric) -> str:
    tasks = [task for task in map(task_named, task_names()) if metric.name in metrics_of(task)]
    if not tasks:
        return f"{metric.name} is a metric of `stages`, and this recipe has one model. Remove it."
    names = " or ".join(task.name for task in tasks) + (f", with `{metric.setting}`" if metric.setting else "")
    conventions = " or ".join(", ".join(each["outputs"]) for task in tasks for each in task.conventions)
    otherwise = f" Or have the model, or `postprocess`, give outputs named {conventions}." if conventions else ""
    return f"{metric.name} is a metric of the task {names}. Name it with `task:`, with no `postprocess`.{otherwise}"
