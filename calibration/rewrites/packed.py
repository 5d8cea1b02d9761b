"""Gives ONNX Runtime its own operators for weights that are stored as integers and multiplied by floats.

In the standard form, such weights pass a DequantizeLinear, which would expand all of them on every call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs.embedding_tables import is_lookup
from calibration.graphs.graph import Array, Editor, attribute, constant, data_input, name_of, operand, producer_of, tidy

DOMAIN = "com.microsoft"
_BLOCKS = (128, 64, 32, 16)
# The kernel rounds each block of its input to 8 bits too, which takes far less time than it does in floats.
_INT8_ACCURACY_LEVEL = 4


@dataclass(frozen=True)
class _PackedWeights:
    """Weights with a row for each output: `[rows, blocks, bytes]` of unsigned integers, `[rows, blocks]` of scales."""

    integers: ir.Value
    scales: ir.Value
    # Empty where each block's zero is the middle level.
    zeros: list[ir.Value]
    bits: int
    rows: int
    width: int
    block: int


def _pack_levels(levels: Array, bits: int) -> Array:
    """Return each row's unsigned levels as bytes. In 4 bits, a row of odd length is padded."""
    if bits == 8:
        return levels
    levels = np.pad(levels, ((0, 0), (0, levels.shape[1] % 2)))
    return np.asarray(levels[:, ::2] | levels[:, 1::2] << 4)


def _pack(editor: Editor, node: ir.Node, *, transposed: bool) -> _PackedWeights | None:
    """Pack a DequantizeLinear's weights, if they fit. They are `transposed` if they have a column for each output."""
    integers, scales, zero = (constant(operand(node, index)) for index in range(3))
    stored, block, axis = data_input(node).dtype, attribute(node, "block_size", 0), attribute(node, "axis", 1) % 2
    if integers is None or scales is None or stored is None or integers.ndim != 2 or not scales.ndim:
        return None
    shifted = stored == ir.DataType.UINT4 and transposed and zero is not None
    centred = stored in (ir.DataType.INT4, ir.DataType.INT8) and (zero is None or not zero.astype(np.int8).any())
    if not (shifted or centred) or axis != (transposed != bool(block)):
        return None
    rows: Array = integers.astype(np.int8).T if transposed else integers.astype(np.int8)
    count, width = rows.shape
    size = block or next((size for size in _BLOCKS[1:] if width % size == 0), _BLOCKS[-1])
    if size not in _BLOCKS:
        return None
    blocks, bits, name = -(-width // size), stored.bitwidth, name_of(node.outputs[0])
    scales = (scales.T if transposed else scales) if block else scales[:, None].repeat(blocks, axis=1)
    levels = np.pad(rows, ((0, 0), (0, blocks * size - width))).view(np.uint8) + np.uint8(centred << bits - 1)
    packed = editor.constant(f"{name}/packed", _pack_levels(levels, bits).reshape(count, blocks, -1))
    zeros = []
    if shifted and zero is not None:
        zeros.append(editor.constant(f"{name}/zeros", _pack_levels(zero.astype(np.uint8).T, bits)))
    return _PackedWeights(packed, editor.compact_constant(f"{name}/scales", scales), zeros, bits, count, width, size)


def _rewrite_matmul(node: ir.Node, packed: _PackedWeights, *, gpu: bool) -> None:
    node.domain, node.op_type = DOMAIN, "MatMulNBits"
    node.resize_inputs(3 + len(packed.zeros))
    for index, given in enumerate((packed.integers, packed.scales, *packed.zeros), 1):
        node.replace_input_with(index, given)
    sizes = {"K": packed.width, "N": packed.rows, "bits": packed.bits, "block_size": packed.block}
    for name, value in (sizes | {"accuracy_level": 0 if gpu else _INT8_ACCURACY_LEVEL}).items():
        node.attributes[name] = ir.AttrInt64(name, value)


def _rewrite_lookup(editor: Editor, node: ir.Node, packed: _PackedWeights) -> None:
    """Replace a Gather by nodes that dequantise only the rows that are asked for."""
    name, dtype = name_of(node), packed.scales.dtype
    assert dtype is not None

    def add(op_type: str, *inputs: ir.Value | Array | list[int], **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else editor.constant(f"{name}/constant", each) for each in inputs]
        return editor.add(op_type, values, f"{name}/{op_type.lower()}", None, graph=node.graph, **attributes)

    indices = data_input(node, 1)
    levels = add("Sub", add("Cast", add("Gather", packed.integers, indices), to=dtype), np.array(128, dtype.numpy()))
    values = add("Mul", levels, add("Unsqueeze", add("Gather", packed.scales, indices), [-1]))
    padded_width = -(-packed.width // packed.block) * packed.block
    values = add("Reshape", values, add("Concat", add("Shape", indices), [padded_width], axis=0))
    if packed.width % packed.block:
        values = add("Slice", values, [0], [packed.width], [-1])
    values.dtype = dtype
    editor.redirect_uses(node.outputs[0], values)


def _is_weight_only(node: ir.Node, index: int) -> bool:
    return node.op_type == "MatMul" and index == 1 and not producer_of(node.inputs[0], "DequantizeLinear")


def rewrite(model: ir.Model, *, gpu: bool = False) -> ir.Model:
    """Give MatMuls and lookups their weights in packed form, in place. Returns `model`."""
    editor, changed = Editor(model), False
    for node in [node for node in model.graph if node.op_type == "DequantizeLinear"]:
        uses = list(node.outputs[0].uses())
        lookups = [use.node for use in uses if is_lookup(use)]
        if transposed := bool(attribute(node, "block_size", 0)) and any(_is_weight_only(*use) for use in uses):
            products, lookups = [use.node for use in uses if _is_weight_only(*use)], []
        else:
            turned = (use for n, _ in uses if n.op_type == "Transpose" and lookups for use in n.outputs[0].uses())
            products = [use.node for use in turned if _is_weight_only(*use)]
        packed = _pack(editor, node, transposed=transposed) if products or lookups else None
        if packed is None or (lookups and packed.bits != 8):
            continue
        for product in products:
            _rewrite_matmul(product, packed, gpu=gpu)
            model.opset_imports[DOMAIN] = 1
        for lookup in lookups:
            _rewrite_lookup(editor, lookup, packed)
        changed = True
    return tidy(model) if changed else model
