"""The precision that a graph asks of each of its compute nodes."""

from __future__ import annotations

import onnx_ir as ir

from calibration.graphs.cost import COMPUTE
from calibration.graphs.graph import MOVEMENT, attribute, name_of, operand
from calibration.precisions import FP32, INT8, PRECISIONS, UNKNOWN, Precision


def data_type(precision: Precision) -> ir.DataType:
    return ir.DataType[precision.onnx_type]


_FLOATS = {data_type(precision): name for name, precision in PRECISIONS.items() if not precision.quantized}
_INTEGER_KERNELS = ("QLinear", "QGemm", "QAttention", "MatMulInteger", "ConvInteger", "DynamicQuantize")


def is_integer_kernel(node: ir.Node) -> bool:
    return node.op_type.startswith(_INTEGER_KERNELS) and node.op_type != "DynamicQuantizeLinear"


def float_type(value: ir.Value | None) -> str:
    """Traced back to something that states it, since a runtime's optimised graph leaves most types out."""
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


def _dequantized(value: ir.Value | None) -> bool:
    node = value.producer() if value is not None else None
    while node is not None and node.op_type in MOVEMENT and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node is not None and node.op_type == "DequantizeLinear"


def asked(model: ir.Model) -> dict[str, str]:
    """The name of each compute node's precision, by the node's name."""

    def of(node: ir.Node) -> str:
        if is_integer_kernel(node) or all(map(_dequantized, node.inputs[:2])):
            return INT8.name
        first = node.inputs[0]
        return _FLOATS[first.dtype] if first is not None and first.dtype in _FLOATS else float_type(first)

    return {name_of(node): of(node) for node in model.graph.all_nodes() if node.op_type in COMPUTE}


def is_quantized(model: ir.Model) -> bool:
    return any(node.op_type == "DequantizeLinear" or is_integer_kernel(node) for node in model.graph.all_nodes())
