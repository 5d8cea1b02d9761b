"""One view of every node that multiplies by constant weights: Conv, ConvTranspose, Gemm and MatMul."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Array, Editor, attribute, constant, data_input, is_constant, name_of, operand


@dataclass(frozen=True)
class ConvWindow:
    """The patch of its input that a convolution reads for one output position."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]


class InputSlot(NamedTuple):
    """One input of a node."""

    node: ir.Node
    position: int


@dataclass(frozen=True)
class WeightedLayer:
    """A node with constant weights, seen as a matrix of (groups, outputs, inputs, taps), counted per group."""

    node: ir.Node

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def input(self) -> ir.Value:
        return data_input(self.node)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type in ("Conv", "ConvTranspose")

    @property
    def channel_axis(self) -> int:
        return 1 if self.is_conv else -1

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def weight(self) -> Array:
        weight = constant(self.node.inputs[1])
        assert weight is not None
        return weight

    @property
    def output_axis(self) -> int:
        """The axis of the stored weights that counts output channels."""
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB", 0) else 1

    @property
    def input_channels(self) -> int:
        return int(self.weight.shape[1] * self.groups if self.output_axis == 0 else self.weight.shape[0])

    @property
    def output_channels(self) -> int:
        return int(self.weight.shape[0] if self.output_axis == 0 else self.weight.shape[1] * self.groups)

    @property
    def window(self) -> ConvWindow | None:
        kernel = self.weight.shape[2:]
        if self.node.op_type != "Conv" or prod(kernel) == 1:
            return None
        ones = (1,) * len(kernel)
        dilations = tuple(attribute(self.node, "dilations", ones))
        pads = tuple(attribute(self.node, "pads", (0,) * 2 * len(kernel)))
        if attribute(self.node, "auto_pad", "").startswith("SAME"):
            spans = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
            pads = (*(s // 2 for s in spans), *(s - s // 2 for s in spans))
        return ConvWindow(kernel, tuple(attribute(self.node, "strides", ones)), dilations, pads)

    def matrix(self) -> Array:
        weight = self.weight
        grouped = weight.reshape(self.groups, weight.shape[0] // self.groups, weight.shape[1], -1)
        return grouped if self.output_axis == 0 else grouped.transpose(0, 2, 1, 3)

    def from_matrix(self, matrix: Array) -> Array:
        """Return `matrix` in the layout of the node's own weights. This is the inverse of `Layer.matrix`."""
        return (matrix if self.output_axis == 0 else matrix.transpose(0, 2, 1, 3)).reshape(self.weight.shape)

    @property
    def bias_slot(self) -> InputSlot | None:
        """Where the bias is, or can be put: the node's third input, or the Add that follows a MatMul."""
        if self.node.op_type != "MatMul":
            return InputSlot(self.node, 2)
        add = graph.sole_consumer(self.node.outputs[0], "Add")
        if add is not None:
            index = 1 - add.inputs.index(self.node.outputs[0])
            bias = constant(add.inputs[index])
            if bias is not None and bias.shape == (self.output_channels,):
                return InputSlot(add, index)
        return None

    @property
    def bias(self) -> Array:
        slot = self.bias_slot
        bias = constant(operand(*slot)) if slot else None
        return np.zeros(self.output_channels, np.float32) if bias is None else bias.reshape(-1)

    @property
    def output(self) -> ir.Value:
        """The result with the bias added."""
        slot = self.bias_slot
        return (slot.node if slot else self.node).outputs[0]

    def set_matrix(self, editor: Editor, matrix: Array) -> None:
        editor.set_input(self.node, 1, self.from_matrix(matrix).astype(np.float32, copy=False), f"{self.name}/weight")

    def set_bias(self, editor: Editor, bias: Array) -> None:
        if slot := self.bias_slot:
            editor.set_input(*slot, bias.astype(np.float32), f"{self.name}/bias")


def as_layer(node: ir.Node) -> WeightedLayer | None:
    if node.domain or node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or is_constant(node.inputs[0]):
        return None
    weight = constant(node.inputs[1])
    if weight is None or weight.dtype != np.float32 or not weight.size:
        return None
    layer = WeightedLayer(node)
    if not layer.is_conv and weight.ndim != 2:
        return None
    if (attribute(node, "transA", 0), attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (0, 1, 1):
        return None
    if (given := operand(node, 2)) is not None:
        bias = constant(given)
        if bias is None or bias.shape not in ((layer.output_channels,), (1, layer.output_channels)):
            return None
    return layer


def find_layers(model: ir.Model) -> dict[str, WeightedLayer]:
    """Return the main graph's layers by node name, in order. Bodies of If and Loop cannot be observed."""
    return {layer.name: layer for node in model.graph if (layer := as_layer(node))}


def layers_sharing_weights(layers: Mapping[str, WeightedLayer]) -> set[str]:
    """Return the names of the layers whose weights another layer reads too."""
    readers = Counter(layer.node.inputs[1] for layer in layers.values())
    return {name for name, layer in layers.items() if readers[layer.node.inputs[1]] > 1}
