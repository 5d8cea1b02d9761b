"""Exact rewrites that steer ONNX Runtime to its faster CPU kernels, with no session option for a server to forget."""

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, constant, is_constant, operand, producer_of, sole_consumer, tidy
from calibration.quantize.qdq import shield_float_layers
from calibration.rewrites import grouped_attention, packed
from calibration.rewrites.packed import DOMAIN


def _requantize_to_uint8(editor: Editor, node: ir.Node) -> bool:
    """Move an int8 Q/DQ pair to uint8, which x86 has integer kernels for. Other quantisers often write int8."""
    pair, value = [node, *node.successors()], node.outputs[0]
    zeros = [zero for member in pair if (zero := constant(operand(member, 2))) is not None and zero.dtype == np.int8]
    if len(zeros) < len(pair) or is_constant(node.inputs[0]) or value.is_graph_output():
        return False
    if any(member.op_type != "DequantizeLinear" for member in pair[1:]):
        return False
    for member, zero in zip(pair, zeros, strict=True):
        editor.set_input(member, 2, (zero.astype(np.int16) + 128).astype(np.uint8), f"{value.name}/unsigned")
        member.attributes.pop("output_dtype", None)
    value.type = ir.TensorType(ir.DataType.UINT8)
    return True


def _fuse_matmul_bias(editor: Editor, node: ir.Node) -> bool:
    """Make one kernel of a Q/DQ MatMul and its bias. The runtime's own fusion adds the bias in a separate pass."""
    left, right = (producer_of(value, "DequantizeLinear") for value in node.inputs)
    add = sole_consumer(node.outputs[0], "Add")
    # Nor does it make one for a product that is an output, and that a Q node reads too.
    published = node.outputs[0].is_graph_output()
    if left is None or right is None or not (add or published) or attribute(right, "axis", 1) not in (1, -1):
        return False
    bias = add.inputs[1 - add.inputs.index(node.outputs[0])] if add else None
    weights = constant(right.inputs[0])
    step = constant(left.inputs[1])
    if weights is None or step is None or attribute(right, "block_size", 0):
        return False
    if weights.dtype != np.int8 or weights.ndim != 2 or step.dtype != np.float32 or step.ndim:
        return False
    if add and getattr(constant(bias), "shape", None) != weights.shape[1:]:
        return False
    node.domain = DOMAIN
    node.op_type = "MatMulIntegerToFloat"
    editor.model.opset_imports[DOMAIN] = 1
    node.resize_inputs(7)
    for index, value in enumerate([*(operand(side, part) for part in range(3) for side in (left, right)), bias]):
        node.replace_input_with(index, value)
    if add:
        result, biased = node.outputs[0], add.outputs[0]
        biased.replace_all_uses_with(result, replace_graph_outputs=True)
        result.name, biased.name = biased.name, result.name
    return True


def _block_transpose_fusion(editor: Editor, node: ir.Node) -> bool:
    """Put a copy between an FP16 Transpose of leading axes and a MatMul, since the runtime crashes fusing them."""
    result, order = node.outputs[0], list(attribute(node, "perm", ()))
    products = [use for use in result.uses() if use.node.op_type == "MatMul"]
    if result.dtype != ir.DataType.FLOAT16 or not products or order[:-2] == sorted(order)[:-2]:
        return False
    copy = editor.add("Sum", [result], f"{result.name}/copy", result.dtype)
    for product, index in products:
        product.replace_input_with(index, copy)
    return True


def _block_skip_norm_fusion(editor: Editor, node: ir.Node) -> bool:
    """Make the Add before a norm a Sum, since SkipLayerNormalization takes several times as long as the two apart."""
    add = producer_of(node.inputs[0], "Add")
    if add is None or add.outputs[0].dtype != ir.DataType.FLOAT or any(map(is_constant, add.inputs)):
        return False
    add.op_type = "Sum"
    return True


def _divide_by_root(editor: Editor, node: ir.Node) -> bool:
    """Divide by the root where exports multiply by its reciprocal, so that the runtime fuses RMS normalisation."""
    root, product = producer_of(node.inputs[0], "Sqrt"), sole_consumer(node.outputs[0], "Mul")
    if root is None or product is None or product.inputs[0] is node.outputs[0]:
        return False
    product.op_type = "Div"
    product.replace_input_with(1, root.outputs[0])
    return True


def _rewrite_matmul(editor: Editor, node: ir.Node) -> bool:
    return _fuse_matmul_bias(editor, node) or grouped_attention.share_heads(editor, node)


_RULES = {
    "QuantizeLinear": _requantize_to_uint8,
    "MatMul": _rewrite_matmul,
    "Reciprocal": _divide_by_root,
    "LayerNormalization": _block_skip_norm_fusion,
    "Transpose": _block_transpose_fusion,
}


def rewrite(model: ir.Model) -> ir.Model:
    """Return the rewritten model, which replaces `model`."""
    editor = Editor(packed.rewrite(model))
    changed = [_RULES[node.op_type](editor, node) for node in list(model.graph) if node.op_type in _RULES]
    return shield_float_layers(tidy(model) if any(changed) else model)
