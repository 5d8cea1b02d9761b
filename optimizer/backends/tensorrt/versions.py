"""All that differs between TensorRT 8.6, 10, 11 and TensorRT for RTX."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from calibration.precisions import BF16, FP16, FP32, INT8
from optimizer.runtime import InputError, SetupError
from optimizer.runtime.engines.tensorrt_library import TensorRtLibrary

if TYPE_CHECKING:
    import onnx_ir as ir

_WEAK_OPSET = 17


def polygraphy(library: TensorRtLibrary) -> Any:
    """Import Polygraphy's TensorRT backend, which settles on one of the two libraries at its first import."""
    wanted = "1" if library.rtx else "0"
    if "polygraphy" in sys.modules and os.environ.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != wanted:
        raise SetupError("one process cannot build with both TensorRT and TensorRT for RTX.")
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = wanted
    return import_module("polygraphy.backend.trt")


@dataclass(frozen=True)
class LoweredModel:
    """A model as one flavour parses it, with what its graph can no longer say."""

    model: ir.Model
    # Builder flags by Polygraphy's names, which are also trtexec's.
    flags: tuple[str, ...] = ()
    # Nodes whose precision, fp32 or fp16, the builder may not choose.
    pinned: Mapping[str, str] = field(default_factory=dict)


def lower(model: ir.Model, library: TensorRtLibrary) -> LoweredModel:
    return LoweredModel(model) if library.strongly_typed else lower_to_weak_typing(model)


def lower_to_weak_typing(model: ir.Model) -> LoweredModel:
    """A weakly typed TensorRT picks precisions itself, from flags, and parses only FP32 Q/DQ at opset 17.

    Returns a changed copy of `model`.
    """
    import onnx_ir as ir

    from calibration.graphs import graph, precision
    from calibration.rewrites import widen

    if BF16.name in precision.node_precisions(model).values():
        raise InputError("TensorRT 8 has no BF16. Use `dtype: fp16`, or TensorRT 10 or later.")
    if newer := precision.quantized_in(model) - {INT8.name}:
        raise InputError(f"TensorRT 8 has no {min(newer).upper()}. Use `int8`, or TensorRT 10 or later.")
    narrow = widen.narrow_nodes(model)
    wide = [n for n in model.graph.all_nodes() if n.name not in narrow and n.outputs[0].dtype == ir.DataType.FLOAT]
    quantized = precision.is_quantized(model)
    flags = tuple(flag for flag, needed in (("fp16", narrow), ("int8", quantized)) if needed)
    model = widen.widen(model, keep_rounding=False)
    pinned = dict.fromkeys(map(graph.name_of, wide), FP32.name) if narrow else {}
    if quantized:
        # Beside Q/DQ, it computes attention in FP32 although it is allowed FP16.
        pinned |= dict.fromkeys(narrow & _float_attention(model), FP16.name)
    editor = graph.Editor(model)
    for node in list(model.graph.all_nodes()):
        _to_weak_form(node, editor)
    model.opset_imports[""] = min(graph.opset(model), _WEAK_OPSET)
    model.ir_version = min(model.ir_version, 8)
    return LoweredModel(graph.tidy(model), flags, pinned)


def _float_attention(model: ir.Model) -> set[str]:
    """Return the products of two activations that are not in INT8, and if there are any, the inner Softmax nodes."""
    from calibration.graphs.graph import name_of, producer_of
    from calibration.quantize.placement import multiplies_activations

    inner = [node for node in model.graph.all_nodes() if not node.outputs[0].is_graph_output()]
    products = [n for n in inner if multiplies_activations(n) and not producer_of(n.inputs[0], "DequantizeLinear")]
    return set(map(name_of, products + [n for n in inner if products and n.op_type == "Softmax"]))


def _to_weak_form(node: ir.Node, editor: Any) -> None:
    import numpy as np
    import onnx_ir as ir

    from calibration.graphs.graph import attribute, constant, operand

    for name in ("saturate", "num_outputs", "block_size", "output_dtype", "noop_with_empty_axes"):
        if name != "noop_with_empty_axes" or node.op_type != "ReduceSum":
            node.attributes.pop(name, None)
    if node.op_type == "Shape" and node.attributes:
        # It ignores `start` and `end`.
        ends = (attribute(node, "start", 0), attribute(node, "end", 2**31 - 1), 0)
        bounds = [editor.constant(f"{node.name}/bound", np.array([end], np.int64)) for end in ends]
        whole = editor.add("Shape", node.inputs, f"{node.name}/whole", ir.DataType.INT64, graph=node.graph)
        node.op_type = "Slice"
        node.attributes.clear()
        node.resize_inputs(4)
        for index, value in enumerate((whole, *bounds)):
            node.replace_input_with(index, value)
    if node.op_type in ("Conv", "ConvTranspose") and (weight := node.inputs[1]) and weight.shape:
        # It cannot tell the size of a dequantised kernel.
        node.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", weight.shape.numpy()[2:])
    reduces = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
    if reduces and (axes := constant(operand(node, 1))) is not None:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes.tolist())
        node.resize_inputs(1)
    elif (
        node.op_type == "DequantizeLinear"
        and (integers := constant(node.inputs[0])) is not None
        and integers.dtype == np.int8
    ):
        # It takes weights only as floats that it quantises itself, and these round back to the same integers.
        scales, axis = constant(node.inputs[1]), attribute(node, "axis", 1)
        assert scales is not None
        spread = scales.reshape([-1 if i == axis % integers.ndim else 1 for i in range(integers.ndim)])
        weights = editor.constant(f"{node.outputs[0].name}/float", integers * spread)
        inputs = [weights, *node.inputs[1:]]
        again = editor.add("QuantizeLinear", inputs, f"{weights.name}/again", ir.DataType.INT8, axis=axis)
        node.replace_input_with(0, again)


def pin(network: Any, pinned: Mapping[str, str], trt: Any) -> dict[str, str]:
    """Hold these nodes' layers to their precisions. Returns the same by the layers' names."""
    free = (trt.LayerType.CONSTANT, trt.LayerType.SHAPE, trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE)
    types = {FP32.name: trt.float32, FP16.name: trt.float16}
    # Chosen before any is set, in case a type that is set spreads to the layers after it.
    chosen = []
    for layer in network:
        wanted = pinned.get(layer.name) or pinned.get(getattr(layer, "metadata", "").removeprefix("[ONNX Layer: ")[:-1])
        floats = all(layer.get_output(index).dtype == trt.float32 for index in range(layer.num_outputs))
        if wanted and floats and layer.type not in free:
            chosen.append((layer, wanted))
    for layer, wanted in chosen:
        layer.precision = types[wanted]
        for index in range(layer.num_outputs):
            layer.set_output_type(index, types[wanted])
    return {layer.name: wanted for layer, wanted in chosen}
