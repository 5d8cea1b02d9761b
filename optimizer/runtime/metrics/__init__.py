"""A task's metric, as a value: a function for one sample, a reduction over all of them, and a default limit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

from optimizer.runtime import Array, np
from optimizer.runtime.metrics.measures import Mean, Measure, Ratio
from optimizer.runtime.settings import Settings


@dataclass(frozen=True)
class Tolerance:
    """The default limits for one precision, each under its metric's name."""

    # Of a score against the labels.
    drop: float
    agreement: float
    decisions: float
    expected_drop: float
    rare_values: float
    cosine: float
    relative_error: float
    scaled_error: float
    channel_error: float
    sample_error: float
    score_shift: float
    kl: float
    # The least share of the reference's boxes, entities or neighbours that stay, and overlap of its boxes or masks.
    recall: float
    overlap: float
    # The share by which it may rise.
    perplexity: float


@dataclass(frozen=True)
class SampleStats:
    """What a metric's `per_sample` returned on a data set."""

    # One for each sample, as an array or a dict of arrays.
    values: Sequence[Any]
    task: Any
    # Whether the data has labels or annotations, whatever this metric is against.
    labelled: bool = False
    # The limit's own keys, as the metric's `options`.
    options: Any = None

    @cached_property
    def columns(self) -> Array:
        """Where each value is a few numbers: the first of every sample, then the second, and so on."""
        return np.array(self.values, float).T


def mean(stats: SampleStats) -> Measure:
    """Reduce one number a sample to their mean. Booleans get the interval of a proportion."""
    return Mean(stats.columns, decisions=stats.values[0].dtype == bool)


def ratio(stats: SampleStats) -> Measure | None:
    """Reduce two numbers a sample to the sum of the first over the sum of the second."""
    above, below = stats.columns
    return Ratio(above, below) if below.any() else None


class Collector:
    """Measures what no one sample shows, such as a search. It gets each sample in turn, and keeps little of them."""

    def add(self, result: Any, reference: Any, label: Any) -> None:
        raise NotImplementedError

    def finish(self) -> list[Any]:
        """Return a few numbers for each unit that it measures, such as a query."""
        raise NotImplementedError


# A limit as a recipe writes it, such as `{"max_drop": 0.01}`.
Thresholds = Mapping[str, Any]


@dataclass(frozen=True)
class Metric:
    # Its key under `metrics:`, and its line in the recipe's schema.
    name: str
    description: str
    # From the task, one result and what is expected of it, to a few numbers or a dict of arrays. None if that sample
    # cannot be scored. Metrics that share this function and `against` share its calls.
    per_sample: Callable[[Any, Any, Any], Any] | None
    # None if there is nothing to measure.
    reduce: Callable[[Any], Measure | None] = mean
    # The gate of a recipe that names no metrics, from the reference's own statistics. None for no gate.
    default: Callable[[Any, Tolerance], Thresholds | None] | None = None
    _: KW_ONLY
    # What is expected: the reference's result, or what `Task.read_label` makes of the data's labels or annotations.
    against: Literal["reference", "labels", "annotations"] = "reference"
    lower_is_better: bool = False
    # `max_drop` is in points of a share, a percentage of the reference's value, or plain on a scale of any size. With
    # None, there is no `max_drop`.
    drop: Literal["points", "percent", "plain"] | None = "points"
    # Ends the message "it cannot be measured, since it needs ...".
    needs: str = "a value for each sample"
    # More keys of its limits.
    options: type[Settings] | None = None
    # From one of its limits to others that come with it, by metric.
    implies: Callable[[Thresholds], Mapping[str, Thresholds]] | None = None
    # The outputs whose values may well differ where the results do not, so that they get no default tensor gates.
    skip_tensor_gates: Callable[[SampleStats], Collection[str]] | None = None
    # For `slices: class`, where a sample may hold several: each class's number, its count of things and its measure.
    by_class: Callable[[SampleStats], Mapping[int, tuple[int, Measure]]] | None = None
    # A setting of the task without which it does not apply.
    setting: str | None = None
    # It scores only the first so many samples, since its values are large.
    max_samples: int | None = None
    # In place of `per_sample`: makes a `Collector`, given the task. Metrics that share it share its work.
    collector: Callable[[Any], Collector] | None = None


def f1_drop_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    """Return the default for an F1 against labels. One change passes, since any rounding can tip a near tie."""
    total = stats.columns[1].sum()
    return {"max_drop": min(max(allowed.drop, 2 / total), 1)} if total else None


def f1_agreement_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    """Return the default for an F1 against the reference, which one change passes too."""
    total = stats.columns[1].sum()
    return {"min": min(allowed.agreement, 1 - 2 / total)} if total else None
