"""The `metrics` block of a recipe: limits by the name of a metric, of tensors or of any installed task."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationInfo, create_model, model_validator

from optimizer.core.options import Options
from optimizer.evaluation.limits import GatedMetric, Limit
from optimizer.evaluation.output_metrics import OUTPUT_METRICS
from optimizer.runtime import InputError, SetupError, suggest
from optimizer.runtime.metrics import Metric
from optimizer.runtime.tasks import Task, task_named, task_names

if TYPE_CHECKING:
    from optimizer.data import DataSet


def metrics_of(task: Task | type[Task]) -> dict[str, GatedMetric]:
    """Return a task's metrics by name: all of a class's, and of an instance's those that its settings call for."""
    used = (m for m in task.metrics if isinstance(task, type) or not m.setting or getattr(task, m.setting))
    return {metric.name: GatedMetric(**vars(metric)) for metric in used}


@cache
def all_metrics() -> dict[str, GatedMetric]:
    from optimizer.evaluation.chain_task import Chain

    found = {metric.name: metric for metric in OUTPUT_METRICS}
    tasks: list[type[Task]] = [*map(task_named, task_names()), Chain]
    for task in tasks:
        for name, metric in metrics_of(task).items():
            if (found.setdefault(name, metric).limit_type, found[name].scope) != (metric.limit_type, metric.scope):
                raise SetupError(f"the task `{task.name}` has a metric `{name}`, and another has that name. Rename it.")
    return found


def metric_named(name: str) -> GatedMetric:
    """Return the metric. No task is imported for a metric of tensors."""
    return next((metric for metric in OUTPUT_METRICS if metric.name == name), None) or all_metrics()[name]


def _block(metrics: Iterable[GatedMetric]) -> type[Options]:
    """Return options with a key for each metric, which takes one limit or a list."""
    keys: dict[str, Any] = {}
    for metric in metrics:
        kind: Any = metric.limit_type
        several = BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v or {}], kind | list[kind] | None)
        keys[metric.name] = Annotated[tuple[kind, ...], several], Field((), description=metric.description)
    return create_model("Metrics", __base__=Options, __doc__=Metrics.__doc__, **keys)


class Metrics(Options):
    """Each metric takes one limit, or a list of limits."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def option_fields(cls) -> dict[str, Any]:
        return _block(all_metrics().values()).model_fields

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        return handler(TypeAdapter(_block(all_metrics().values())).core_schema)

    @model_validator(mode="before")
    @classmethod
    def _read_limits(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        known = OUTPUT_METRICS if given.keys() <= {metric.name for metric in OUTPUT_METRICS} else all_metrics().values()
        named = [metric for metric in known if metric.name in given]
        return {name: limits for name, limits in _block(named).model_validate(given, context=info.context) if limits}

    @model_validator(mode="after")
    def _usable(self) -> Metrics:
        if not self.each():
            raise ValueError("it is empty. Name a metric, or leave it out for the defaults.")
        if extreme := [name for name, limit in self.each() if limit.confidence and not metric_named(name).has_interval]:
            raise ValueError(f"`{extreme[0]}` has no interval to judge. Use `allclose` with `min` and `confidence`.")
        return self

    @classmethod
    def of(cls, limits: Iterable[tuple[str, Limit]]) -> Metrics:
        """Return the block that holds these limits, each with its metric's name."""
        grouped: dict[str, Any] = defaultdict(tuple)
        for name, limit in limits:
            grouped[name] += (limit,)
        return cls.model_construct(None, **grouped)

    def each(self) -> list[tuple[str, Limit]]:
        return [(name, limit) for name, limits in self for limit in limits]

    def with_implied(self) -> Metrics:
        """Return these, and the limits that they imply on metrics that are not named."""
        implied = [
            (other, metric_named(other).limit_type(**thresholds))
            for name, limit in self.each()
            if (implies := metric_named(name).implies)
            for other, thresholds in implies(dict(limit)).items()
            if other not in dict(self)
        ]
        return Metrics.of(self.each() + implied)

    def over(self, defaults: Metrics) -> Metrics:
        """Return these, and `defaults` for each metric and output that they do not name."""
        named = {(name, limit.output) for name, limit in self.each()}
        kept = [(n, limit) for n, limit in defaults.each() if named.isdisjoint({(n, None), (n, limit.output)})]
        return Metrics.of(self.each() + kept)

    def as_drops(self, drop: float) -> Metrics | None:
        """Return the scores among these, each allowed to fall by its own `max_drop` or else by `drop`. None if none."""
        scores = []
        for name, limit in self.each():
            metric = metric_named(name)
            usual = drop if metric.in_baseline and metric.drop in ("points", "percent") else None
            if (own := limit.thresholds().get("max_drop", usual)) is not None:
                scores.append((name, limit.model_copy(update={"min": None, "max": None, "max_drop": own})))
        return Metrics.of(scores) if scores else None

    def reads_labels(self) -> bool:
        named = (metric_named(name) for name, _ in self.each())
        return any(metric.reads_labels or metric.against != "reference" for metric in named)

    def reads_tensors(self) -> bool:
        return any(metric_named(name).scope != "results" for name, _ in self.each())

    def check_outputs(self, outputs: list[str]) -> None:
        for name, limit in self.each():
            if limit.output is not None and limit.output not in outputs:
                raise InputError(f"there is no output `{limit.output}` for {name}. {suggest(limit.output, outputs)}")

    def check_data(self, data: DataSet) -> None:
        for name, limit in self.each():
            if lack := _lacking(metric_named(name), limit, data):
                raise InputError(lack)

    def measurable(self, data: DataSet) -> Metrics | None:
        """Return those that `data` has the labels for: these very ones if that is all, and None if none."""
        kept = [(name, limit) for name, limit in self.each() if not _lacking(metric_named(name), limit, data)]
        return self if kept == self.each() else Metrics.of(kept) if kept else None


def _lacking(metric: Metric, limit: Limit, data: DataSet) -> str | None:
    """Return why `data` will not do for this limit."""
    has = {"labels": data.labelled, "annotations": data.annotated} if metric.against != "reference" else {}
    kinds = {metric.against}
    if has and not has[metric.against]:
        # Two tasks may each have a metric of this name, the one for labels and the other for annotations.
        others = (metrics_of(task_named(name)).get(metric.name) for name in task_names())
        kinds |= {other.against for other in others if other}
    met = any(map(has.get, kinds))
    if "labels" in kinds and not met:
        return f"{metric.name} needs labels, and the data has none. Give it some, or use a metric that needs none."
    if "annotations" in kinds and not met:
        return f"{metric.name} needs {metric.needs.partition('. ')[0]}, and the data has no annotations. Give it some."
    if limit.slices == "group" and not data.grouped:
        return f"{metric.name} has `slices: group`. Name that column with `group` in the data set."
    return None
