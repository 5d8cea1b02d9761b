"""The inputs whose values decide the shape of some tensor."""

import onnx_ir as ir

from calibration.graphs.graph import name_of, subgraphs

# By operator, the first of the inputs that give sizes.
_SIZES_FROM = dict.fromkeys(("ConstantOfShape", "Range", "HannWindow", "HammingWindow", "BlackmanWindow"), 0)
_SIZES_FROM |= dict.fromkeys(("Reshape", "Expand", "Slice", "Tile", "Pad", "Resize", "TopK", "Split", "OneHot"), 1)
_SIZES_FROM |= dict.fromkeys(("Squeeze", "Unsqueeze", "DFT", "STFT", "Col2Im", "CenterCropPad", "AffineGrid"), 1)
_SIZES_FROM |= {"NonMaxSuppression": 2}


def shape_inputs(model: ir.Model) -> set[str]:
    """Return the names of the inputs whose values decide a shape or control flow."""
    deciding: set[ir.Value | None] = set()
    for node in reversed(list(model.graph.all_nodes())):
        if any(subgraphs(node)) or (node.op_type not in ("Shape", "Size") and not deciding.isdisjoint(node.outputs)):
            deciding.update(node.inputs)
        deciding.update(node.inputs[_SIZES_FROM.get(node.op_type, len(node.inputs)) :])
    return {name_of(value) for value in model.graph.inputs if value in deciding}
