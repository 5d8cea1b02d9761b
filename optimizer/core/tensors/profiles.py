"""Shape profiles as a recipe writes them, or as they follow from its data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from statistics import mode
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from optimizer.core.options import Options
from optimizer.runtime import Feed, InputError, Signature, Tensor, suggest
from optimizer.runtime.profiles import CORNERS, Profile
from optimizer.runtime.tensors import batch_axis, spell

# The bounds on a batch for throughput: its rows, its tokens, and the values of any one input or output.
_MOST_ROWS, _MOST_TOKENS, _MOST_VALUES = 256, 2**14, 2**24


def _sizes(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\s*x\s*\d+)*\s*", value):
        return [int(size) for size in value.split("x")]
    return [value] if isinstance(value, int) else value


def named_sizes(value: Any) -> Any:
    """Return trtexec's `x:1x3x224x224,y:1x8` as a mapping."""
    if not isinstance(value, str):
        return value
    pairs = [part.strip().rpartition(":") for part in value.split(",")]
    if not all(name for name, _, _ in pairs):
        raise ValueError(f"`{value}` is not a list of shapes. Write it like `x:1x3x224x224,mask:1x128`.")
    return {name.strip("'\""): sizes for name, _, sizes in pairs}


Sizes = Annotated[tuple[int, ...], BeforeValidator(_sizes, json_schema_input_type=list[int] | str | int)]


class Span(Options):
    min: Sizes
    """The smallest shape."""
    opt: Sizes
    """The shape to optimise for, and to time."""
    max: Sizes
    """The largest shape."""
    values: bool = False
    """These bound the values of a shape tensor, not its shape."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max differ in length. Give each a size for every axis.")
        for axis, (low, typical, high) in enumerate(zip(self.min, self.opt, self.max, strict=True)):
            if not (low <= typical <= high and (self.values or low >= 0)):
                raise ValueError(f"axis {axis} has min {low}, opt {typical}, max {high}. Keep 0 <= min <= opt <= max.")
        return self


def _by_input(value: Any) -> Any:
    value = named_sizes(value)
    if not isinstance(value, dict):
        return value
    if value.keys() == set(CORNERS) and all(isinstance(v, str) and ":" in v for v in value.values()):
        corners = {corner: named_sizes(text) for corner, text in value.items()}
        names = dict.fromkeys(name for shapes in corners.values() for name in shapes)
        return {name: {c: shapes[name] for c, shapes in corners.items() if name in shapes} for name in names}
    return {name: span if isinstance(span, dict) else dict.fromkeys(CORNERS, span) for name, span in value.items()}


WrittenProfile = Annotated[
    dict[str, Span], BeforeValidator(_by_input, json_schema_input_type=dict[str, Span | Sizes] | str)
]


def may_be_shape_tensor(tensor: Tensor) -> bool:
    shape = tensor.shape
    return tensor.dtype.startswith("int") and shape is not None and not tensor.dynamic and len(shape) <= 1


def resolve(written: Mapping[str, Span], inputs: Signature, where: str) -> Profile:
    """Check a written profile against the model."""
    tensors = {tensor.name: tensor for tensor in inputs}
    profile: Profile = {}
    for name, span in written.items():
        if name not in tensors:
            raise InputError(f"{where}: the model has no input `{name}`. {suggest(name, tensors)}")
        tensor = tensors[name]
        profile[name] = {corner: list(getattr(span, corner)) for corner in CORNERS}
        admitted = tensor.admits(span.min) and tensor.admits(span.max)
        if (span.values or not admitted) and may_be_shape_tensor(tensor) and len(span.min) == (tensor.shape or (1,))[0]:
            profile[name]["values"] = True
        elif span.values or not admitted:
            raise InputError(
                f"{where}: {spell(span.min)} to {spell(span.max)} does not fit the model's input {tensor}. "
                "Only its named axes can vary."
            )
    if missing := [tensor for tensor in inputs if tensor.dynamic and tensor.name not in profile]:
        raise InputError(f"{where}: the input {missing[0]} is dynamic. Give it a min, opt and max too.")
    return profile


def measure(feed: Feed, inputs: Signature) -> dict[str, list[int]]:
    """Return what a profile bounds, for each input: its shape, or its values if it may be a shape tensor."""
    by_value = {t.name for t in inputs if may_be_shape_tensor(t)}
    return {t.name: feed[t.name].ravel().tolist() if t.name in by_value else list(feed[t.name].shape) for t in inputs}


def infer(seen: Iterable[Mapping[str, Sequence[int]]], inputs: Signature, opt_batch: int | None = None) -> Profile:
    """Return the span of the measured batches, with a batch of one as `min`.

    `opt` is the commonest shapes of one batch, since sizes that depend on each other fit only as they were seen.
    """
    seen, profile = list(seen), {}
    usual = dict(mode(tuple((name, tuple(sizes)) for name, sizes in batch.items()) for batch in seen))
    # Where an input has its batch on another axis, as a recurrent state does, only what was seen is known to fit.
    batched = not any(batch_axis(tensor, inputs) for tensor in inputs)
    for tensor in inputs:
        if tensor.dynamic or may_be_shape_tensor(tensor):
            axes = list(zip(*(batch[tensor.name] for batch in seen), strict=True))
            span: dict[str, Any] = {"min": [*map(min, axes)], "opt": list(usual[tensor.name]), "max": [*map(max, axes)]}
            if not tensor.dynamic:
                span["values"] = True
            elif tensor.shape and isinstance(tensor.shape[0], str):
                span["min"][0] = 1 if batched else span["min"][0]
                if opt_batch and batched:
                    span["opt"][0], span["max"][0] = opt_batch, max(span["max"][0], opt_batch)
            elif tensor.shape:
                span["min"][0] = span["opt"][0] = span["max"][0] = tensor.shape[0]
            profile[tensor.name] = span
    return profile


def values_per_sample(tensors: Signature, length: int) -> int:
    """Return the size of the largest one's row, if each axis that the model does not fix has this length."""
    return max(prod(n if isinstance(n, int) else length for n in (tensor.shape or ())[1:]) for tensor in tensors)


def for_throughput(profile: Profile, inputs: Signature, outputs: Signature, *, text: bool) -> list[Profile]:
    """Return profiles of the larger batches that keep a GPU busy, for texts or for samples of one size."""
    tensors, spans = (*inputs, *outputs), list(profile.values())
    if len(spans) != len(inputs) or not all(t.shape and isinstance(t.shape[0], str) for t in tensors):
        return []
    if any(span.get("values") or span["min"][0] != 1 for span in spans):
        return []
    if not text and any(span["min"][1:] != span["max"][1:] for span in spans):
        return []
    found = []
    shortest, longest = spans[0]["min"][-1], spans[0]["max"][-1]
    for length in (longest, longest // 4) if text and longest // 4 >= max(shortest, 32) else (longest,):
        values = values_per_sample(tensors, length)
        rows = min(_MOST_ROWS, _MOST_VALUES // values, _MOST_TOKENS // length if text else _MOST_ROWS)
        if rows >= 2 * spans[0]["max"][0]:
            rows = 1 << (rows.bit_length() - 1)
            largest = {name: [rows, length] if text else [rows, *span["max"][1:]] for name, span in profile.items()}
            found.append(
                {name: {"min": profile[name]["min"], "opt": shape, "max": shape} for name, shape in largest.items()}
            )
    return found
