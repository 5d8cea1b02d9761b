"""Rewrites a decoder so that a step is cheap: fused attention that writes its cache in place, and one row of logits.

It takes and gives what it did, and one optional input more. Only the layout of its cache is its own.
"""

from dataclasses import dataclass, field

import onnx_ir as ir

from calibration.graphs.graph import tidy
from optimizer.backends.onnxruntime.decoders import attention, tokens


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


def rewrite(model: ir.Model, context: int, dtype: ir.DataType, *, joins_projections: bool) -> FastDecoder:
    """Return the decoder for texts of up to `context` tokens. `dtype` is the one that the device fuses attention in."""
    try:
        fused = attention.fuse(model.clone(), context, dtype, joins_projections=joins_projections)
    except attention.NoMatch as reason:
        tokens.narrow_logits(plain := model.clone(), None)
        return FastDecoder(tidy(plain), unfused=str(reason))
    tokens.narrow_logits(fused.model, fused.places)
    return FastDecoder(tidy(fused.model), fused.merged, static=fused.static)
