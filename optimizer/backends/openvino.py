"""OpenVINO on the CPU. The engine is its IR, converted from the same ONNX graph as every other target's."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from calibration.precisions import BF16, FP16, FP32, INT4, INT8, UNKNOWN
from optimizer.backends import Builder, BuildOptions, BuildRequest, Built, Inspection, TritonSettings
from optimizer.backends.description import Conversion, ConversionKind
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import LayerTime
from optimizer.core.options import AnyCase
from optimizer.runtime import Feed, InputError

if TYPE_CHECKING:
    import onnx_ir as ir

FILE = "model.xml"
_TYPES = {"u8": INT8.name, "i8": INT8.name, "f32": FP32.name, "f16": FP16.name, "bf16": BF16.name}
_TYPES |= dict.fromkeys(("u4", "i4"), INT4.name)
_COMPUTES = frozenset({"Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell"})
_FUSED = frozenset({"Subgraph", "ScaledDotProductAttention"})
_JOINED = ("Add", "Mul", "Div", "BatchNormalization", "Relu", "Softmax")
_CONVERSIONS: dict[str, ConversionKind] = {"FakeQuantize": "quantize", "Reorder": "reformat", "Convert": "reformat"}


class OpenVinoOptions(BuildOptions):
    hint: Annotated[Literal["latency", "throughput"], AnyCase] = "latency"
    """openvino: give all cores to one request, or divide them between several."""


def _renumber_layers(path: Path, model: ir.Model) -> None:
    """Renumber the layers from 0, so that equal models are equal files. OpenVINO counts across the whole process."""
    given = {item.name for node in model.graph.all_nodes() for item in (node, *node.inputs, *node.outputs) if item}
    numbers: dict[str, int] = {}

    def renamed(found: re.Match[str]) -> str:
        return found[0] if found[0] in given else f"{found[1]}.{numbers.setdefault(found[0], len(numbers))}"

    text = re.sub(r'(?<=[",])([A-Z]\w*)_\d+(?=[",])', renamed, path.read_text(encoding="utf-8"))
    # Indentation is a fifth of the file.
    path.write_text(text.replace("\t", ""), encoding="utf-8", newline="\n")


def _node_aliases(model: ir.Model) -> dict[str, list[str]]:
    """Return the names that each compute node may go by, since a fused layer takes that of its last node."""
    from calibration.graphs.cost import COMPUTE
    from calibration.graphs.graph import name_of, sole_consumer

    names = {}
    for node in (node for node in model.graph.all_nodes() if node.op_type in COMPUTE):
        chain = [node]
        while len(chain) < 4 and (after := sole_consumer(chain[-1].outputs[0], *_JOINED)):
            chain.append(after)
        names[name_of(node)] = [name_of(n.outputs[0] if n.outputs[0].is_graph_output() else n) for n in chain]
    return names


def _vectors_to_rows(model: ir.Model) -> ir.Model:
    """Make each vector that an INT8 MatMul reads a row until its bias is added, in place.

    OpenVINO would do so itself, and leave the row's axis in the model's outputs.
    """
    from calibration.graphs import graph

    editor = graph.Editor(model)
    for node in [node for node in model.graph if node.op_type == "MatMul"]:
        if graph.producer_of(node.inputs[0], "DequantizeLinear") and len(graph.data_input(node).shape or ()) == 1:
            result = (graph.sole_consumer(node.outputs[0], "Add") or node).outputs[0]
            axes = editor.constant(f"{node.name}/axes", [0])
            node.replace_input_with(0, editor.add("Unsqueeze", [node.inputs[0], axes], f"{node.name}/row"))
            editor.redirect_uses(result, editor.add("Squeeze", [result, axes], f"{node.name}/vector"))
            result.shape = node.outputs[0].shape = None
    return graph.tidy(model)


def _copy_shared_tables(model: ir.Model) -> ir.Model:
    """Give each reader of a table its own copy, in place. OpenVINO expands a shared one, and stores equal ones once."""
    from calibration.graphs import graph

    editor = graph.Editor(model)
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        uses = list(node.outputs[0].uses())
        if graph.is_constant(node.inputs[0]) and any(use.node.op_type == "Gather" for use in uses):
            for reader, index in uses[1:]:
                attributes = {name: attribute.value for name, attribute in node.attributes.items()}
                copies = [editor.constant(f"{node.name}/copy", graph.constant(value)) for value in node.inputs]
                reader.replace_input_with(index, editor.add(node.op_type, copies, f"{node.name}/own", **attributes))
    model.graph.sort()
    return model


def _drop_zero_biases(model: ir.Model) -> ir.Model:
    """Remove each ConvTranspose's bias of zeros, in place. OpenVINO would remove the node's name with it."""
    from calibration.graphs import graph

    for node in [node for node in model.graph if node.op_type == "ConvTranspose"]:
        if (bias := graph.constant(graph.operand(node, 2))) is not None and not bias.any():
            node.resize_inputs(2)
    return model


def build(request: BuildRequest[OpenVinoOptions]) -> Built:
    import openvino as ov
    from openvino._offline_transformations import apply_moc_transformations

    from calibration.graphs import graph, precision
    from calibration.rewrites import channels_last, single_points, whole_rows
    from optimizer.runtime.engines.openvino import OpenVinoSettings

    prepared = _copy_shared_tables(_vectors_to_rows(_drop_zero_biases(request.model)))
    prepared = single_points.rewrite(channels_last.rewrite(whole_rows.rewrite(prepared)))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        graph.save(prepared, Path(folder, "model.onnx"))
        try:
            model = ov.Core().read_model(Path(folder, "model.onnx"))
        except Exception as error:
            lines = [line for line in str(error).split("\n") if line.strip() and "src/" not in line]
            raise InputError(f"OpenVINO cannot convert the model: {' '.join(lines)[:1000]}") from error
        if precision.is_quantized(request.model):
            # Each Q/DQ pair comes as some twenty layers that compute its limits, which this makes into one.
            apply_moc_transformations(model, cf=False)
        for port, value in zip(model.outputs, request.model.graph.outputs, strict=True):
            port.get_tensor().set_names({value.name})
        ov.save_model(model, request.folder / FILE, compress_to_fp16=False)
    _renumber_layers(request.folder / FILE, request.model)
    config = {
        "PERFORMANCE_HINT": request.options.hint.upper(),
        # Left alone, it computes FP32 layers in BF16 wherever the CPU can, and quantises others as it runs.
        "INFERENCE_PRECISION_HINT": "bf16" if BF16.name in precision.node_precisions(request.model).values() else "f32",
        # Only weights in blocks gain from that.
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32" if INT4.name in precision.quantized_in(request.model) else "0",
    }
    if request.options.threads:
        config["INFERENCE_NUM_THREADS"] = str(request.options.threads)
    settings = OpenVinoSettings(config=config, names=_node_aliases(request.model))
    return Built(FILE, f"openvino {ov.__version__.partition('-')[0]}", settings)


def profile(engine: BuiltEngine, feed: Feed, runs: int) -> list[LayerTime]:
    from optimizer.runtime.engines.openvino import OpenVinoSettings, compiler_for

    compiled = compiler_for(engine, PERF_COUNT="YES")(feed)
    request = compiled.create_infer_request()
    for _ in range(runs + 1):
        request.infer(feed)
    layers = compiled.get_runtime_model().get_ordered_ops()
    fused = {layer.get_friendly_name(): _original_names(layer) for layer in layers}
    nodes = {alias: node for node, aliases in engine.read_settings(OpenVinoSettings).names.items() for alias in aliases}
    found = []
    for each in (each for each in request.profiling_info if each.status == each.Status.EXECUTED):
        names = dict.fromkeys(nodes.get(name, name) for name in fused.get(each.node_name, ()) if name)
        milliseconds = 1000 * each.real_time.total_seconds()
        found.append(LayerTime(name=each.node_name, kind=each.node_type, nodes=list(names), ms=milliseconds))
    return found


def _original_names(layer: Any) -> list[str]:
    names = layer.get_rt_info()["originalLayersNames"].astype(str).split(",")
    return [name.removesuffix("/WithoutBiases") for name in names]


def inspect(engine: BuiltEngine) -> Inspection:
    """Return each node's precision. A compiled layer lists its IR layers, which are named after nodes or outputs."""
    from optimizer.runtime.engines.openvino import OpenVinoSettings, compile_model, read_model

    settings = engine.read_settings(OpenVinoSettings)
    found: dict[str, str] = {}
    conversions = []
    for layer in compile_model(read_model(engine), settings.config).get_runtime_model().get_ordered_ops():
        kind, built = (layer.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision"))
        if kind in _CONVERSIONS:
            conversions.append(Conversion(name=layer.get_friendly_name(), kind=_CONVERSIONS[kind]))
        # What enters a fused subgraph as integers may be multiplied as either.
        elif kind in _COMPUTES or (kind in _FUSED and _TYPES.get(built) != INT8.name):
            found.update(dict.fromkeys(_original_names(layer), _TYPES.get(built, UNKNOWN)))
    precisions = {node: found[name] for node, names in settings.names.items() for name in names[::-1] if name in found}
    emulates_half = engine.description.asked == FP16.name and FP16.name not in precisions.values()
    return Inspection(precisions, conversions, emulates_half=emulates_half)


def triton(engine: BuiltEngine) -> TritonSettings:
    config = engine.settings.get("config", {})
    parameters = {key: value for key, value in config.items() if key in ("PERFORMANCE_HINT", "INFERENCE_NUM_THREADS")}
    warning = "Triton cannot hold OpenVINO to FP32, so a CPU that has BF16 may compute float layers in that"
    return TritonSettings("openvino", parameters=parameters, warnings=[warning])


BUILDER = Builder(build=build, inspect=inspect, profile=profile, options=OpenVinoOptions, triton=triton)
