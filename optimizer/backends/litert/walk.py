"""Walks an ONNX graph for LiteRT: which layout each tensor has, and which Q/DQ pairs fold into integer operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import (
    Array,
    attribute,
    constant,
    data_input,
    name_of,
    operand,
    producer_of,
    sole_consumer,
)
from optimizer.backends.litert.flatbuffer import TO_LAST, WEIGHT, Grid, Tensor, Writer

_FUSED: dict[tuple[float, float], int] = {(0, np.inf): 1, (-1, 1): 2, (0, 6): 3}


class Unsupported(Exception):
    """This form of an operator has no equivalent. The message says which form."""


def shape_of(value: ir.Value) -> list[int]:
    if value.shape is None:
        raise Unsupported("of unknown rank")
    return [size if isinstance(size, int) else -1 for size in value.shape]


def grid_of(node: ir.Node) -> Grid:
    """Of a Q or DQ node. LiteRT's activations are signed, so an unsigned zero point moves down."""
    scale, zero = constant(node.inputs[1]), constant(operand(node, 2))
    if scale is None or scale.size > 1 or zero is None or zero.dtype.itemsize > 1:
        raise Unsupported("without one constant 8-bit grid")
    return float(scale.item()), int(zero.item()) - (128 if zero.dtype == np.uint8 else 0)


def fixed(value: ir.Value | None) -> Array | None:
    """A constant's values, dequantised if they are stored as integers."""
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


class Walk:
    def __init__(self, model: ir.Model, halved: set[str]) -> None:
        self.file, self._halved = Writer(), halved
        self.tensors = {value: self.file.tensor(name_of(value), shape_of(value)) for value in model.graph.inputs}

    def source(self, node: ir.Node, index: int = 0) -> Tensor:
        if (value := data_input(node, index)) not in self.tensors:
            raise Unsupported("on a constant" if fixed(value) is not None else "")
        return self.tensors[value]

    def read(self, node: ir.Node, index: int = 0, *, last: bool | None = None, integer: bool = False) -> Tensor:
        tensor = self.source(node, index)
        if last and len(tensor.shape) != 4:
            raise Unsupported("in other than two dimensions")
        return self.file.form(tensor, tensor.last if last is None else last, tensor.grid if integer else None)

    def operand(self, array: Array, like: Tensor) -> int:
        """A constant that broadcasts against `like`."""
        spread = array.reshape([1] * (4 - array.ndim) + list(array.shape)).transpose(TO_LAST) if like.last else array
        return self.file.constant(spread.astype(np.float32))

    def weights(self, node: ir.Node, order: Sequence[int], axis: int, *, integer: bool) -> tuple[int, Array | None]:
        """The node's weights with their axes in `order`, and their scales along the new `axis` if they are INT8."""
        weights = fixed(node.inputs[1])
        stored = producer_of(node.inputs[1], "DequantizeLinear")
        name = name_of(node)
        if weights is None or weights.ndim != len(order):
            raise Unsupported("without constant weights of the usual rank")
        if integer and stored and (scales := constant(stored.inputs[1])) is not None:
            integers, zero = constant(stored.inputs[0]), constant(operand(stored, 2))
            if integers is not None and integers.dtype == np.int8 and (zero is None or not zero.any()):
                scales = np.broadcast_to(scales, weights.shape[order[axis]])
                return self.file.constant(integers.transpose(order), name + WEIGHT, scales, axis), scales
        narrow = np.float16 if name in self._halved else np.float32
        return self.file.constant(weights.transpose(order).astype(narrow), name + WEIGHT), None

    def ending(self, node: ir.Node, *, activation: bool = True) -> tuple[list[ir.Value], int, Grid | None]:
        """The values that the node can write by itself, the activation that it then fuses, and their grid if any."""
        values, fused = [node.outputs[0]], 0
        if activation and (following := sole_consumer(values[0], "Relu", "Clip")) and clip_bounds(following) in _FUSED:
            values, fused = [*values, following.outputs[0]], _FUSED[clip_bounds(following)]
        quantize = sole_consumer(values[-1], "QuantizeLinear")
        return values, fused, grid_of(quantize) if quantize else None

    def write(self, values: Sequence[ir.Value], last: bool, grid: Grid | None = None) -> int:
        result = self.file.tensor(name_of(values[-1]), shape_of(values[-1]), last, grid)
        self.tensors.update(dict.fromkeys(values, result))
        return result.index

    def step(self, name: str, inputs: Sequence[int], like: Tensor, options: str = "", **values: Any) -> Tensor:
        """One of several operators that stand for a node, with a result in the form of `like`."""
        result = self.file.tensor(name.lower(), like.shape, like.last, like.grid)
        self.file.operator(name, inputs, result.index, options, **values)
        return result
