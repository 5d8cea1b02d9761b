"""Other forms of a model's Q/DQ pairs, among which a build may choose."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, constant, data_input, is_constant, operand, producer_of, tidy

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# A runtime fuses these into the quantised layer before them, unless a cast comes between.
_FUSED = frozenset({"Add", "Relu", "Clip", "MaxPool"})


def quantizer_of(value: ir.Value | None) -> ir.Node | None:
    """Return the Q node of the Q/DQ pair that gives `value`."""
    dequantizer = producer_of(value, "DequantizeLinear")
    return dequantizer and producer_of(dequantizer.inputs[0], "QuantizeLinear")


def is_weight(value: ir.Value | None) -> bool:
    dequantizer = producer_of(value, "DequantizeLinear")
    return is_constant(dequantizer.inputs[0] if dequantizer else value)


def readers(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that read an activation through a Q/DQ pair."""
    return [node for node in model.graph if any(map(quantizer_of, node.inputs))]


def has_narrow_scales(model: ir.Model) -> bool:
    return any(node.op_type == "QuantizeLinear" and data_input(node, 1).dtype == HALF for node in model.graph)


def _dequantize_weights(editor: Editor, dequantizer: ir.Node) -> ir.Value:
    stored, scales, zero = (constant(operand(dequantizer, index)) for index in range(3))
    assert stored is not None and scales is not None
    axis = attribute(dequantizer, "axis", 1) % max(stored.ndim, 1)
    spread = [-1 if index == axis and scales.size > 1 else 1 for index in range(stored.ndim)]
    levels = stored.astype(np.float32) - (0 if zero is None else zero.astype(np.float32).reshape(spread))
    weights = (levels * scales.reshape(spread)).astype(scales.dtype)
    return editor.constant(f"{dequantizer.outputs[0].name}/float", weights)


def bypass_qdq(model: ir.Model, names: Collection[str]) -> ir.Model:
    """Return a copy in which these nodes read floats. Their weights keep the values that they were rounded to."""
    model = model.clone()
    editor = Editor(model)
    for node in [node for node in model.graph if node.name in names]:
        for index, value in enumerate(node.inputs):
            if quantizer := quantizer_of(value):
                node.replace_input_with(index, quantizer.inputs[0])
            elif (dequantizer := producer_of(value, "DequantizeLinear")) and is_weight(value):
                node.replace_input_with(index, _dequantize_weights(editor, dequantizer))
    return tidy(model)


def _nodes_to_widen(model: ir.Model) -> set[ir.Node]:
    wide = set(readers(model))
    for node in list(wide):
        wide.update(filter(None, (producer_of(value, "DequantizeLinear") for value in node.inputs)))
        wide.update(filter(None, map(quantizer_of, node.inputs)))
    for node in model.graph:
        sources = [value.producer() for value in node.inputs if value is not None and not is_constant(value)]
        if node.op_type in _FUSED and sources and wide.issuperset(sources):
            wide.add(node)
    return wide


def with_wide_scales(model: ir.Model) -> ir.Model:
    """Return a copy whose Q/DQ pairs, and the layers that read them, have FP32 in place of FP16."""
    model = model.clone()
    editor, wide = Editor(model), _nodes_to_widen(model)
    widened: dict[ir.Value, ir.Value] = {}

    def in_fp32(value: ir.Value) -> ir.Value:
        if (array := constant(value)) is not None:
            return editor.constant(f"{value.name}/wide", array.astype(np.float32))
        if (cast := producer_of(value, "Cast")) and data_input(cast).dtype == FLOAT:
            return data_input(cast)
        return editor.add("Cast", [value], f"{value.name}/wide", to=FLOAT)

    for node in [node for node in model.graph if node in wide]:
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == HALF:
                if value not in widened:
                    widened[value] = in_fp32(value)
                node.replace_input_with(index, widened[value])
        for value in (value for value in node.outputs if value.dtype == HALF):
            others = [use for use in value.uses() if use.node not in wide]
            value.type, narrow = ir.TensorType(FLOAT), editor.add("Cast", [value], f"{value.name}/half", HALF, to=HALF)
            for reader, index in others:
                reader.replace_input_with(index, narrow)
            if value.is_graph_output():
                editor.detach_output(value, narrow)
    return tidy(model)
