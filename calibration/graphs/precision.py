"""The precision that a graph asks of each of its compute nodes."""

from __future__ import annotations

import onnx_ir as ir

from calibration.graphs.cost import COMPUTE
from calibration.graphs.graph import MOVEMENT, attribute, name_of, operand
from calibration.precisions import FP8, FP32, INT4, INT8, PRECISIONS, UNKNOWN, Precision


def data_type(precision: Precision) -> ir.DataType:
    return ir.DataType[precision.onnx_type]


_FLOATS = {data_type(precision): name for name, precision in PRECISIONS.items() if not precision.quantized}
_INTEGER_KERNELS = ("QLinear", "QGemm", "QAttention", "MatMulInteger", "ConvInteger", "DynamicQuantize")


def is_integer_kernel(node: ir.Node) -> bool:
    return node.op_type.startswith(_INTEGER_KERNELS) and node.op_type != "DynamicQuantizeLinear"


def float_type(value: ir.Value | None) -> str:
    """Return the precision of `value`, traced back to what states it: an optimised graph leaves most types out."""
    while value is not None:
        node = value.producer()
        if node is None:
            dtype = value.const_value.dtype if value.const_value is not None else value.dtype
            return _FLOATS.get(dtype, UNKNOWN) if dtype else UNKNOWN
        if node.op_type == "Cast":
            return _FLOATS.get(ir.DataType(attribute(node, "to")), UNKNOWN)
        if is_integer_kernel(node) and node.op_type not in ("MatMulInteger", "ConvInteger"):
            return FP32.name
        if value.dtype in _FLOATS and node.op_type in ("If", "Loop", "Scan", "ConstantOfShape"):
            return _FLOATS[value.dtype]
        value = operand(node, 1 if node.op_type in ("DequantizeLinear", "Where") else 0)
    return UNKNOWN


def _dequantizer(value: ir.Value | None) -> ir.Node | None:
    node = value.producer() if value is not None else None
    while node is not None and node.op_type in MOVEMENT and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _stored_precision(node: ir.Node) -> str:
    """Return the precision that a DequantizeLinear reads."""
    stored = next((v.dtype for v in (operand(node, 2), node.inputs[0]) if v is not None and v.dtype), ir.DataType.INT8)
    return FP8.name if stored.name.startswith("FLOAT8") else INT4.name if stored.bitwidth == 4 else INT8.name


def packed_precision(node: ir.Node) -> str:
    """Return the precision of the weights of ONNX Runtime's MatMulNBits."""
    return INT4.name if attribute(node, "bits", 4) <= INT4.bits else INT8.name


def node_precisions(model: ir.Model) -> dict[str, str]:
    """Return each compute node's precision by its name. With weights in blocks or tables, it is the weights'."""

    def precision_of(node: ir.Node) -> str:
        if is_integer_kernel(node):
            return INT8.name
        if node.op_type == "MatMulNBits":
            return packed_precision(node)
        inputs, weights = (_dequantizer(operand(node, index)) for index in (0, 1))
        blocked = weights and attribute(weights, "block_size")
        if weights and (inputs or blocked or any(node.op_type == "Gather" for node in weights.successors())):
            return _stored_precision(weights)
        first = node.inputs[0]
        return _FLOATS[first.dtype] if first is not None and first.dtype in _FLOATS else float_type(first)

    return {name_of(node): precision_of(node) for node in model.graph.all_nodes() if node.op_type in COMPUTE}


def quantized_in(model: ir.Model) -> set[str]:
    """Return the precisions that any of the model's tensors are quantised to."""
    nodes = list(model.graph.all_nodes())
    found = {_stored_precision(node) for node in nodes if node.op_type == "DequantizeLinear"}
    found |= {packed_precision(node) for node in nodes if node.op_type == "MatMulNBits"}
    return found | {INT8.name} if any(map(is_integer_kernel, nodes)) else found


def is_quantized(model: ir.Model) -> bool:
    return bool(quantized_in(model))
