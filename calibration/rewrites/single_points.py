"""Keeps OpenVINO from fusing a number for each channel into an INT8 convolution that writes a single point.

With AVX-512 and any dynamic axis, that kernel gives wrong results for a batch of one, and right ones for larger
batches. Squeeze-and-excite blocks and classifiers have such convolutions.
"""

import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Editor, constant, producer_of

_BY_CHANNEL = frozenset({"Add", "Sub", "Mul", "Div", "PRelu", "BatchNormalization"})


def _applies_vector(node: ir.Node) -> bool:
    arrays = map(constant, node.inputs)
    return node.op_type in _BY_CHANNEL and any(array is not None and array.size > 1 for array in arrays)


def rewrite(model: ir.Model) -> ir.Model:
    """Put a pooling that changes nothing before each such node, in place. Returns `model`."""
    convs = [node for node in model.graph if node.op_type == "Conv" and producer_of(node.inputs[0], "DequantizeLinear")]
    if not convs or all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs):
        return model
    editor = Editor(graph.infer_types(model))
    # What these convolutions write, and what is computed from it value by value.
    fusable = {node.outputs[0] for node in convs if set(list(node.outputs[0].shape or ())[2:]) == {1}}
    for node in [node for node in model.graph if node.op_type != "Conv"]:
        if (source := next((value for value in node.inputs if value in fusable), None)) is None:
            continue
        if _applies_vector(node):
            sides = [1] * (len(source.shape or ()) - 2)
            apart = editor.add("MaxPool", [source], f"{node.name}/apart", source.dtype, kernel_shape=sides)
            node.replace_input_with(node.inputs.index(source), apart)
        elif list(node.outputs[0].shape or ())[1:] == list(source.shape or ())[1:]:
            fusable.add(node.outputs[0])
    return graph.tidy(model)
