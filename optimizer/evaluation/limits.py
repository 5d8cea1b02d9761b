"""The kinds of limit that a recipe may put on a metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from optimizer.core.options import AnyCase, Number, Options, Share
from optimizer.core.options.derived import options_for
from optimizer.core.options.usercode import Function
from optimizer.evaluation.verdicts import Gate
from optimizer.runtime import Array
from optimizer.runtime.metrics import Metric

Confidence = Annotated[Number, Field(ge=0.5, lt=1)]
NonNegative = Annotated[Number, Field(ge=0)]
THRESHOLDS = ("min", "max", "max_drop")


class Limit(Options):
    output: str | None = None
    """The output to judge. The default is every one, or for class metrics the first that the labels fit."""
    confidence: Confidence | None = None
    """Judge the unfavourable end of the interval at this confidence, and not the measured value."""
    slices: Annotated[Literal["class", "group"], AnyCase] | None = None
    """The limit must also hold for each class, or for each value of the data set's `group` column."""
    min_samples: PositiveInt = 5
    """A smaller slice is not judged. For `map` by class, it counts true boxes."""

    needs_threshold: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_threshold(self) -> Self:
        if self.needs_threshold and not self.thresholds():
            keys = " or ".join(f"`{name}`" for name in THRESHOLDS if name in type(self).model_fields)
            raise ValueError(f"there is no threshold. Give {keys}.")
        return self

    def thresholds(self) -> dict[str, float]:
        return {key: value for key in THRESHOLDS if (value := getattr(self, key, None)) is not None}


class Floor(Limit):
    min: Annotated[Number, Field(ge=-1, le=1)] | None = None
    """The least that passes."""
    max_drop: Share | None = None
    """The most that it may fall below the reference's own score. `0.01` and `1%` are one point."""


class Ceiling(Limit):
    max: NonNegative | None = None
    """The most that passes."""


class ErrorRate(Ceiling):
    max_drop: NonNegative | None = None
    """The most that it may rise above the reference's own. `0.01` and `1%` are one point."""


class RelativeRise(Ceiling):
    max_drop: NonNegative | None = None
    """The most that it may rise, as a share of the reference's."""


class Closeness(Floor):
    """`min` is the share of samples that must be close, and defaults to all."""

    rtol: NonNegative = 1e-3
    """The error allowed as a share of the reference's value."""
    atol: NonNegative = 1e-5
    """The error allowed on top of that."""

    needs_threshold: ClassVar[bool] = False


class Unscaled(Limit):
    min: Number | None = None
    """The least that passes."""
    max: Number | None = None
    """The most that passes."""
    max_drop: NonNegative | None = None
    """The most that it may be worse than its value for the reference."""


class Custom(Unscaled):
    function: Function
    """`file.py:function`. From the outputs, the reference's and the labels to a number, or one a sample."""
    lower_is_better: bool | None = None
    """For an error rate or a loss: `max_drop` is then the most that it may rise. Left out, higher is better."""

    @property
    def key(self) -> str:
        return f"{self.function.path}:{self.function.name}:{self.max_drop is not None}"


@dataclass(frozen=True, kw_only=True)
class GatedMetric(Metric):
    """A metric with all that gates and searches ask of it. For a task's, the defaults hold."""

    # It reads the task's results, each output's `OutputStats`, the main output's, or a function of the user's. A limit
    # may name another output.
    scope: Literal["results", "each output", "main output", "function"] = "results"
    # In place of the one that `lower_is_better` and `drop` call for.
    limit_class: type[Limit] | None = None
    # Measures a column only where a limit names the metric, from `OutputRows` and the limit's key `collect_by`.
    collect: Callable[[Any, Any], Array | None] | None = None
    collect_by: str = ""
    # It uses labels where there are any, whatever it is `against`.
    reads_labels: bool = False
    # It may be as low as -1.
    signed: bool = False
    # Without one, it is of the worst sample, channel or value.
    has_interval: bool = True
    # It makes light of near ties, which is its margin, so a gate's `confidence` does not apply.
    has_margin: bool = False
    # It is a distance between tensors, so a threshold that a close engine misses is worth loosening.
    is_distance: bool = False
    # Whether it is gated against a baseline by default, and is among the manifest's figures.
    in_baseline: bool = True
    reported: bool = True
    # For searches: its value on unseen data, from the statistics, its value here and the reference's, if that is known.
    unseen: Callable[[Any, float, Callable[[], float]], float | None] | None = None
    # Rewords the gate of a limit with no threshold, which asks for a value of 1.
    all_or_nothing: Callable[[Gate, Any], Gate] | None = None

    @property
    def limit_type(self) -> type[Limit]:
        errors: dict[str | None, type[Limit]] = {
            None: Ceiling,
            "points": ErrorRate,
            "percent": RelativeRise,
            "plain": Unscaled,
        }
        usual: type[Limit] = errors[self.drop] if self.lower_is_better or self.drop == "plain" else Floor
        return options_for(self.options, usual) if self.options else self.limit_class or usual

    def column(self, limit: Limit) -> tuple[str, Any]:
        """Return the name of the column that `collect` measures for this limit, and the argument that it takes."""
        argument = getattr(limit, self.collect_by, None)
        return f"{self.name} {argument}", argument
