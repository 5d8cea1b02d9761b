"""The state of a conversion to LiteRT: each tensor's layout, and the Q/DQ pairs that fold into integer operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Array, attribute, constant, name_of, operand, producer_of, sole_consumer
from optimizer.backends.litert.flatbuffer import TO_NHWC, WEIGHT_SUFFIX, FlatbufferWriter, LiteTensor, QuantParams

_FUSED_ACTIVATIONS: dict[tuple[float, float], int] = {(0, np.inf): 1, (-1, 1): 2, (0, 6): 3}


class Unsupported(Exception):
    """This form of an operator has no equivalent. The message says which form."""


def shape_of(value: ir.Value) -> list[int]:
    if value.shape is None:
        raise Unsupported("of unknown rank")
    return [size if isinstance(size, int) else -1 for size in value.shape]


def quant_params(node: ir.Node) -> QuantParams:
    """Return a Q or DQ node's scale and zero point. LiteRT's activations are signed, so an unsigned one moves down."""
    scale, zero = constant(node.inputs[1]), constant(operand(node, 2))
    if scale is None or scale.size > 1 or zero is None or zero.dtype.itemsize > 1:
        raise Unsupported("without one constant 8-bit grid")
    return float(scale.item()), int(zero.item()) - (128 if zero.dtype == np.uint8 else 0)


def float_constant(value: ir.Value | None) -> Array | None:
    """Return a constant's values, dequantised if they are stored as integers."""
    node = producer_of(value, "DequantizeLinear")
    if node is None or (integers := constant(node.inputs[0])) is None:
        return constant(value)
    along = [-1 if axis == attribute(node, "axis", 1) % max(integers.ndim, 1) else 1 for axis in range(integers.ndim)]
    scales, zero = (np.reshape(0 if (a := constant(operand(node, i))) is None else a, along) for i in (1, 2))
    return np.asarray((integers.astype(np.float64) - zero) * scales, np.float32)


def clip_bounds(node: ir.Node) -> tuple[float, float]:
    if node.op_type == "Relu":
        return 0, np.inf
    given = [(operand(node, index), default) for index, default in ((1, -np.inf), (2, np.inf))]
    bounds = [np.array(default) if value is None else constant(value) for value, default in given]
    if bounds[0] is None or bounds[1] is None:
        raise Unsupported("with computed bounds")
    return float(bounds[0].item()), float(bounds[1].item())


class Converter:
    def __init__(self, model: ir.Model, fp16_nodes: set[str]) -> None:
        self.file, self._fp16_nodes = FlatbufferWriter(), fp16_nodes
        self.tensors = {value: self.file.tensor(name_of(value), shape_of(value)) for value in model.graph.inputs}

    def source(self, node: ir.Node, index: int = 0) -> LiteTensor:
        if (value := graph.data_input(node, index)) not in self.tensors:
            raise Unsupported("on a constant" if float_constant(value) is not None else "")
        return self.tensors[value]

    def read(self, node: ir.Node, index: int = 0, *, nhwc: bool | None = None, integer: bool = False) -> LiteTensor:
        tensor = self.source(node, index)
        if nhwc and len(tensor.shape) != 4:
            raise Unsupported("in other than two dimensions")
        return self.file.convert(tensor, tensor.nhwc if nhwc is None else nhwc, tensor.grid if integer else None)

    def operand(self, array: Array, like: LiteTensor) -> int:
        """Add a constant that broadcasts against `like`, and return its index."""
        spread = array.reshape([1] * (4 - array.ndim) + list(array.shape)).transpose(TO_NHWC) if like.nhwc else array
        return self.file.constant(spread.astype(np.float32))

    def weights(self, node: ir.Node, order: Sequence[int], axis: int, *, integer: bool) -> tuple[int, Array | None]:
        """Add the node's weights, with axes in `order`. Return their index, and any INT8 scales on the new `axis`."""
        weights = float_constant(node.inputs[1])
        stored = producer_of(node.inputs[1], "DequantizeLinear")
        name = name_of(node)
        if weights is None or weights.ndim != len(order):
            raise Unsupported("without constant weights of the usual rank")
        if integer and stored and (scales := constant(stored.inputs[1])) is not None:
            integers, zero = constant(stored.inputs[0]), constant(operand(stored, 2))
            if integers is not None and integers.dtype == np.int8 and (zero is None or not zero.any()):
                scales = np.broadcast_to(scales, weights.shape[order[axis]])
                return self.file.constant(integers.transpose(order), name + WEIGHT_SUFFIX, scales, axis), scales
        narrow = np.float16 if name in self._fp16_nodes else np.float32
        return self.file.constant(weights.transpose(order).astype(narrow), name + WEIGHT_SUFFIX), None

    def fused_outputs(
        self, node: ir.Node, *, activation: bool = True
    ) -> tuple[list[ir.Value], int, QuantParams | None]:
        """Return the values that the node can write by itself, the activation that it fuses, and their grid if any."""
        values, fused = [node.outputs[0]], 0
        following = sole_consumer(values[0], "Relu", "Clip") if activation else None
        if following and clip_bounds(following) in _FUSED_ACTIVATIONS:
            values, fused = [*values, following.outputs[0]], _FUSED_ACTIVATIONS[clip_bounds(following)]
        quantize = sole_consumer(values[-1], "QuantizeLinear")
        return values, fused, quant_params(quantize) if quantize else None

    def write(self, values: Sequence[ir.Value], nhwc: bool, grid: QuantParams | None = None) -> int:
        result = self.file.tensor(name_of(values[-1]), shape_of(values[-1]), nhwc, grid)
        self.tensors.update(dict.fromkeys(values, result))
        return result.index

    def emit(self, name: str, inputs: Sequence[int], like: LiteTensor, options: str = "", **values: Any) -> LiteTensor:
        """Add one of several operators that stand for a node, and return its result, in the form of `like`."""
        result = self.file.tensor(name.lower(), like.shape, like.nhwc, like.grid)
        self.file.operator(name, inputs, result.index, options, **values)
        return result
