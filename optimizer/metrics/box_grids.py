"""Boxes as the parser that is built into DeepStream's nvinfer reads them.

It takes a grid: `cov` has each class's score in each cell, and `bbox` has each class's box there, as distances from the
cell's corner in units of 35 pixels. A detector's final boxes are given to it as one row of such cells.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from optimizer.metrics.boxes import Boxes
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array

if TYPE_CHECKING:
    from onnx_ir import Value

    from calibration.rewrites.ends import Ends

OUTPUTS = ("cov", "bbox")
_UNIT = 35.0


def _terms(cells: int, width: int) -> tuple[Array, Array]:
    """Each `[4, cells]`: a corner's pixel is the first plus the second times the number in `bbox`."""
    across = np.arange(cells) * math.ceil(width / cells) + 0.5
    origins = np.stack([across, np.full(cells, 0.5)] * 2)
    return origins, np.broadcast_to(np.array([[-_UNIT], [-_UNIT], [_UNIT], [_UNIT]]), origins.shape)


def read(cov: Array, bbox: Array, width: int) -> Boxes:
    """Of one image, in the pixels of the model's input."""
    classes, cells = np.nonzero(cov[:, 0] > 0)
    origins, units = _terms(cov.shape[-1], width)
    corners = origins + units * bbox.reshape(len(cov), 4, -1)
    return Boxes(corners[classes, :, cells], cov[classes, 0, cells].astype(float), classes.astype(float))


def written(rows: Array, classes: int, width: int) -> tuple[Array, Array]:
    """From `[batch, cells, 6]`."""
    columns = rows.transpose(0, 2, 1)
    origins, units = _terms(rows.shape[1], width)
    cov = columns[:, 4:5] * (columns[:, 5:] == np.arange(classes)[:, None])
    bbox = np.tile((columns[:, :4] - origins) / units, (1, classes, 1))
    return cov[:, :, None].astype(np.float32), bbox[:, :, None].astype(np.float32)


def append(ends: Ends, rows: Value, cells: int, classes: int, width: int) -> None:
    """`written`, as nodes that give the model's outputs."""
    from calibration.rewrites.ends import FLOAT

    corners, scores, numbers = (
        ends.add("Transpose", ends.columns(rows, *span), perm=[0, 2, 1]) for span in ((0, 4), (4, 5), (5, 6))
    )
    origins, units = _terms(cells, width)
    own = ends.add("Cast", ends.add("Equal", numbers, np.arange(classes, dtype=float)[:, None]), to=FLOAT)
    bbox = ends.add("Tile", ends.add("Div", ends.add("Sub", corners, origins), units), [1, classes, 1])
    ends.give(ends.add("Unsqueeze", ends.add("Mul", own, scores), [2]), OUTPUTS[0], (classes, 1, cells))
    ends.give_too(ends.add("Unsqueeze", bbox, [2]), OUTPUTS[1], (4 * classes, 1, cells))
