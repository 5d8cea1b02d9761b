"""Turns an FP16 or BF16 graph back into FP32: to emulate its rounding, or for a runtime that picks types itself."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from calibration.graphs.graph import MOVEMENT, Editor, attribute, name_of, normalize, set_operator, subgraphs, tidy
from calibration.graphs.precision import data_type
from calibration.precisions import BF16, FP16

_HALVES = (data_type(FP16), data_type(BF16))
FLOAT = ir.DataType.FLOAT


def narrow_nodes(model: ir.Model) -> set[str]:
    nodes = model.graph.all_nodes()
    return {name_of(n) for n in nodes if any(v is not None and v.dtype in _HALVES for v in (*n.inputs, *n.outputs))}


def in_fp32(model: ir.Model) -> ir.Model:
    """Return what the quantiser starts from: `model` itself, or an FP32 copy if it has 16-bit weights."""
    narrow = any(value.dtype in _HALVES for value in model.graph.initializers.values())
    return normalize(widen(model, keep_rounding=False)) if narrow else model


def widen(model: ir.Model, *, keep_rounding: bool) -> ir.Model:
    """Return a copy in FP32. With `keep_rounding`, each 16-bit result rounds and overflows as it would on hardware."""
    model = model.clone()
    editor = Editor(model)
    nodes = list(model.graph.all_nodes())
    public = {v: v.dtype for v in (*model.graph.inputs, *model.graph.outputs) if v.dtype in _HALVES}
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None and value.const_value.dtype in _HALVES:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
                value.type = ir.TensorType(FLOAT)
        for value in graph.inputs:
            if value in public:
                _reroute(value, editor.add("Cast", [value], f"{value.name}/wide", to=FLOAT))
            elif value.dtype in _HALVES:
                value.type = ir.TensorType(FLOAT)
    for node in nodes:
        if node.op_type == "ConstantOfShape" and node.outputs[0].dtype in _HALVES:
            fill = attribute(node, "value").numpy().astype(np.float32)
            node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
        if node.op_type == "Cast" and attribute(node, "to") in _HALVES:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT)
        for value in node.outputs:
            dtype = value.dtype
            if dtype not in _HALVES:
                continue
            value.type = ir.TensorType(FLOAT)
            if value in public:
                editor.detach_output(value, editor.add("Cast", [value], f"{value.name}/narrow", dtype, to=dtype))
            elif keep_rounding and node.op_type not in MOVEMENT | {"DequantizeLinear"} and not any(subgraphs(node)):
                rounded = editor.add("Cast", [value], f"{value.name}/narrow", dtype, graph=node.graph, to=dtype)
                wide = editor.add("Cast", [rounded], f"{value.name}/rounded", graph=node.graph, to=FLOAT)
                _reroute(value, wide, skip=rounded.producer())
    for node in nodes:
        source = node.inputs[0] if node.op_type == "Cast" else None
        if source is not None and source.dtype == node.outputs[0].dtype == FLOAT:
            set_operator(node, "Identity", inputs=1)
    common.IdentityEliminationPass()(tidy(model))
    return model


def _reroute(value: ir.Value, replacement: ir.Value, skip: ir.Node | None = None) -> None:
    for node, index in list(value.uses()):
        if node is not replacement.producer() and node is not skip:
            node.replace_input_with(index, replacement)
