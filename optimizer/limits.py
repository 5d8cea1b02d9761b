"""The `metrics` block of a recipe, its defaults, and the gates that it makes of a comparison."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from optimizer.errors import InputError, suggest
from optimizer.metrics import Comparison
from optimizer.options import Number, Options, Share
from optimizer.verdicts import Gate, finite, passing


class Limit(Options):
    output: str | None = None
    """The output to judge. The default is every one, or for class metrics the first that the labels fit."""

    needs_threshold: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_threshold(self) -> Limit:
        if self.needs_threshold and not self.model_dump(exclude={"output"}, exclude_none=True):
            keys = " or ".join(f"`{name}`" for name in type(self).model_fields if name != "output")
            raise ValueError(f"there is no threshold. Give {keys}.")
        return self


class Floor(Limit):
    min: Annotated[Number, Field(ge=-1, le=1)] | None = None
    max_drop: Share | None = None
    """The most that it may fall below the reference's own score. `0.01` and `1%` are one point."""


class Ceiling(Limit):
    max: Annotated[Number, Field(ge=0)] | None = None


class Closeness(Floor):
    """`min` is the share of samples that must be close, and defaults to all."""

    rtol: Annotated[Number, Field(ge=0)] = 1e-3
    atol: Annotated[Number, Field(ge=0)] = 1e-5

    needs_threshold: ClassVar[bool] = False


def _several(kind: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda v: v if isinstance(v, list | tuple) else [v or {}], json_schema_input_type=kind | list[kind] | None
    )


Floors = Annotated[tuple[Floor, ...], _several(Floor)]
Ceilings = Annotated[tuple[Ceiling, ...], _several(Ceiling)]


class Metrics(Options):
    """Each takes one limit, or a list of limits for different outputs."""

    top1: Floors = ()
    """The share of samples whose label has the highest score."""
    top5: Floors = ()
    agreement: Floors = ()
    """The share of predictions equal to the reference's. It needs no labels."""
    cosine: Floors = ()
    """The mean cosine similarity of each sample's output with the reference's."""
    kl: Ceilings = ()
    """The mean Kullback-Leibler divergence from the reference's class probabilities."""
    relative_error: Ceilings = ()
    """The norm of the error over the norm of the reference, on all samples together."""
    max_abs_error: Ceilings = ()
    allclose: Annotated[tuple[Closeness, ...], _several(Closeness)] = ()
    """`numpy.allclose`, for each sample."""

    @model_validator(mode="after")
    def _not_empty(self) -> Metrics:
        if not any(True for _ in self.each()):
            raise ValueError("it is empty. Name a metric, or leave it out for the defaults.")
        return self

    def each(self) -> Iterator[tuple[str, Limit]]:
        return ((name, limit) for name in type(self).model_fields for limit in getattr(self, name))

    def check(self, outputs: list[str] | None, *, labelled: bool) -> None:
        """`outputs` is None while the model's are not known."""
        for name, limit in self.each():
            if outputs and limit.output is not None and limit.output not in outputs:
                raise InputError(
                    f"the model has no output `{limit.output}` for {name}. {suggest(limit.output, outputs)}"
                )
            if name in ("top1", "top5") and not labelled:
                raise InputError(f"{name} needs labels, and the data has none. Give it some, or use `agreement`.")


# For recipe version 1, by the lowest precision in the engine: cosine, relative error, top-1 drop, agreement.
DEFAULTS = {
    "fp32": (0.99999, 0.001, 0.001, 0.995),
    "fp16": (0.999, 0.03, 0.005, 0.98),
    "bf16": (0.995, 0.1, 0.01, 0.95),
    "int8": (0.98, 0.2, 0.01, 0.95),
}
_CLASS_METRICS = ("top1", "top5", "agreement", "kl")


def class_output(comparisons: Mapping[str, Comparison]) -> str:
    return next((name for name, found in comparisons.items() if found.fits_labels()), next(iter(comparisons)))


def default_metrics(precision: str, comparisons: Mapping[str, Comparison]) -> Metrics:
    cosine, error, drop, agreement = DEFAULTS[precision]
    floats = [name for name, found in comparisons.items() if not found.discrete]
    classified = [name for name in [class_output(comparisons)] if comparisons[name].fits_labels()]
    decisions = dict.fromkeys(classified + [name for name in comparisons if name not in floats])
    return Metrics(
        top1=tuple(Floor(output=name, max_drop=drop) for name in classified),
        agreement=tuple(Floor(output=name, min=agreement) for name in decisions),
        cosine=tuple(Floor(output=name, min=cosine) for name in floats),
        relative_error=tuple(Ceiling(output=name, max=error) for name in floats),
    )


def per_sample(name: str, limit: Limit, comparison: Comparison) -> Any:
    """The values whose mean the metric is, or None where it is not a mean."""
    if name in ("top1", "top5"):
        return comparison.hits(int(name[3:]))
    if isinstance(limit, Closeness):
        return comparison.needed_atol(limit.rtol) <= limit.atol
    means = {"agreement": "agreements", "cosine": "cosines", "kl": "divergences"}
    return getattr(comparison, means[name]) if name in means else None


def measure(name: str, limit: Limit, comparison: Comparison) -> float:
    if (values := per_sample(name, limit, comparison)) is not None:
        return math.nan if comparison.non_finite else float(np.mean(values))
    return comparison.relative_error if name == "relative_error" else float(comparison.largest_errors.max())


def targets(metrics: Metrics, comparisons: Mapping[str, Comparison]) -> Iterator[tuple[str, Limit, str]]:
    """Each limit with each output that it applies to."""
    for name, limit in metrics.each():
        implied = [class_output(comparisons)] if name in _CLASS_METRICS else list(comparisons)
        yield from (
            (name, limit, output) for output in ([limit.output] if limit.output else implied) if output in comparisons
        )


def gates_for(
    name: str, limit: Limit, output: str, comparisons: Mapping[str, Comparison], value: float
) -> Iterator[Gate]:
    comparison = comparisons[output]
    label = name if len(comparisons) == 1 else f"{name}[{output}]"
    details = {"metric": name, "output": output}
    if isinstance(limit, Ceiling) and limit.max is not None:
        yield replace(Gate.limit(label, value, "max", limit.max), details=details)
    if not isinstance(limit, Floor):
        return
    if isinstance(limit, Closeness) and limit.min is None and limit.max_drop is None:
        needed = float(comparison.needed_atol(limit.rtol).max())
        failure = f"{label} holds for {value:.1%} of the samples at rtol {limit.rtol:g} and atol {limit.atol:g}."
        failure += f" `atol: {passing(needed, 'max')}` would have passed." if math.isfinite(needed) else ""
        yield Gate(label, value, "min", 1.0, failure, details | {"rtol": limit.rtol, "atol": limit.atol})
    if limit.min is not None:
        yield replace(Gate.limit(label, value, "min", limit.min), details=details)
    if limit.max_drop is not None:
        before = float(comparison.hits(int(name[3:]), of_reference=True).mean()) if name.startswith("top") else 1.0
        failure = f"{label} fell {100 * (before - value):.3g} points, from {before:.2%} to {value:.2%}; "
        failure += f"the limit is {100 * limit.max_drop:g}."
        failure += f" `max_drop: {passing(before - value, 'max')}` would have passed." if math.isfinite(value) else ""
        extra = {"reference": before, "drop": finite(before - value), "max_drop": limit.max_drop}
        yield Gate(label, value, "min", before - limit.max_drop, failure, details | extra)


def shape_gate(outputs: list[str]) -> Gate:
    failure = f"{', '.join(outputs)} is missing or has another shape than the reference's. No threshold passes that."
    return Gate("shapes", len(outputs), "max", 0, failure)


def judge(metrics: Metrics, comparisons: Mapping[str, Comparison]) -> list[Gate]:
    return [
        gate
        for name, limit, output in targets(metrics, comparisons)
        for gate in gates_for(name, limit, output, comparisons, measure(name, limit, comparisons[output]))
    ]
