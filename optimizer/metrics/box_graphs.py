"""What `boxes` does in NumPy, as nodes. A row is x1, y1, x2, y2, score and class, and every shape is fixed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from calibration.rewrites.ends import FLOAT, Ends

if TYPE_CHECKING:
    from onnx_ir import Value

# How many boxes are considered for suppression: by the operator, and by a matrix of all their overlaps.
_CANDIDATES, _MATRIX_CANDIDATES = 3000, 1024
# A matrix gives the operator's result unless more boxes than this each decide the fate of the next.
_ROUNDS = 12


def _rows(ends: Ends, centred: Value, scores: Value, classes: Value) -> Value:
    middle, half = ends.columns(centred, 0, 2), ends.add("Mul", ends.columns(centred, 2, 4), 0.5)
    corners = ends.add("Sub", middle, half), ends.add("Add", middle, half)
    return ends.add("Concat", *corners, scores, ends.add("Cast", classes, to=FLOAT), axis=2)


def from_candidates(ends: Ends, rows: Value, *, objectness: bool) -> Value:
    scores, classes = ends.largest(ends.columns(rows, 5 if objectness else 4), 1)
    return _rows(ends, rows, ends.add("Mul", scores, ends.columns(rows, 4, 5)) if objectness else scores, classes)


def from_queries(ends: Ends, logits: Value, centred: Value) -> Value:
    return _rows(ends, centred, *ends.largest(ends.columns(ends.add("Softmax", logits, axis=-1), 0, -1), 1))


def _scores(ends: Ends, rows: Value) -> Value:
    return ends.add("Squeeze", ends.columns(rows, 4, 5), [2])


def best(ends: Ends, rows: Value, count: int, least: float) -> Value:
    """So many rows, best first. Those that score under `least`, or that there are too few for, are zeros."""
    padded = ends.add("Pad", rows, [0, 0, 0, 0, count, 0])
    chosen = ends.rows(padded, ends.largest(_scores(ends, padded), count)[1], 6)
    return ends.add(
        "Mul", chosen, ends.add("Cast", ends.add("GreaterOrEqual", ends.columns(chosen, 4, 5), least), to=FLOAT)
    )


def _overlapping(ends: Ends, corners: Value, iou: float) -> Value:
    """1 at [i, j] if box i comes before box j, and they overlap by more than `iou`."""

    def pairs(op_type: str, column: Value) -> Value:
        return ends.add(op_type, column, ends.add("Transpose", column, perm=[0, 2, 1]))

    left, top, right, bottom = (ends.columns(corners, n, n + 1) for n in range(4))
    width = ends.add("Relu", ends.add("Sub", pairs("Min", right), pairs("Max", left)))
    height = ends.add("Relu", ends.add("Sub", pairs("Min", bottom), pairs("Max", top)))
    shared = ends.add("Mul", width, height)
    areas = ends.add("Mul", ends.add("Sub", right, left), ends.add("Sub", bottom, top))
    over = ends.add("Greater", shared, ends.add("Mul", ends.add("Sub", pairs("Add", areas), shared), iou))
    ranks = np.arange(_MATRIX_CANDIDATES, dtype=np.float32)
    return ends.add("Cast", ends.add("And", over, ends.add("Less", ranks[:, None], ranks[None])), to=FLOAT)


def _kept_by_matrix(ends: Ends, corners: Value, scores: Value, iou: float) -> Value:
    """A box stays if no better one that stays overlaps it. Each round settles one more link of every such chain."""
    overlapping = _overlapping(ends, corners, iou)
    kept = ends.add("Cast", ends.add("Greater", ends.add("Unsqueeze", scores, [1]), 0.0), to=FLOAT)
    for _ in range(_ROUNDS):
        kept = ends.add("Relu", ends.add("Sub", 1.0, ends.add("MatMul", kept, overlapping)))
    return ends.add("Squeeze", kept, [1])


def _kept_by_operator(ends: Ends, corners: Value, scores: Value, iou: float, most: int) -> Value:
    limits = np.array([most]), np.array([iou]), np.array([0.0])
    kept = ends.add("NonMaxSuppression", corners, ends.add("Unsqueeze", scores, [1]), *limits)
    places = ends.add("Gather", kept, [0, 2], axis=1)
    ones = ends.add("Cast", ends.add("GreaterOrEqual", ends.add("Gather", kept, np.array(0), axis=1), 0), to=FLOAT)
    return ends.add("ScatterND", ends.add("Mul", scores, 0.0), places, ones)


def suppressed(ends: Ends, rows: Value, iou: float, most: int, least: float) -> Value:
    """With zeros for the rows that non-maximum suppression within each class drops."""
    rows = best(ends, rows, _MATRIX_CANDIDATES if ends.fixed_shapes else _CANDIDATES, least)
    corners, scores = ends.columns(rows, 0, 4), _scores(ends, rows)
    # Each class is moved clear of the others, so that one suppression serves them all.
    extent = ends.add("Mul", ends.add("ReduceMax", ends.add("Abs", corners), keepdims=0), 2.0)
    apart = ends.add("Add", corners, ends.add("Mul", ends.columns(rows, 5), extent))
    if ends.fixed_shapes:
        mask = _kept_by_matrix(ends, apart, scores, iou)
    else:
        mask = _kept_by_operator(ends, apart, scores, iou, most)
    return ends.add("Mul", rows, ends.add("Unsqueeze", mask, [2]))
