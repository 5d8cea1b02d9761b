"""Finds the tensors whose channels can only be removed together, and removes them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Array, Editor, attribute, constant, data_input, is_constant, name_of, operand
from calibration.graphs.layers import WeightedLayer, as_layer

# Each channel of the result comes from the same channel of the inputs.
_POINTWISE = frozenset(
    {"Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Elu", "Mish"}
    | {"Softplus", "Identity", "Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Neg", "Abs", "Exp", "Sqrt"}
)
_SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization"})
_FLATTENING = frozenset({"Flatten", "Reshape", "Squeeze"})


@dataclass
class ChannelGroup:
    width: int
    # The channel axis of each tensor, from 0.
    axes: dict[ir.Value, int] = field(default_factory=dict)
    writers: list[WeightedLayer] = field(default_factory=list)
    readers: list[WeightedLayer] = field(default_factory=list)
    # The nodes between them, which treat each channel by itself.
    between: list[ir.Node] = field(default_factory=list)
    # Why no channel can be removed.
    obstacle: str | None = None


def _rank(value: ir.Value | None) -> int:
    return len(value.shape or ()) if value is not None else 0


def _axis(layer: WeightedLayer, value: ir.Value) -> int:
    return 1 if layer.is_conv else _rank(value) - 1


def _is_depthwise(layer: WeightedLayer) -> bool:
    return layer.node.op_type == "Conv" and 1 < layer.groups == layer.input_channels == layer.output_channels


def _passes_channels(node: ir.Node, axis: int) -> bool:
    source, result = data_input(node), node.outputs[0]
    if node.domain or len(node.outputs) > 1:
        return False
    if node.op_type in _POINTWISE:
        return all(_rank(v) == _rank(result) for v in node.inputs if v is not None and not is_constant(v))
    if node.op_type == "ReduceMean":
        axes = graph.reduction_axes(node)
        return axes is not None and bool(_rank(source)) and all(a % _rank(source) > axis for a in axes)
    if node.op_type == "Resize":
        return axis == 1 and operand(node, 3) is None and is_constant(operand(node, 2))
    if node.op_type in _FLATTENING:
        flat = _rank(result) == 2 and _rank(source) > 1 and set(list(source.shape or ())[2:]) <= {1}
        return axis == 1 and flat and list(source.shape or ())[1] == list(result.shape or ())[1]
    layer = as_layer(node)
    return axis == 1 and (node.op_type in _SPATIAL or (layer is not None and _is_depthwise(layer)))


def _trace_group(first: WeightedLayer) -> ChannelGroup:
    group = ChannelGroup(first.output_channels)
    waiting = [(first.node.outputs[0], _axis(first, first.node.outputs[0]))]
    while waiting:
        value, axis = waiting.pop()
        if value in group.axes:
            continue
        group.axes[value] = axis
        if value.is_graph_output() or value.producer() is None or not _rank(value):
            group.obstacle = f"`{value.name}` is an input or output of the model, or of unknown shape"
        for node, writes in [(value.producer(), True), *((reader, False) for reader in value.consumers())]:
            if node is None or node in group.between:
                continue
            layer = as_layer(node)
            prunable = writes or node.op_type != "ConvTranspose"
            if layer and layer.groups == 1 and _axis(layer, value) == axis and prunable:
                (group.writers if writes else group.readers).append(layer)
            elif (
                node.op_type == "Shape"
                and axis not in range(_rank(value))[attribute(node, "start") : attribute(node, "end")]
            ):
                continue
            elif node.graph is first.node.graph and _passes_channels(node, axis):
                group.between.append(node)
                sources = node.inputs if node.op_type in _POINTWISE else node.inputs[:1]
                joined = (v for v in (*sources, node.outputs[0]) if v is not None and not is_constant(v))
                waiting += [(v, axis) for v in joined if not (v.shape and v.shape[axis] == 1)]
            else:
                group.obstacle = f"{node.op_type} (node {node.name}) mixes or moves them"
    return group


def find_groups(layers: dict[str, WeightedLayer]) -> list[ChannelGroup]:
    """Return the groups that the output channels of the ungrouped layers belong to."""
    groups: list[ChannelGroup] = []
    for layer in layers.values():
        if layer.groups == 1 and not any(layer.node.outputs[0] in group.axes for group in groups):
            groups.append(_trace_group(layer))
    return groups


def remove_channels(editor: Editor, group: ChannelGroup, kept: Array) -> None:
    """Leave only the `kept` channels, in place."""

    def cut(node: ir.Node, index: int, axis: int) -> None:
        array = constant(operand(node, index))
        if array is not None and -array.ndim <= axis < array.ndim and array.shape[axis] == group.width:
            editor.set_input(node, index, np.take(array, kept, axis), f"{name_of(node.inputs[index])}/pruned")

    for layer in group.writers:
        cut(layer.node, 1, layer.output_axis)
        cut(layer.node, 2, -1)
    for layer in group.readers:
        cut(layer.node, 1, 1 - layer.output_axis)
    for node in group.between:
        result = node.outputs[0]
        if node.op_type in _FLATTENING:
            graph.set_operator(node, "Flatten", inputs=1)
        elif node.op_type in _POINTWISE | {"Conv", "BatchNormalization"}:
            for index in range(len(node.inputs)):
                cut(node, index, group.axes[result] - _rank(result) if node.op_type in _POINTWISE else 0)
        if node.op_type == "Conv":
            node.attributes["group"] = ir.AttrInt64("group", len(kept))
    for value, axis in group.axes.items():
        value.shape = ir.Shape([len(kept) if index == axis else size for index, size in enumerate(value.shape or ())])
