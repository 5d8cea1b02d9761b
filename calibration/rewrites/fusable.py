"""Exact rewrites into the forms that runtimes have fused kernels for.

A rule changes the graph around one node in place, and returns whether it applied.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Editor, attribute, constant, data_input, producer_of, set_operator, sole_consumer

_BROADCASTS = ("Expand", "Unsqueeze", "Reshape", "Identity", "Cast", "Tile")


def _uniform_value(value: ir.Value | None) -> float | None:
    """Return the number that every element of `value` equals, if the graph alone shows that."""
    if (array := constant(value)) is not None:
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
    node = producer_of(value, *_BROADCASTS, "Where", "ConstantOfShape")
    if node is None:
        return None
    if node.op_type == "ConstantOfShape":
        return float(attribute(node, "value").numpy().flat[0]) if "value" in node.attributes else 0.0
    first = _uniform_value(node.inputs[0])
    if node.op_type == "Cast" and first not in (0, 1):
        return None
    return _uniform_value(node.inputs[1 if first else 2]) if node.op_type == "Where" and first is not None else first


def _drop_zero_mask(editor: Editor, node: ir.Node) -> bool:
    """Drop an attention mask that is zero everywhere."""
    add = producer_of(node.inputs[0], "Add") if node.op_type == "Softmax" else None
    if add is None or _uniform_value(add.inputs[1]) != 0 or data_input(add).shape is None:
        return False
    if data_input(add).shape != add.outputs[0].shape and not _is_scores(add):
        return False
    node.replace_input_with(0, add.inputs[0])
    return True


def _is_scores(add: ir.Node) -> bool:
    scaled = producer_of(add.inputs[0], "Mul", "Div")
    product = producer_of(scaled.inputs[0] if scaled else add.inputs[0], "MatMul")
    return product is not None and len(data_input(add).shape or ()) == 4


def _reorder_gelu(editor: Editor, node: ir.Node) -> bool:
    """Rewrite x * (0.5 * (1 + erf)) as (x * (1 + erf)) * 0.5, the order that is recognised as GELU."""
    total = sole_consumer(node.outputs[0], "Add") if node.op_type == "Erf" else None
    halving = total and sole_consumer(total.outputs[0], "Mul")
    product = halving and sole_consumer(halving.outputs[0], "Mul")
    if total is None or halving is None or product is None:
        return False
    half = next((v for v in halving.inputs if v is not total.outputs[0]), None)
    source = next((v for v in product.inputs if v is not halving.outputs[0]), None)
    if (array := constant(half)) is None or array.shape != () or array != 0.5 or source is None:
        return False
    for target, inputs in ((halving, (source, total.outputs[0])), (product, (halving.outputs[0], half))):
        for index, value in enumerate(inputs):
            target.replace_input_with(index, value)
    halving.outputs[0].shape = product.outputs[0].shape
    return True


def _mean_to_pool(editor: Editor, node: ir.Node) -> bool:
    """Rewrite a mean over height and width as a pooling, which has integer and channel-last kernels."""
    if node.op_type != "ReduceMean" or len(data_input(node).shape or ()) != 4 or not attribute(node, "keepdims", 1):
        return False
    axes = graph.reduction_axes(node)
    if axes is None or sorted(np.asarray(axes) % 4) != [2, 3] or data_input(node).dtype != ir.DataType.FLOAT:
        return False
    set_operator(node, "GlobalAveragePool", inputs=1)
    return True


def _counter_shape(index: ir.Value | None) -> list[Any] | None:
    """If `index` is 0, 1, 2 and so on, broadcast along new axes, return its shape before the broadcast."""
    column = producer_of(index, "Unsqueeze")
    spread = column and producer_of(column.inputs[0], "Expand")
    placed = spread and producer_of(spread.inputs[0], "Unsqueeze")
    count = placed and producer_of(placed.inputs[0], "Range")
    if placed is None or count is None or constant(count.inputs[0]) != 0 or constant(count.inputs[2]) != 1:
        return None
    return list(placed.outputs[0].shape or ())


def _simplify_mask_gather(editor: Editor, node: ir.Node) -> bool:
    """Replace the GatherND by which Transformers reads a whole padding mask in order: no CUDA graph can hold it."""
    pairs = producer_of(node.inputs[1], "Concat") if node.op_type == "GatherND" else None
    shape = data_input(node).shape if pairs else None
    if pairs is None or shape is None or len(shape) != 2 or attribute(node, "batch_dims", 0):
        return False
    rows, columns = shape
    in_order = list(map(_counter_shape, pairs.inputs)) == [[rows, 1, 1, 1], [1, 1, 1, columns]]
    if not in_order or shape.has_unknown_dim() or list(node.outputs[0].shape or ()) != [rows, 1, 1, columns]:
        return False
    set_operator(node, "Unsqueeze", inputs=2)
    editor.set_input(node, 1, np.array([1, 2], np.int64), f"{node.outputs[0].name}/axes")
    return True


def _scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.flat[0]) if array is not None and array.shape in ((), (1,)) else None


def _add_into_bias(editor: Editor, node: ir.Node) -> bool:
    """Fold what is added to each of a convolution's channels into its bias, so that the activation can join it."""
    conv = producer_of(node.inputs[0], "Conv") if node.op_type == "Add" else None
    if conv is None or sole_consumer(conv.outputs[0], "Add") is None or node.outputs[0].is_graph_output():
        return False
    weight, shift, given = constant(conv.inputs[1]), constant(node.inputs[1]), graph.operand(conv, 2)
    if weight is None or shift is None:
        return False
    bias = np.zeros(len(weight), weight.dtype) if given is None else constant(given)
    channels = (1, len(weight), *[1] * (weight.ndim - 2))
    if bias is None or np.broadcast_shapes(shift.shape, channels) != channels:
        return False
    editor.set_input(conv, 2, bias + shift.reshape(-1), f"{node.outputs[0].name}/bias")
    node.outputs[0].replace_all_uses_with(conv.outputs[0])
    return True


def _spelt_out_hard_swish(editor: Editor, node: ir.Node) -> bool:
    """Rewrite x * clip(x + 3, 0, 6) / 6 as x * HardSigmoid(x), which reads the tensor half as often."""
    product = producer_of(node.inputs[0], "Mul") if node.op_type == "Div" else None
    clip = product and producer_of(product.inputs[1], "Clip")
    shift = clip and producer_of(clip.inputs[0], "Add")
    if product is None or clip is None or shift is None or shift.inputs[0] is not product.inputs[0]:
        return False
    numbers = [_scalar(value) for value in (shift.inputs[1], *clip.inputs[1:], node.inputs[1])]
    private = sole_consumer(clip.outputs[0], "Mul") and sole_consumer(product.outputs[0], "Div")
    source = data_input(shift)
    if numbers != [3, 0, 6, 6] or not private or not source.shape or source.dtype != ir.DataType.FLOAT:
        return False
    set_operator(clip, "HardSigmoid", inputs=1)
    clip.replace_input_with(0, source)
    clip.attributes.update({"alpha": ir.AttrFloat32("alpha", 1 / 6), "beta": ir.AttrFloat32("beta", 0.5)})
    set_operator(node, "Mul", inputs=2)
    node.replace_input_with(0, source)
    node.replace_input_with(1, clip.outputs[0])
    return True


RULES: tuple[Callable[[Editor, ir.Node], bool], ...] = (
    _drop_zero_mask,
    _reorder_gelu,
    _mean_to_pool,
    _simplify_mask_gather,
    _add_into_bias,
    _spelt_out_hard_swish,
)


def rewrite(model: ir.Model) -> ir.Model:
    """Apply to each node the first rule that fits, in place. Returns `model`."""
    editor = Editor(model)
    for node in list(model.graph):
        for rule in RULES:
            if rule(editor, node):
                break
    return graph.tidy(model)
