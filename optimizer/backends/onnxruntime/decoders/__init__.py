"""Rewrites a decoder so that a step is cheap: fused attention that writes its cache in place, and one row of logits.

It takes and gives what it did, and one optional input more. Only the layout of its cache is its own.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from calibration.graphs.graph import tidy
from optimizer.backends.onnxruntime.decoders import attention, tokens
from optimizer.runtime.generation import DECODER_IDS, IDS, LOGITS, MASK, POSITIONS


@dataclass(frozen=True)
class FastDecoder:
    model: ir.Model
    # The compute nodes that each new node stands for.
    merged: dict[str, list[str]] = field(default_factory=dict)
    # Why its attention is not fused, or None if it is.
    unfused: str | None = None
    # No kernel of a step depends on the texts' length but through the mask's values, so one CUDA graph runs them all.
    static: bool = False

    @property
    def notes(self) -> dict[str, str]:
        return {"cache": f"copied at each step, since {self.unfused}" if self.unfused else "written in place"}


def _has_usual_ports(model: ir.Model) -> bool:
    logits = next(value for value in model.graph.outputs if value.name == LOGITS)
    sized = [isinstance(size, int) for size in logits.shape or ()][2:] == [True]
    types = {value.dtype for value in model.graph.inputs if value.name in (IDS, DECODER_IDS, MASK, POSITIONS)}
    return sized and logits.dtype == ir.DataType.FLOAT and types == {ir.DataType.INT64}


def rewrite(model: ir.Model, context: int, dtype: ir.DataType, *, joins_projections: bool) -> FastDecoder:
    """Return a decoder for up to `context` tokens, which replaces `model`. The device fuses attention in `dtype`."""
    if not _has_usual_ports(model):
        return FastDecoder(model, unfused="its tokens are not int64, or its logits are not FP32 rows of a known size")
    try:
        fused = attention.fuse(model.clone(), context, dtype, joins_projections=joins_projections)
    except attention.NoMatch as reason:
        tokens.narrow_logits(model, None)
        return FastDecoder(tidy(model), unfused=str(reason))
    tokens.narrow_logits(fused.model, fused.places)
    return FastDecoder(tidy(fused.model), fused.merged, static=fused.static)
