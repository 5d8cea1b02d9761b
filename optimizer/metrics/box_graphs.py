"""What `boxes` does in NumPy, as nodes. A row is x1, y1, x2, y2, score and class, and every shape is fixed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from calibration.rewrites.ends import FLOAT, Ends

if TYPE_CHECKING:
    from onnx_ir import Value

# The most that TensorRT's TopK gives is 3,840.
CANDIDATES = 3000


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


def suppressed(ends: Ends, rows: Value, iou: float, most: int, least: float) -> Value:
    """With zeros for the rows that non-maximum suppression within each class drops."""
    rows = best(ends, rows, CANDIDATES, least)
    corners, scores = ends.columns(rows, 0, 4), _scores(ends, rows)
    # Each class is moved clear of the others, so that one suppression serves them all.
    extent = ends.add("Mul", ends.add("ReduceMax", ends.add("Abs", corners), keepdims=0), 2.0)
    apart = ends.add("Add", corners, ends.add("Mul", ends.columns(rows, 5), extent))
    limits = np.array([most]), np.array([iou]), np.array([0.0])
    kept = ends.add("NonMaxSuppression", apart, ends.add("Unsqueeze", scores, [1]), *limits)
    places = ends.add("Gather", kept, [0, 2], axis=1)
    ones = ends.add("Cast", ends.add("GreaterOrEqual", ends.add("Gather", kept, np.array(0), axis=1), 0), to=FLOAT)
    mask = ends.add("ScatterND", ends.add("Mul", scores, 0.0), places, ones)
    return ends.add("Mul", rows, ends.add("Unsqueeze", mask, [2]))
