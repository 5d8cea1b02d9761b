"""Grouped-query attention that reads each key and value once, where an export copies them for each head of a group."""

from __future__ import annotations

import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, producer_of

LAST_TWO_SWAPPED = (0, 1, 3, 2)


def before_repeat(value: ir.Value | None) -> ir.Value | None:
    """Return the `[batch, groups, length, size]` tensor whose heads `value` repeats, if there is one."""
    merged = producer_of(value, "Reshape")
    expanded = merged and producer_of(merged.inputs[0], "Expand")
    widened = expanded and producer_of(expanded.inputs[0], "Unsqueeze")
    if merged is None or expanded is None or widened is None or (source := widened.inputs[0]) is None:
        return None
    # A free axis may have another name in each tensor.
    values = source, *(node.outputs[0] for node in (widened, expanded, merged))
    shapes = [[size if isinstance(size, int) else None for size in each.shape or ()] for each in values]
    if [len(shape) for shape in shapes] != [4, 5, 5, 4]:
        return None
    batch, groups, repeats, length, size = shapes.pop(2)
    if groups is None or repeats is None:
        return None
    wanted = [[batch, groups, length, size], [batch, groups, 1, length, size], [batch, groups * repeats, length, size]]
    return source if shapes == wanted else None


def share_heads(editor: Editor, product: ir.Node) -> bool:
    """Have this MatMul take a group's heads as further rows, if its right side is repeated. Returns whether it is."""
    left, right = product.inputs
    transpose = producer_of(right, "Transpose")
    if transpose and tuple(attribute(transpose, "perm", ())) != LAST_TWO_SWAPPED:
        return False
    shared = before_repeat(transpose.inputs[0] if transpose else right)
    if shared is None or left is None or right is None or not (shared.shape and left.shape and right.shape):
        return False
    if len(left.shape) != 4 or left.shape[1] != right.shape[1]:
        return False

    def with_heads(value: ir.Value, count: object, name: str) -> ir.Value:
        shape = editor.constant(f"{product.name}/{name}/shape", [0, count, -1, 0])
        return editor.add("Reshape", [value, shape], f"{product.name}/{name}", value.dtype)

    product.replace_input_with(0, with_heads(left, shared.shape[1], "grouped"))
    if transpose:
        shared = editor.add("Transpose", [shared], f"{product.name}/keys", shared.dtype, perm=LAST_TWO_SWAPPED)
    product.replace_input_with(1, shared)
    result = product.outputs[0]
    editor.redirect_uses(result, with_heads(result, left.shape[1], "apart"))
    result.shape = None
    return True
