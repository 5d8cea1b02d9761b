"""What `boxes` does in NumPy, as nodes. A row is x1, y1, x2, y2, score and class, and every shape is fixed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from calibration.rewrites.graph_io import FLOAT, GraphIOEditor
from optimizer.runtime.boxes import grid_terms

if TYPE_CHECKING:
    from onnx_ir import Value

# How many boxes are considered for suppression: by the operator, and by a matrix of all their overlaps.
_CANDIDATES, _MATRIX_CANDIDATES = 3000, 1024
# A matrix gives the operator's result unless more boxes than this each decide the fate of the next.
_ROUNDS = 12


def _rows(editor: GraphIOEditor, centred: Value, scores: Value, classes: Value) -> Value:
    middle, half = editor.columns(centred, 0, 2), editor.add("Mul", editor.columns(centred, 2, 4), 0.5)
    corners = editor.add("Sub", middle, half), editor.add("Add", middle, half)
    return editor.add("Concat", *corners, scores, editor.add("Cast", classes, to=FLOAT), axis=2)


def from_candidates(editor: GraphIOEditor, rows: Value, *, objectness: bool) -> Value:
    scores, classes = editor.largest(editor.columns(rows, 5 if objectness else 4), 1)
    return _rows(editor, rows, editor.add("Mul", scores, editor.columns(rows, 4, 5)) if objectness else scores, classes)


def from_queries(editor: GraphIOEditor, logits: Value, centred: Value) -> Value:
    return _rows(editor, centred, *editor.largest(editor.columns(editor.add("Softmax", logits, axis=-1), 0, -1), 1))


def _scores(editor: GraphIOEditor, rows: Value) -> Value:
    return editor.add("Squeeze", editor.columns(rows, 4, 5), [2])


def best(editor: GraphIOEditor, rows: Value, count: int, least: float) -> Value:
    """Return so many rows, best first. Those that score under `least`, or that there are too few for, are zeros."""
    padded = editor.add("Pad", rows, [0, 0, 0, 0, count, 0])
    chosen = editor.rows(padded, editor.largest(_scores(editor, padded), count)[1], 6)
    reached = editor.add("GreaterOrEqual", editor.columns(chosen, 4, 5), least)
    return editor.add("Mul", chosen, editor.add("Cast", reached, to=FLOAT))


def _overlapping(editor: GraphIOEditor, corners: Value, iou: float) -> Value:
    """Return 1 at [i, j] if box i comes before box j, and they overlap by more than `iou`."""

    def pairs(op_type: str, column: Value) -> Value:
        return editor.add(op_type, column, editor.add("Transpose", column, perm=[0, 2, 1]))

    left, top, right, bottom = (editor.columns(corners, n, n + 1) for n in range(4))
    width = editor.add("Relu", editor.add("Sub", pairs("Min", right), pairs("Max", left)))
    height = editor.add("Relu", editor.add("Sub", pairs("Min", bottom), pairs("Max", top)))
    shared = editor.add("Mul", width, height)
    areas = editor.add("Mul", editor.add("Sub", right, left), editor.add("Sub", bottom, top))
    over = editor.add("Greater", shared, editor.add("Mul", editor.add("Sub", pairs("Add", areas), shared), iou))
    ranks = np.arange(_MATRIX_CANDIDATES, dtype=np.float32)
    return editor.add("Cast", editor.add("And", over, editor.add("Less", ranks[:, None], ranks[None])), to=FLOAT)


def _kept_by_matrix(editor: GraphIOEditor, corners: Value, scores: Value, iou: float) -> Value:
    """A box stays if no better one that stays overlaps it. Each round settles one more link of every such chain."""
    overlapping = _overlapping(editor, corners, iou)
    kept = editor.add("Cast", editor.add("Greater", editor.add("Unsqueeze", scores, [1]), 0.0), to=FLOAT)
    for _ in range(_ROUNDS):
        kept = editor.add("Relu", editor.add("Sub", 1.0, editor.add("MatMul", kept, overlapping)))
    return editor.add("Squeeze", kept, [1])


def _kept_by_operator(editor: GraphIOEditor, corners: Value, scores: Value, iou: float, most: int) -> Value:
    limits = np.array([most]), np.array([iou]), np.array([0.0])
    kept = editor.add("NonMaxSuppression", corners, editor.add("Unsqueeze", scores, [1]), *limits)
    places = editor.add("Gather", kept, [0, 2], axis=1)
    found = editor.add("GreaterOrEqual", editor.add("Gather", kept, np.array(0), axis=1), 0)
    ones = editor.add("Cast", found, to=FLOAT)
    return editor.add("ScatterND", editor.add("Mul", scores, 0.0), places, ones)


def suppress(editor: GraphIOEditor, rows: Value, iou: float, most: int, least: float) -> Value:
    """Return the rows, with zeros for those that non-maximum suppression within each class drops."""
    rows = best(editor, rows, _MATRIX_CANDIDATES if editor.fixed_shapes else _CANDIDATES, least)
    corners, scores = editor.columns(rows, 0, 4), _scores(editor, rows)
    # Each class is moved clear of the others, so that one suppression serves them all.
    extent = editor.add("Mul", editor.add("ReduceMax", editor.add("Abs", corners), keepdims=0), 2.0)
    apart = editor.add("Add", corners, editor.add("Mul", editor.columns(rows, 5), extent))
    if editor.fixed_shapes:
        mask = _kept_by_matrix(editor, apart, scores, iou)
    else:
        mask = _kept_by_operator(editor, apart, scores, iou, most)
    return editor.add("Mul", rows, editor.add("Unsqueeze", mask, [2]))


def give_grid(editor: GraphIOEditor, rows: Value, names: tuple[str, str], cells: int, classes: int, width: int) -> None:
    """Make the model's outputs the grid that `boxes.from_grid` reads, with a cell for each row."""
    columns = (editor.columns(rows, *span) for span in ((0, 4), (4, 5), (5, 6)))
    corners, scores, numbers = (editor.add("Transpose", part, perm=[0, 2, 1]) for part in columns)
    origins, units = grid_terms(cells, width)
    own = editor.add("Cast", editor.add("Equal", numbers, np.arange(classes, dtype=float)[:, None]), to=FLOAT)
    bbox = editor.add("Tile", editor.add("Div", editor.add("Sub", corners, origins), units), [1, classes, 1])
    editor.give(editor.add("Unsqueeze", editor.add("Mul", own, scores), [2]), names[0], (classes, 1, cells))
    editor.append_output(editor.add("Unsqueeze", bbox, [2]), names[1], (4 * classes, 1, cells))
