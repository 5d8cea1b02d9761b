"""Arithmetic on a few columns of short rows, for a runtime that splits and joins rows one at a time.

A detection head splits each box into its centre, size and scores, decodes the first two, and joins them again. The
copies take far longer than the arithmetic. Doing each column's arithmetic on whole rows, and selecting that column,
fuses into one pass over the tensor.
"""

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
# Most of that arithmetic is thrown away, and it grows with both of these.
_MOST_COLUMNS, _MOST_CHANGED = 256, 8


def _branch(result: ir.Value) -> tuple[ir.Value, list[ir.Node]]:
    """Return the value that `result` comes from by arithmetic with constants, and those nodes in order."""
    nodes: list[ir.Node] = []
    while node := graph.producer_of(result, *_ARITHMETIC):
        varying = {value for value in node.inputs if value is not None and not graph.is_constant(value)}
        if len(varying) != 1 or (source := varying.pop()).shape != result.shape:
            break
        result, nodes = source, [node, *nodes]
    return result, nodes


def _widths(node: ir.Node) -> list[int]:
    """Return those of the outputs of a Split or Concat of FP32 rows. With a dynamic axis, the one pass is slower."""
    shapes = [value.shape.numpy() for value in node.outputs if value.shape and value.shape.is_static()]
    if len(shapes) != len(node.outputs) or node.outputs[0].dtype != ir.DataType.FLOAT:
        return []
    return [shape[-1] for shape in shapes] if graph.attribute(node, "axis", 0) in (-1, len(shapes[0]) - 1) else []


def _on_whole_rows(editor: graph.Editor, rows: ir.Value, nodes: list[ir.Node], column: int) -> ir.Value:
    """Repeat a branch on all of `rows`, with the constants that it has for one of its columns."""
    for node in nodes:
        name, operands = f"{graph.name_of(node)}/whole", []
        for value in node.inputs:
            if (array := graph.constant(value)) is None:
                value = rows
            elif array.ndim and array.shape[-1] > 1:
                value = editor.constant(f"{name}/constant", array[..., column : column + 1])
            operands.append(value)
        rows = editor.add(node.op_type, operands, name)
    return rows


def rewrite(model: ir.Model) -> ir.Model:
    """Replace each Split of short rows whose parts are joined again in their order, in place. Returns `model`."""
    editor = graph.Editor(model)
    for join in [node for node in model.graph if node.op_type == "Concat" and _widths(node)]:
        parts, branches = zip(*(_branch(value) for value in join.inputs if value is not None), strict=True)
        split = graph.producer_of(parts[0], "Split")
        if not split or parts != tuple(split.outputs) or not (widths := _widths(split)):
            continue
        columns = [(nodes, column) for nodes, width in zip(branches, widths, strict=True) for column in range(width)]
        changed = [place for place, (nodes, _) in enumerate(columns) if nodes]
        if len(columns) > _MOST_COLUMNS or not 0 < len(changed) <= _MOST_CHANGED:
            continue
        result = rows = graph.data_input(split)
        for place in changed:
            name = f"{graph.name_of(join)}/{place}"
            selected = editor.constant(f"{name}/selected", np.arange(len(columns)) == place)
            result = editor.add("Where", [selected, _on_whole_rows(editor, rows, *columns[place]), result], name)
        result.shape = rows.shape
        editor.redirect_uses(join.outputs[0], result)
    return graph.tidy(model)
