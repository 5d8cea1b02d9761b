"""Whether a graph normalises its own pixels, and so which range it takes them in."""

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph

_MOVES = (
    *("Cast", "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
    *("Gather", "Slice", "Split", "Concat", "Resize", "Pad"),
)


def _leading_affine(value: ir.Value) -> tuple[float, float]:
    """Return the gain and the offset that the graph applies to `value` before it computes anything else."""
    gain, offset = 1.0, 0.0
    while node := next((use.node for use in value.uses() if use.node.op_type != "Shape"), None):
        if node.op_type not in _MOVES:
            others = [graph.constant(operand) for operand in node.inputs if operand is not value]
            if len(others) != 1 or others[0] is None or not 0 < others[0].size <= 3:
                break
            term, first = float(np.mean(others[0])), node.inputs[0] is value
            match node.op_type:
                case "Mul":
                    gain, offset = gain * term, offset * term
                case "Div" if first and term:
                    gain, offset = gain / term, offset / term
                case "Add":
                    offset += term
                case "Sub" if first:
                    offset -= term
                case _:
                    break
        value = node.outputs[0]
    return gain, offset


def pixel_scale(value: ir.Value) -> float | None:
    """Return what pixels from 0 to 255 must be multiplied by for this input, if the graph does the rest itself."""
    gain, offset = _leading_affine(value)
    if gain <= 0:
        return None
    # Where the graph puts 0 is about mid-grey, if it centres its pixels at all.
    grey = -offset / gain
    if 64 < grey < 192 or (not offset and 0.9 < 255 * gain < 2.1):
        return 1.0
    return 1 / 255 if 0.1 < grey < 0.75 or (not offset and 254 < gain < 257) else None
