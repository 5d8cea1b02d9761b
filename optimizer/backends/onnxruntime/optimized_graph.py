"""Reads the graph that ONNX Runtime optimised, and finds each original compute node in it."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from calibration.graphs import graph, precision, session
from calibration.graphs.cost import COMPUTE
from calibration.precisions import FP8, FP16, INT8, UNKNOWN
from optimizer.backends import Inspection
from optimizer.backends.description import Conversion, ConversionKind

_FUSED = frozenset({"FusedConv", "FusedGemm", "FusedMatMul", "NhwcConv", "NhwcFusedConv"})
_KERNELS = COMPUTE | {"GroupQueryAttention"}
_CONVERSIONS: dict[str, ConversionKind] = {
    "QuantizeLinear": "quantize",
    "DequantizeLinear": "quantize",
    "Cast": "reformat",
}


def _optimized(path: Path, folder: Path, cuda: dict[str, Any] | None) -> tuple[ir.Model, set[str]]:
    options = session.session_options(packed=False, simulate=FP8.name in precision.quantized_in(graph.load(path)))
    # The last level only changes layouts, and renames nearly every node in doing so.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    started = session.start(path, options, cuda)
    parts = started.get_provider_graph_assignment_info() if cuda is not None else []
    on_cpu = {node.name for part in parts if part.ep_name == "CPUExecutionProvider" for node in part.get_nodes()}
    return graph.load(folder / "optimized.onnx"), on_cpu


def _aliases(node: ir.Node) -> list[str]:
    """Return the names by which a node can be recognised after fusion: its own, its weights' and its output's."""
    sources = [(graph.producer_of(value, "DequantizeLinear", "Cast"), value) for value in node.inputs[1:]]
    weights = [source.inputs[0] if source else value for source, value in sources]
    large = [w for w in weights if w is not None and w.const_value is not None and len(w.const_value.shape) > 1]
    return [f"node {node.name}", *(f"weight {w.name}" for w in large), f"output {node.outputs[0].name}"]


def inspect(path: Path, cuda: dict[str, Any] | None, merged: Mapping[str, Sequence[str]]) -> Inspection:
    """Return what the runtime made of the model. `merged` names the nodes that each of our own fusions replaced."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        optimized, on_cpu = _optimized(path, Path(folder), cuda)
    found: dict[str, set[str]] = {}
    conversions = []
    for node in optimized.graph.all_nodes():
        integer = precision.is_integer_kernel(node)
        if integer or node.op_type in _KERNELS | _FUSED:
            name = graph.name_of(node)
            # A fusion appends its own name to that of the node it replaces.
            prefixes = [f"node {name[:end]}" for end, letter in enumerate(name) if letter == "/"]
            built = INT8.name if integer else precision.float_type(node.inputs[0])
            kind = precision.packed_precision(node) if node.op_type == "MatMulNBits" else built
            for mark in _aliases(node) + prefixes:
                found.setdefault(mark, set()).add(kind)
        elif node.op_type in _CONVERSIONS and not graph.is_constant(node.inputs[0]):
            conversions.append(Conversion(name=graph.name_of(node), kind=_CONVERSIONS[node.op_type]))
    original = graph.normalize(graph.load(path))
    precisions: dict[str, str] = {}
    fallen: list[str] = []
    for node in (node for node in original.graph.all_nodes() if node.op_type in _KERNELS):
        types = next((found[mark] for mark in _aliases(node) if len(found.get(mark, ())) == 1), {UNKNOWN})
        names = merged.get(graph.name_of(node), [graph.name_of(node)])
        precisions.update(dict.fromkeys(names, next(iter(types))))
        if node.name in on_cpu:
            fallen += names
    computed = (value for node in original.graph.all_nodes() if node.op_type != "Cast" for value in node.outputs)
    half = any(value.dtype == ir.DataType.FLOAT16 for value in computed)
    widened = half and FP16.name not in precisions.values()
    emulates_half = cuda is None and (widened or FP8.name in precision.quantized_in(original))
    return Inspection(precisions, conversions, on_cpu=fallen, emulates_half=emulates_half)
