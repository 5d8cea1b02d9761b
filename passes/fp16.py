"""`fp16`: FP16 or BF16, with what would overflow or underflow kept in FP32."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from calibration.precisions import FP16, lowest
from optimizer.api import Context, Names, Options, Pass
from optimizer.core.options import AnyCase
from optimizer.runtime import InputError, suggest
from optimizer.runtime.batching import rebatch
from passes.calibrate import load_statistics

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.half import Converted


class Fp16Options(Options):
    dtype: Annotated[Literal["fp16", "bf16"], AnyCase] = "fp16"
    """BF16 has FP32's range and fewer digits. It needs aotinductor, or a GPU and not TensorRT 8."""
    exclude: Names = ()
    """Operators, node names or wildcards to keep in FP32."""
    headroom: float = Field(2.0, ge=1)
    """Keep a tensor in FP32 if so many times its calibrated peak would overflow."""


def check_patterns(model: ir.Model, option: str, patterns: Iterable[str]) -> None:
    """Raise if a pattern matches no node, which is a mistake that would otherwise go unnoticed."""
    from calibration.graphs.graph import matches, name_of

    nodes = list(model.graph.all_nodes())
    for pattern in patterns:
        if not any(matches(node, [pattern]) for node in nodes):
            names = {*map(name_of, nodes), *(node.op_type for node in nodes)}
            raise InputError(f"{option}: `{pattern}` matches no node or operator. {suggest(pattern, names)}")


def _convert(options: Fp16Options, context: Context) -> Converted:
    from calibration import half

    model = context.load_model()
    check_patterns(model, "exclude", options.exclude)
    peaks = load_statistics(context).peaks() if "statistics" in context.inputs else None
    return half.convert(model, options.dtype, peaks=peaks, exclude=options.exclude, headroom=options.headroom)


def run(options: Fp16Options, context: Context) -> None:
    before = context.inputs["model"].model
    if before.opaque and options.exclude:
        raise InputError(f"`exclude` names ONNX nodes, and there are none: {before.opaque}. Remove it.")
    model, kept = (context.load_model(), {}) if before.opaque else _convert(options, context)
    precision = before.precision if lowest([before.precision]).quantized else options.dtype
    context.give_model(model, precision=precision, reasons=before.reasons | kept)
    context.notes |= {"kept_in_fp32": kept, "calibrated": "statistics" in context.inputs}


def describe_overflows(context: Context[Any], kept: Iterable[str]) -> list[str]:
    """Return lines that name the first tensor beyond FP16's range, and the nodes that must then stay FP32."""
    from calibration import half
    from calibration.graphs.graph import name_of
    from calibration.statistics.collect import collect

    model, inputs = context.load_model(), context.inputs["model"].inputs
    batches = (feed for batch in context.data["diagnosis"].batches(inputs) for feed, _ in rebatch(batch.feed, inputs))
    peaks = collect(model, half.needs(model), batches).peaks()
    large = [value for node in model.graph for value in node.outputs if peaks.get(value.name or "", 0) > FP16.largest]
    if not large:
        return [f"No tensor overflows FP16: the largest reaches {max(peaks.values(), default=0):.4g}."]
    first, source = name_of(large[0]), name_of(large[0].producer())
    lines = [f"The first tensor to overflow FP16 is {first} (from {source}), at {peaks[first]:.4g}."]
    safe = set(kept)
    exposed = [name for name in half.convert(model, peaks=peaks).kept if name not in safe]
    if not exposed:
        return [*lines, "It is kept in FP32, as is every other that overflows."]
    advice = "Put `calibrate` before this entry, with data like this, or keep these in FP32:"
    return [*lines, advice, "", "  - fp16:", f"      exclude: {json.dumps(exposed, ensure_ascii=False)}"]


def diagnose(options: Fp16Options, context: Context) -> list[str]:
    if options.dtype != FP16.name:
        return ["BF16 has FP32's range."]
    return describe_overflows(context, _convert(options, context).kept)


PASS = Pass(
    Fp16Options,
    run,
    takes=("model",),
    may_take=("statistics",),
    gives=("model",),
    tools=("onnx", "onnx-ir"),
    diagnose=diagnose,
    keeps_statistics=True,
)
