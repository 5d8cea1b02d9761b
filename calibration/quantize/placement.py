"""Which nodes run in INT8, and where Q/DQ pairs must stand for the runtime to fuse them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from operator import le

import networkx as nx
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.activations import activation_of
from calibration.graphs.graph import activations, attribute, constant, name_of, operand, producer_of, sole_consumer
from calibration.graphs.layers import WeightedLayer, as_layer
from calibration.precisions import FP8
from calibration.quantize.schemes import Scheme

# Layers that INT8 suits badly stay in float while together they are no more than this share of the compute.
_NEGLIGIBLE_SHARE = 0.02
# The same for last convolutions that give boxes and scores side by side, which no one scale suits.
_PREDICTOR_SHARE = 0.25
_AVERAGES = frozenset({"AveragePool", "GlobalAveragePool"})


@dataclass
class QdqPlacement:
    """Where the Q/DQ pairs go. It holds names only, so it applies to any copy of the model."""

    # Inputs, as (node, index), that read a dequantised tensor.
    edges: dict[tuple[str, int], str] = field(default_factory=dict)
    # Tensors that an integer kernel writes: every reader gets them dequantised.
    outputs: set[str] = field(default_factory=set)
    # The channel axis of each quantised tensor.
    axes: dict[str, int | None] = field(default_factory=dict)
    shared: list[tuple[str, str]] = field(default_factory=list)
    # Tensors whose SiLU or HardSwish is computed in integers.
    gated: set[str] = field(default_factory=set)

    def add_input(self, node: ir.Node, index: int, axis: int | None) -> None:
        self.edges[name_of(node), index] = name = name_of(node.inputs[index])
        self.axes.setdefault(name, axis)

    def add_output(self, value: ir.Value) -> None:
        self.outputs.add(name_of(value))
        self.axes.setdefault(name_of(value), 1)

    def scale_groups(self) -> list[tuple[str, ...]]:
        """Return the quantised tensors, in groups that must have one scale."""
        links = nx.Graph(self.shared)
        links.add_nodes_from(self.axes)
        groups = (tuple(sorted(group & self.axes.keys())) for group in nx.connected_components(links))
        return sorted(group for group in groups if group)


def multiplies_activations(node: ir.Node) -> bool:
    return node.op_type == "MatMul" and len(activations(node)) == 2


def in_attention(node: ir.Node) -> bool:
    """Whether a product gives a Softmax its scores, or weighs values by one's result."""
    scores, weights = node.outputs[0], node.inputs[0]
    while step := sole_consumer(scores, "Mul", "Div", "Add", "Where"):
        scores = step.outputs[0]
    while step := producer_of(weights, "Where", "Cast"):
        weights = step.inputs[-1]
    return bool(sole_consumer(scores, "Softmax") or producer_of(weights, "Softmax"))


def _reaches_every_point(layer: WeightedLayer) -> bool:
    """Whether a ConvTranspose is sure to leave no point of its output with the bias alone."""
    node, kernel = layer.node, layer.weight.shape[2:]
    if "output_shape" in node.attributes or max(attribute(node, "dilations", [1])) > 1:
        return False
    added, removed = max(attribute(node, "output_padding", [0])), min(attribute(node, "pads", [0]))
    return added <= removed and all(map(le, attribute(node, "strides", [1]), kernel))


def why_unsupported(layer: WeightedLayer, scheme: Scheme) -> str | None:
    """Return why the runtime has no integer kernel for `layer`, or None if it has one."""
    if layer.node.op_type not in scheme.operators:
        return f"the target has no {scheme.weights.format.name.upper()} {layer.node.op_type}"
    if scheme.weights.format == FP8 and (layer.groups > 1 or layer.input_channels % 16 or layer.output_channels % 16):
        return "FP8 kernels need channels in multiples of 16, and no groups"
    if layer.node.op_type == "ConvTranspose" and layer.groups > 1:
        return "a grouped ConvTranspose has no axis for per-channel scales"
    if layer.node.op_type == "ConvTranspose" and scheme.fuses_activations and not _reaches_every_point(layer):
        return "the target's INT8 ConvTranspose is wrong at points that no input reaches"
    return None


def unprofitable_layers(
    layers: Mapping[str, WeightedLayer], scheme: Scheme, costs: Mapping[str, int]
) -> dict[str, str]:
    """Return the layers that could be INT8 but are better off in float, each with the reason."""
    reasons = {}
    for name, layer in layers.items():
        inputs, outputs = layer.input_channels, layer.output_channels
        stem = layer.is_conv and inputs <= 4 and outputs >= scheme.min_channels
        if min(inputs, outputs) < scheme.min_channels and not stem:
            reasons[name] = f"fewer than {scheme.min_channels} channels"

    def leave(names: list[str], share: float, why: str) -> None:
        if sum(costs[name] for name in names) <= share * sum(costs.values()):
            reasons.update(dict.fromkeys(names - reasons.keys(), why))

    if not scheme.integer_outputs:
        vectors = [n for n, layer in layers.items() if not layer.is_conv and len(layer.input.shape or ()) == 2]
        leave(vectors, _NEGLIGIBLE_SHARE, "a matrix-vector product")
    elif not scheme.fuses_activations:
        heads = [name for name, layer in layers.items() if layer.is_conv and _is_head(layer)]
        why = "its output would reach the model's output in 8 bits"
        leave(heads, _NEGLIGIBLE_SHARE, why)
        leave([name for name in heads if _is_predictor(layers[name])], _PREDICTOR_SHARE, why)
    return reasons


def _is_predictor(layer: WeightedLayer) -> bool:
    """Whether the layer's output is a prediction, raw or as probabilities, and not one more map of features."""
    found = activation_of(layer.output)
    if found is not None:
        return found.nodes[-1].op_type == "Sigmoid"
    return not any(node.op_type in ("Add", "Clip", "LeakyRelu", "PRelu") for node in layer.output.consumers())


def _is_head(layer: WeightedLayer) -> bool:
    stack, seen = [layer.output], set()
    while stack:
        value = stack.pop()
        if value.is_graph_output():
            return True
        readers = [n for n in value.consumers() if n not in seen and n.op_type != "Shape" and not as_layer(n)]
        seen.update(readers)
        stack += [output for node in readers for output in node.outputs]
    return False


def after_fused_relu(value: ir.Value) -> ir.Value:
    """Return `value` after the ReLU or Clip that a runtime folds into the quantisation of a kernel's output."""
    node = sole_consumer(value, "Relu", "Clip")
    if node is None or node.inputs[0] is not value:
        return value
    if node.op_type == "Clip":
        low = constant(operand(node, 1))
        if low is None or low != 0 or not (operand(node, 2) is None or graph.is_constant(node.inputs[2])):
            return value
    return node.outputs[0]


def _keeps_values(node: ir.Node) -> bool:
    """Whether each output value is one of the input's, in the same channel."""
    if node.op_type == "Resize":
        return bool(attribute(node, "mode", "nearest") == "nearest")
    return node.op_type == "MaxPool" and len(node.outputs) == 1


def place(model: ir.Model, scheme: Scheme, chosen: Collection[str], excluded: Collection[str] = ()) -> QdqPlacement:
    """Place Q/DQ for the `chosen` layers and MatMuls, and for the nodes between them that are not `excluded`."""
    placement = QdqPlacement()
    convolutions = []
    for node in model.graph:
        if node.name not in chosen:
            continue
        if layer := as_layer(node):
            placement.add_input(node, 0, layer.channel_axis)
            if layer.is_conv:
                convolutions.append(node)
        else:
            placement.add_input(node, 0, None)
            placement.add_input(node, 1, None)
    candidates = [node for node in model.graph if node.name not in excluded and not node.domain]
    if scheme.integer_outputs:
        _join_integer_kernels(placement, scheme, convolutions, candidates)
    else:
        _join_fused_kernels(placement, convolutions, candidates)
    return placement


def kernel_output(node: ir.Node, scheme: Scheme) -> ir.Value:
    """Return the tensor that the node's integer kernel writes, after what the runtime fuses into it."""
    value = node.outputs[0]
    if _keeps_values(node):
        return value
    if scheme.fuses_activations and (found := activation_of(value)):
        return found.output
    return after_fused_relu(value)


def _join_integer_kernels(placement: QdqPlacement, scheme: Scheme, convs: list[ir.Node], nodes: list[ir.Node]) -> None:
    """Keep tensors in integers from one convolution to the next."""
    joints = [n for n in nodes if n.op_type in {"Add", "Concat"} | _AVERAGES or _keeps_values(n)]
    wanted, allowed = set(placement.axes), set(nodes)
    for node in reversed(joints):
        if kernel_output(node, scheme).name in wanted or node.op_type == "Add":
            wanted.update(map(name_of, _data_inputs(node)))
    for node in convs:
        output = kernel_output(node, scheme)
        if not scheme.fuses_activations or (output.name in wanted and output.producer() in allowed):
            placement.add_output(output)
        found = activation_of(output) if scheme.integer_gates else None
        if found and found.gate and found.output.name in wanted and found.nodes[-1] in allowed:
            placement.gated.add(name_of(output))
            placement.add_output(found.output)
    for node in joints:
        inputs, output = _data_inputs(node), kernel_output(node, scheme)
        names = list(map(name_of, inputs))
        if not any(name in placement.outputs for name in names) or any(placement.axes.get(n) != 1 for n in names):
            continue
        # A last residual Add is worth it too: in float, both of its operands would be dequantised.
        if output.is_graph_output() or not (output.name in wanted or node.op_type == "Add"):
            continue
        for index in range(len(inputs)):
            placement.add_input(node, index, 1)
        placement.add_output(output)
        # OpenVINO joins tensors without rounding them again only if they have one scale.
        if _keeps_values(node) or (node.op_type == "Concat" and scheme.fuses_activations):
            placement.shared += [(name, name_of(output)) for name in names]


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    return [graph.data_input(node, i) for i in range(len(node.inputs) if node.op_type in ("Add", "Concat") else 1)]


def _join_fused_kernels(placement: QdqPlacement, convolutions: list[ir.Node], nodes: Iterable[ir.Node]) -> None:
    """Place Q/DQ for TensorRT, which folds an Add and an activation into a Conv, and moves Q up through the rest."""
    fused = {node.outputs[0] for node in convolutions}
    depth: dict[ir.Value | None, int] = {}
    residuals = set()
    for node in nodes:
        level = 1 + max((depth.get(value, 0) for value in node.inputs), default=0)
        depth.update(dict.fromkeys(node.outputs, level))
        if node.op_type == "Add" and len(activations(node)) == 2:
            mains = [i for i, v in enumerate(activations(node)) if v in fused and sole_consumer(v, "Add")]
            if mains and len({len(v.shape or ()) for v in activations(node)}) == 1:
                placement.add_input(node, 1 - max(mains, key=lambda i: depth.get(node.inputs[i], 0)), 1)
                residuals.add(after_fused_relu(node.outputs[0]))
        elif node.op_type in _AVERAGES and node.inputs[0] in residuals:
            placement.add_input(node, 0, 1)
        elif node.op_type == "Concat" or _keeps_values(node):
            placement.shared += [(name_of(value), name_of(node.outputs[0])) for value in _data_inputs(node)]
