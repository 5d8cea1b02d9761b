"""The `metrics` block of a recipe, and its defaults."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from calibration.precisions import BF16, FP16, FP32, INT8
from optimizer.errors import InputError, suggest
from optimizer.metrics import detection
from optimizer.metrics.evaluation import Evaluation
from optimizer.options import AnyCase, Number, Options, Share
from optimizer.options.usercode import Function

if TYPE_CHECKING:
    from optimizer.data import DataSet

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
    """A smaller slice is not judged."""

    needs_threshold: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_threshold(self) -> Limit:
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


class Closeness(Floor):
    """`min` is the share of samples that must be close, and defaults to all."""

    rtol: NonNegative = 1e-3
    """The error allowed as a share of the reference's value."""
    atol: NonNegative = 1e-5
    """The error allowed on top of that."""

    needs_threshold: ClassVar[bool] = False


class Matching(Floor):
    score: Share = 0.5
    """Boxes with a lower score need no match."""
    iou: Annotated[Share, Field(gt=0)] = 0.5
    """The overlap at which two boxes of one class match."""


class Custom(Limit):
    function: Function
    """`file.py:function`. From the outputs, the reference's and the labels to a number, or one a sample."""
    min: Number | None = None
    """The least that passes."""
    max: Number | None = None
    """The most that passes."""
    max_drop: NonNegative | None = None
    """The most that it may fall below its value for the reference."""


def _several(kind: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda v: v if isinstance(v, list | tuple) else [v or {}], json_schema_input_type=kind | list[kind] | None
    )


Floors = Annotated[tuple[Floor, ...], _several(Floor)]
Ceilings = Annotated[tuple[Ceiling, ...], _several(Ceiling)]


class Metrics(Options):
    """Each takes one limit, or a list of limits."""

    top1: Floors = ()
    """The share of samples whose label has the highest score."""
    top5: Floors = ()
    """The share of samples whose label is among the five highest."""
    agreement: Floors = ()
    """The share of predictions equal to the reference's. It needs no labels."""
    cosine: Floors = ()
    """The mean cosine similarity of each sample's output with the reference's."""
    kl: Ceilings = ()
    """The mean Kullback-Leibler divergence from the reference's class probabilities."""
    relative_error: Ceilings = ()
    """The norm of the error over the norm of the reference, on all samples together."""
    max_abs_error: Ceilings = ()
    """The largest error of any value. More samples can only raise it, so `confidence` does not apply."""
    allclose: Annotated[tuple[Closeness, ...], _several(Closeness)] = ()
    """`numpy.allclose`, for each sample."""
    map: Floors = ()
    """COCO's mean average precision over IoU 0.5 to 0.95. It needs `annotations`."""
    box_agreement: Annotated[tuple[Matching, ...], _several(Matching)] = ()
    """The share of the engine's and the reference's confident boxes that the other has too. It needs no labels."""
    mask_iou: Floors = ()
    """The overlap of foreground masks, by class: with the labels if they are masks, and else with the reference's."""
    spearman: Floors = ()
    """The rank correlation of scores, or of the cosines of pairs of embeddings: with the labels, or the reference's."""
    custom: Annotated[tuple[Custom, ...], _several(Custom)] = ()
    """A function of your own."""

    @model_validator(mode="after")
    def _usable(self) -> Metrics:
        if not any(True for _ in self.each()):
            raise ValueError("it is empty. Name a metric, or leave it out for the defaults.")
        if any(limit.confidence for limit in self.max_abs_error):
            raise ValueError("a maximum has no upper bound to judge. Use `allclose` with `min` and `confidence`.")
        return self

    def each(self) -> Iterator[tuple[str, Limit]]:
        return ((name, limit) for name in type(self).model_fields for limit in getattr(self, name))

    def as_drops(self, drop: float) -> Metrics | None:
        """The scores among these, each allowed to fall by `drop`, or by its own `max_drop`. None if there are none."""
        scores: dict[str, Any] = {}
        for name, limit in self.each():
            # A function of the user's own has no known scale.
            own = limit.thresholds().get("max_drop", drop if isinstance(limit, Floor) and name != "allclose" else None)
            if own is not None:
                scores[name] = (
                    *scores.get(name, ()),
                    limit.model_copy(update={"min": None, "max": None, "max_drop": own}),
                )
        return Metrics.model_construct(None, **scores) if scores else None

    def check_outputs(self, outputs: list[str]) -> None:
        for name, limit in self.each():
            if limit.output is not None and limit.output not in outputs:
                raise InputError(f"there is no output `{limit.output}` for {name}. {suggest(limit.output, outputs)}")

    def check_data(self, data: DataSet) -> None:
        for name, limit in self.each():
            if name in ("top1", "top5") and not data.labelled:
                raise InputError(f"{name} needs labels, and the data has none. Give it some, or use `agreement`.")
            if name == "map" and not data.annotated:
                raise InputError("map needs true boxes. Give the images `annotations`, or use `box_agreement`.")
            if limit.slices == "group" and getattr(data, "group", None) is None:
                raise InputError(f"{name} has `slices: group`. Name that column with `group` in the data set.")


@dataclass(frozen=True)
class Tolerance:
    """The default limits for one precision."""

    cosine: float
    relative_error: float
    # Of a score against the labels.
    drop: float
    agreement: float


# For recipe version 1, by the lowest precision in the engine.
TOLERANCES = {
    FP32.name: Tolerance(cosine=0.99999, relative_error=0.001, drop=0.001, agreement=0.995),
    FP16.name: Tolerance(cosine=0.999, relative_error=0.03, drop=0.005, agreement=0.98),
    BF16.name: Tolerance(cosine=0.995, relative_error=0.1, drop=0.01, agreement=0.95),
    INT8.name: Tolerance(cosine=0.98, relative_error=0.2, drop=0.01, agreement=0.95),
}


def tolerance(asked: str, *, tf32: bool) -> Tolerance:
    """For an engine whose lowest precision is `asked`. FP32 layers that may multiply in TF32 have FP16's digits."""
    return TOLERANCES[FP16.name if tf32 and asked == FP32.name else asked]


def task_scores(evaluation: Evaluation, drop: float) -> dict[str, tuple[Floor, ...]]:
    """Limits on the scores that the data's own labels allow."""
    found: dict[str, tuple[Floor, ...]] = {}
    if (main := evaluation.comparisons.get(evaluation.class_output)) and main.fits_labels():
        found["top1"] = (Floor(output=evaluation.class_output, max_drop=drop),)
    if "truth" in evaluation.extras and detection.readable(evaluation.reference[0]):
        found["map"] = (Floor(max_drop=drop),)
    return found


def default_metrics(allowed: Tolerance, evaluation: Evaluation) -> Metrics:
    scores: dict[str, Any] = task_scores(evaluation, allowed.drop)
    discrete = [name for name, found in evaluation.comparisons.items() if found.discrete]
    floats = [name for name in evaluation.reference[0] if name not in discrete]
    decided = dict.fromkeys([evaluation.class_output, *discrete] if "top1" in scores else discrete)
    return Metrics(
        **scores,
        agreement=tuple(Floor(output=name, min=allowed.agreement) for name in decided),
        cosine=tuple(Floor(output=name, min=allowed.cosine) for name in floats),
        relative_error=tuple(Ceiling(output=name, max=allowed.relative_error) for name in floats),
    )
