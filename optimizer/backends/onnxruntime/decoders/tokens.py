"""A decoder's first and last nodes: they take the padding out of its tokens, and pick the rows that need logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, is_constant, name_of, producer_of, sole_consumer
from optimizer.runtime.generation import LOGITS, LOGITS_START

_TOKENS, _HEAD = "tokens", "head"
_END = np.iinfo(np.int64).max
_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
# Given one input that is no weight, each token's result needs only its own row.
_BY_TOKEN = ("MatMul", "Cast", "Add", "Mul", "Div", "Tanh", "QuantizeLinear", "DequantizeLinear")


class Nodes:
    """Adds nodes under one name. An input may be a number or a list, and a result is int64 unless `dtype` says."""

    def __init__(self, editor: Editor, name: str) -> None:
        self.editor, self._name = editor, name

    def __call__(self, op_type: str, *inputs: Any, dtype: ir.DataType | None = _INT64, **attributes: Any) -> ir.Value:
        values = [
            each if isinstance(each, ir.Value) else self.editor.constant(f"{self._name}/constant", np.int64(each))
            for each in inputs
        ]
        return self.editor.add(op_type, values, f"{self._name}/{op_type.lower()}", dtype, **attributes)


@dataclass(frozen=True)
class Lengths:
    """What fused attention is told of the texts, from a mask whose last columns are the new tokens'."""

    # For each text: the index of its last token, and how many of the new ones are not padding.
    last: ir.Value
    new: ir.Value
    # The mask's width, and that less the new tokens, as a list of one.
    total: ir.Value
    past: ir.Value
    # Where the row of each new token now is. Padding has that of the token before it.
    places: ir.Value
    # The inputs with their padding last, by name.
    moved: dict[str, ir.Value]


def move_padding_last(editor: Editor, mask: ir.Value, given: list[ir.Value]) -> Lengths:
    """Have the graph read the inputs `given` with each row's padding at its end, where the kernel expects it."""
    add, readers = Nodes(editor, _TOKENS), {value: list(value.uses()) for value in given}
    width = add("Shape", mask, start=1, end=2)
    past = add("Sub", width, add("Shape", given[0], start=1, end=2))
    real = add("Slice", mask, past, [_END], [1])
    padding, before = add("Sub", 1, real), add("CumSum", real, 1, exclusive=1)
    new = add("Slice", counted := add("Add", before, real), [-1], [_END], [1])
    # A real token follows the real ones before it. Padding follows all of those, and the padding before it.
    shift = add("Add", add("Sub", new, before), add("CumSum", padding, 1, exclusive=1))
    order = add("Add", before, add("Mul", padding, shift))
    moved = {name_of(v): add("ScatterElements", v, order, v, dtype=v.dtype, axis=1) for v in given}
    for value, uses in readers.items():
        moved[name_of(value)].shape = value.shape
        for node, index in (use for use in uses if use.node.op_type != "Shape"):
            node.replace_input_with(index, moved[name_of(value)])
    # The kernel takes no empty text. Such a one gets a token, which its first real one overwrites.
    held = add("ReduceSum", mask, [1], keepdims=0)
    length = add("Max", held, 1)
    counts = (
        add("Sub", length, 1),
        add("Add", add("Squeeze", new, [1]), add("Sub", length, held)),
        add("Squeeze", width),
    )
    last, fresh, total = (add("Cast", count, dtype=_INT32, to=_INT32) for count in counts)
    return Lengths(last, fresh, total, past, add("Max", add("Sub", counted, 1), 0), moved)


def _is_weight(value: ir.Value | None) -> bool:
    node = producer_of(value, "Transpose", "Cast", "DequantizeLinear")
    return value is None or is_constant(value) or (node is not None and all(map(_is_weight, node.inputs)))


def _head(logits: ir.Value) -> list[ir.Value]:
    """Return the tensors from the logits back to the last that the head alone computes them from."""
    found = [logits]
    while (node := found[-1].producer()) and node.op_type in _BY_TOKEN:
        first, *others = node.inputs
        if (
            not all(map(_is_weight, others))
            or first is None
            or len(first.shape or ()) != 3
            or not sole_consumer(first, node.op_type)
        ):
            break
        found.append(first)
    return found


def narrow_logits(model: ir.Model, places: ir.Value | None) -> None:
    """Compute logits from the optional input `logits_start` on, in place. `places` says where each token's row is."""
    editor = Editor(model)
    add, start = Nodes(editor, _HEAD), editor.constant(LOGITS_START, np.zeros(1, np.int64))
    model.graph.inputs.append(start)
    *after, rows = _head(next(value for value in model.graph.outputs if value.name == LOGITS))
    readers, shape = [use for use in rows.uses() if use.node.op_type != "Shape"], list(rows.shape or ())
    if places is None:
        kept = add("Slice", rows, start, [_END], [1], dtype=rows.dtype)
    else:
        chosen = add("Unsqueeze", add("Slice", places, start, [_END], [1]), [2])
        width = add("Concat", [1, 1], add("Shape", rows, start=2), axis=0)
        kept = add("GatherElements", rows, add("Expand", chosen, width), dtype=rows.dtype, axis=1)
    for node, index in readers:
        node.replace_input_with(index, kept)
    if name_of(rows) == LOGITS:
        editor.detach_output(rows, kept)
    kept.shape = ir.Shape(shape)
    # The runtime shares memory between tensors whose axes have the same names.
    for value in (*after, kept):
        value.shape = value.shape and ir.Shape([value.shape[0], "kept", value.shape[2]])


def moves_rows(node: ir.Node) -> bool:
    """Whether it is a node from here that moves padding or picks rows, and so changes nothing for a single token."""
    return name_of(node).startswith((f"{_TOKENS}/scatterelements", f"{_HEAD}/gatherelements"))
