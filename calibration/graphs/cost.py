"""How much arithmetic each node does, in multiply-accumulates."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from math import prod

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, Feed, attribute, infer_types, name_of
from calibration.graphs.session import Session

Shapes = Mapping[str, Sequence[int]]
COMPUTE = frozenset(
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN", "Attention", "MultiHeadAttention"}
    | {"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "QLinearConv", "QLinearMatMul", "MatMulNBits"}
)
_SAME_SIZE = frozenset(
    {"Add", "Mul", "Div"}
    | {"Relu", "LeakyRelu", "PRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Gelu", "Erf", "Tanh"}
)


def _dims(value: ir.Value | None, shapes: Shapes) -> list[int]:
    """Return the measured dimensions, or else the declared ones with 1 for each that is unknown."""
    if value is None:
        return [1]
    if value.name in shapes:
        return list(shapes[name_of(value)]) or [1]
    return [d if isinstance(d, int) else 1 for d in (value.shape or ())] or [1]


def result_shape(value: ir.Value, shapes: Shapes) -> list[int]:
    """Return the shape of `value`. If only a bias or activation reads it, calibration measured their result."""
    later = value
    while later.name not in shapes and later.consumers() and later.consumers()[0].op_type in _SAME_SIZE:
        later = later.consumers()[0].outputs[0]
    return _dims(later if later.name in shapes else value, shapes)


def node_macs(node: ir.Node, shapes: Shapes) -> int:
    first, output = _dims(node.inputs[0], shapes), result_shape(node.outputs[0], shapes)
    second = _dims(node.inputs[3 if node.op_type.startswith("QLinear") else min(1, len(node.inputs) - 1)], shapes)
    match node.op_type:
        case "Conv" | "ConvInteger" | "QLinearConv":
            return prod(output) * prod(second[1:])
        case "ConvTranspose":
            return prod(first) * prod(second[1:])
        case "MatMulNBits":
            return int(prod(first) * attribute(node, "N"))
        case "Gemm":
            return prod(output) * second[-1 if attribute(node, "transB", 0) else 0]
        case "LSTM" | "GRU" | "RNN":
            return prod(first[:2]) * (prod(second) + prod(_dims(node.inputs[2], shapes)))
        case "Attention" | "MultiHeadAttention":
            return 2 * prod(output) * second[max(-2, -len(second))]
        case _:
            return prod(output) * max(first[-1], second[-2] if len(second) > 1 else 1)


def macs(model: ir.Model, shapes: Shapes) -> dict[str, int]:
    return {name_of(n): max(1, node_macs(n, shapes)) for n in model.graph.all_nodes() if n.op_type in COMPUTE}


def _compute_tensors(model: ir.Model) -> dict[str, ir.Value]:
    nodes = [node for node in model.graph if node.op_type in COMPUTE]
    return {name_of(v): v for node in nodes for v in (*node.inputs[:2], node.outputs[0]) if v is not None}


def measure_shapes(model: ir.Model, input_shapes: Shapes) -> dict[str, list[int]]:
    """Return the shapes around each compute node for these inputs: inferred, or else seen in one run on the CPU."""
    model = model.clone()
    for value in model.graph.inputs:
        if value.name in input_shapes:
            value.shape = ir.Shape(input_shapes[name_of(value)])
    infer_types(model)
    wanted = _compute_tensors(model)
    known = {n: list(v.shape.numpy()) for n, v in wanted.items() if v.shape is not None and v.shape.is_static()}
    if len(known) < len(wanted):
        inputs = model.graph.inputs
        feed = {name_of(v): np.ones(_dims(v, {}) if v.shape else (), v.dtype.numpy()) for v in inputs if v.dtype}
        # Plugins and BF16 do not run on the CPU. Costs only weigh layers, so declared dimensions will do.
        with suppress(Exception):
            known |= _ShapeProbe(model, wanted.keys() - known.keys()).shapes(feed)
    return known


def measure_macs(model: ir.Model, feeds: Iterable[Feed]) -> dict[str, int]:
    """Return each compute node's mean cost on real samples, for a graph whose sizes depend on the data."""
    probed = _ShapeProbe(model.clone(), _compute_tensors(model))
    costs = [macs(model, probed.shapes(feed)) for feed in feeds]
    return {name: max(sum(each[name] for each in costs) // len(costs), 1) for name in costs[0]}


class _ShapeProbe:
    """Runs a model to find the shapes of the named tensors. It adds outputs to `model` in place."""

    def __init__(self, model: ir.Model, names: Iterable[str]) -> None:
        editor, values = Editor(model), ir.convenience.create_value_mapping(model.graph)
        self._probes = {n: editor.add("Shape", [values[n]], f"{n}/shape", ir.DataType.INT64) for n in names}
        model.graph.outputs.extend(self._probes.values())
        self._session = Session(model, optimize=False)

    def shapes(self, feed: Feed) -> dict[str, list[int]]:
        seen = self._session.run(feed)
        return {name: seen[name_of(probe)].tolist() for name, probe in self._probes.items()}
