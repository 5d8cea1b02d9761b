"""What an evaluation is to measure. Planning reads this, so it imports nothing that computes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from optimizer.core.options.usercode import Function
from optimizer.evaluation.limits import Custom, GatedMetric, Limit
from optimizer.evaluation.metrics import Metrics, metric_named, metrics_of
from optimizer.runtime.tasks import Task, task_named, task_names


@dataclass(frozen=True)
class EvaluationRequest:
    """With no `metrics`, it asks for all that the default gates read."""

    metrics: Metrics | None = None
    postprocess: Function | None = None
    # For a search, which estimates from each decision's lead how many will change on other data.
    leads: bool = False
    task: Task | None = None

    @property
    def _limits(self) -> list[tuple[GatedMetric, Limit]]:
        return [(metric_named(name), limit) for name, limit in self.metrics.each()] if self.metrics else []

    @property
    def scored_by(self) -> Task | None:
        """The task, if it decodes and scores the outputs. It does not where the user's `postprocess` decodes them."""
        return self.task if self.task and metrics_of(self.task) and not self.postprocess else None

    @property
    def asks_for_conventions(self) -> bool:
        """Whether it names a metric of a task that can also read outputs by their names alone."""
        named = {metric.name for metric, _ in self._limits if metric.scope == "results"}
        tasks = map(task_named, task_names() if named else ())
        return any(task.conventions and named & metrics_of(task).keys() for task in tasks)

    def scoring_task(self, outputs: Collection[str], *, annotated: bool) -> Task | None:
        """Return the task whose metrics read the outputs of these names, which are `postprocess`'s if there is one."""
        own = self.scored_by
        other = conventional_task(outputs) if self.asks_for_conventions or (annotated and not own) else None
        return own if other is None or isinstance(own, type(other)) else other

    @property
    def columns(self) -> dict[str, tuple[GatedMetric, Any]]:
        """What is collected only on request, because it takes time or memory: the metric, and its argument."""
        named = ((metric, *metric.column(limit)) for metric, limit in self._limits if metric.collect)
        return {name: (metric, argument) for metric, name, argument in named}

    @property
    def custom(self) -> list[Custom]:
        return [limit for _, limit in self._limits if isinstance(limit, Custom)]

    @property
    def functions(self) -> list[Function]:
        return [*filter(None, [self.postprocess]), *(limit.function for limit in self.custom)]

    @property
    def inputs(self) -> bool:
        """Whether a function of the user's may ask for the model's inputs."""
        return any(function.may_take("inputs") for function in self.functions)


def conventional_task(outputs: Collection[str]) -> Task | None:
    """Return a task that reads outputs of these names by one of its `conventions`."""
    known = ((task, settings) for task in map(task_named, task_names()) for settings in task.conventions)
    return next((task(**settings) for task, settings in known if set(settings["outputs"]) <= set(outputs)), None)
