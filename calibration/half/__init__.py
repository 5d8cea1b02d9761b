"""Converts a model to FP16 or BF16, with casts around what `rules` keeps in FP32."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import ml_dtypes
import networkx as nx
import numpy as np
import onnx
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.cost import COMPUTE
from calibration.graphs.graph import Editor, attribute, constant, matches, name_of, opset, raise_opset, subgraphs, tidy
from calibration.graphs.precision import data_type
from calibration.half.rules import RULES, RuleInput
from calibration.precisions import BF16, FP16, PRECISIONS
from calibration.statistics import RequiredStats

FLOAT = ir.DataType.FLOAT
_QDQ = frozenset({"QuantizeLinear", "DequantizeLinear"})
# Of the operators whose output's type is their own choice, those whose attributes or scales `apply` changes.
_RETYPED = frozenset({"Cast", "ConstantOfShape", "DequantizeLinear"})


class Converted(NamedTuple):
    model: ir.Model
    # Why each node that stays in FP32 does, by name.
    kept: dict[str, str]


def needs(model: ir.Model) -> RequiredStats:
    """Ask for each activation's range, except a ReLU's own input: its output tells, and the two can stay fused."""
    values = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    tensors = [v for v in values if isinstance(v.type, ir.TensorType) and v.name and graph.is_activation(v)]
    return RequiredStats(ranges=frozenset(name_of(v) for v in tensors if not graph.sole_consumer(v, "Relu")))


@cache
def _takes_narrow(op_type: str, version: int, narrow: ir.DataType, *, outputs: bool) -> tuple[bool, ...]:
    """Return whether each input of an operator, or with `outputs` each output, can have the narrow type."""
    try:
        schema = onnx.defs.get_schema(op_type, version)
    except onnx.defs.SchemaError:
        return ()
    wanted = f"tensor({narrow.name.lower()})"
    allowed = {c.type_param_str for c in schema.type_constraints if wanted in c.allowed_type_strs}
    # An output whose type no input shares has it from an attribute, or has only one.
    free = {output.type_str for output in schema.outputs} - {given.type_str for given in schema.inputs}
    floats = {c.type_param_str for c in schema.type_constraints if "tensor(float)" in c.allowed_type_strs}
    if "tensor(float)" in free or (free & floats and op_type not in _RETYPED):
        return ()
    if op_type == "Resize":
        allowed.discard("T2")
    return tuple(parameter.type_str in allowed for parameter in (schema.outputs if outputs else schema.inputs))


class _HalfConverter:
    def __init__(self, model: ir.Model, narrow: ir.DataType) -> None:
        self.model = model
        self.narrow = narrow
        self.editor = Editor(model)
        self.nodes = list(model.graph.all_nodes())
        self.floats = {v for n in self.nodes for v in (*n.inputs, *n.outputs) if v is not None and v.dtype == FLOAT}
        self._casts: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def slots(self, node: ir.Node, *, outputs: bool) -> list[int]:
        """Return the indices of the FP32 inputs, or `outputs`, that change type when the node does."""
        flags = _takes_narrow(node.op_type, opset(self.model), self.narrow, outputs=outputs)
        values = node.outputs if outputs else node.inputs
        return [i for i, v in enumerate(values) if v in self.floats and flags and flags[min(i, len(flags) - 1)]]

    def why_unsupported(self, node: ir.Node) -> str | None:
        values = [v for v in (*node.inputs, *node.outputs) if v is not None and v.name]
        if any(True for _ in subgraphs(node)):
            return "values cross into and out of a subgraph in FP32"
        if any(not isinstance(v.type, ir.TensorType) for v in values):
            return "the types around it are not known to be plain tensors"
        changes = self.slots(node, outputs=False) or self.slots(node, outputs=True)
        floats_out = [index for index, value in enumerate(node.outputs) if value in self.floats]
        if node.domain or not changes or floats_out != self.slots(node, outputs=True):
            return f"{node.op_type} has no {self.narrow.name} form"
        return None

    def islands(self, narrow: set[ir.Node]) -> Iterable[ir.Node]:
        """Yield the nodes of cheap runs with FP32 on every side, which narrowing would only wrap in casts."""
        links = nx.Graph()
        links.add_nodes_from(narrow)
        edges = ((n, m) for n in narrow for i in self.slots(n, outputs=True) for m in n.outputs[i].consumers())
        links.add_edges_from((source, reader) for source, reader in edges if reader in narrow)
        for island in nx.connected_components(links):
            if not any(node.op_type in COMPUTE | _QDQ for node in island):
                yield from island

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (value, dtype) not in self._casts:
            name = f"{value.name}/{'fp32' if dtype == FLOAT else 'half'}"
            if (array := constant(value)) is not None:
                if any(index == 1 and node.op_type in _QDQ for node, index in value.uses()):
                    # A dead channel's scale would round to zero, which runtimes refuse.
                    array = np.maximum(array, float(ml_dtypes.finfo(dtype.numpy()).smallest_subnormal))
                result = self.editor.constant(name, array.astype(dtype.numpy()))
            else:
                result = self.editor.add("Cast", [value], name, dtype, graph=value.graph, to=dtype)
                result.shape = value.shape
            self._casts[value, dtype] = result
        return self._casts[value, dtype]

    def apply(self, narrow: set[ir.Node]) -> None:
        """Give the `narrow` nodes the narrow type, with casts around them, in place."""
        for node in narrow:
            for index in self.slots(node, outputs=True):
                node.outputs[index].type = ir.TensorType(self.narrow)
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", self.narrow)
                elif node.op_type == "ConstantOfShape":
                    fill = attribute(node, "value", ir.tensor(np.zeros(1, np.float32))).numpy()
                    node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill.astype(self.narrow.numpy())))
        for node in self.nodes:
            changed = self.slots(node, outputs=False) if node in narrow else []
            for index, value in enumerate(node.inputs):
                # These read any type, so they never need a cast.
                if value is not None and value in self.floats and node.op_type not in ("Shape", "Size", "Cast"):
                    node.replace_input_with(index, self.cast(value, self.narrow if index in changed else FLOAT))
        for scope in self.model.graphs():
            for value in dict.fromkeys(scope.outputs):
                if value in self.floats and value.dtype != FLOAT:
                    self.editor.detach_output(value, self.cast(value, FLOAT))


def _keep_pairs_whole(nodes: list[ir.Node], kept: dict[ir.Node, str]) -> None:
    """Extend `kept` to whole Q/DQ pairs and their readers, in place: a cast among them would prevent fusion."""
    for node in nodes:
        if node.op_type == "DequantizeLinear":
            pair = [node, *(n for n in node.predecessors() if n.op_type == "QuantizeLinear")]
            if reason := next((kept[n] for n in (*pair, *node.successors()) if n in kept), None):
                for member in (*pair, *node.successors()):
                    kept.setdefault(member, reason)


def convert(
    model: ir.Model,
    dtype: str = FP16.name,
    *,
    peaks: Mapping[str, float] | None = None,
    exclude: Iterable[str] = (),
    headroom: float = 2.0,
) -> Converted:
    """Return a copy of `model` in the precision named `dtype`, with its inputs and outputs as they were."""
    narrow = data_type(PRECISIONS[dtype])
    # Convolutions take BF16 from opset 22.
    model = graph.infer_types(raise_opset(model, 22).clone() if dtype == BF16.name else model.clone())
    conversion = _HalfConverter(model, narrow)
    computing = (node for node in conversion.nodes if node.op_type not in ("Shape", "Size"))
    nodes = [node for node in computing if not conversion.floats.isdisjoint((*node.inputs, *node.outputs))]
    seen = dict(peaks or {})
    for node in nodes:
        if node.op_type == "Relu" and node.outputs[0].name in seen and not graph.is_constant(node.inputs[0]):
            seen.setdefault(name_of(node.inputs[0]), seen[name_of(node.outputs[0])])
    limits = ml_dtypes.finfo(narrow.numpy())
    given = RuleInput(conversion.nodes, seen, float(limits.max), float(limits.smallest_normal), headroom)
    kept = {node: "excluded by the recipe" for node in nodes if matches(node, exclude)}
    for rule in RULES:
        for node, reason in rule(given):
            kept.setdefault(node, reason)
    for node in nodes:
        if why_unsupported := conversion.why_unsupported(node):
            kept.setdefault(node, why_unsupported)
    _keep_pairs_whole(nodes, kept)
    if any(node.op_type in COMPUTE for node in nodes):
        kept |= dict.fromkeys(conversion.islands(set(nodes) - kept.keys()), "between FP32 nodes, to save casts")
    conversion.apply(set(nodes) - kept.keys())
    return Converted(tidy(model), {name_of(node): kept[node] for node in nodes if node in kept})
