"""What a detector's metadata, names and shapes say of how it holds its boxes."""

from __future__ import annotations

import ast
import math
import re
from typing import Any

from optimizer.metrics import boxes
from optimizer.tasks import Clues

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def metadata(model: Clues, key: str) -> Any:
    """Ultralytics writes Python's literals."""
    try:
        return ast.literal_eval(model.metadata.get(key, "None"))
    except (ValueError, SyntaxError):
        return None


def own_labels(model: Clues) -> tuple[str, ...]:
    names = metadata(model, "names")
    if isinstance(names, dict):
        return tuple(str(names.get(number, names.get(str(number), number))) for number in range(len(names)))
    return tuple(map(str, names)) if isinstance(names, list) else model.files.classes()


def input_size(model: Clues) -> tuple[int, int] | None:
    """The input's height and width, if they are fixed."""
    shape = model.inputs[0].shape or ()
    sides = shape[2:] if len(shape) == 4 and shape[1] in (1, 3) else shape[1:3]
    fixed = [side for side in sides if isinstance(side, int)]
    return (fixed[0], fixed[1]) if len(fixed) == 2 else None


def anchors(model: Clues, count: int | str) -> int | None:
    """How many candidates each cell of a YOLO's grids gives, if `count` is what such grids give."""
    if size := input_size(model):
        for strides in _STRIDES:
            cells = sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)
            if count in (cells, 3 * cells):
                return int(count) // cells
    return None


def plain_outputs(model: Clues) -> tuple[str, ...]:
    """Those that are named like boxes, scores and labels."""
    found = [[t.name for t in model.outputs if re.search(w, t.name, re.I)] for w in ("box", "score", "label|class")]
    if set(boxes.PLAIN) <= {tensor.name for tensor in model.outputs}:
        return boxes.PLAIN
    if any(len(names) != 1 for names in found):
        return ()
    corners, scores, classes = (model.shape(names[0]) for names in found)
    return tuple(names[0] for names in found) if corners[-1:] == (4,) and scores == classes else ()


def is_end_to_end(model: Clues, name: str) -> bool:
    shape = model.shape(name)
    if len(shape) not in (2, 3) or shape[-1] != 6 or anchors(model, shape[-2]):
        return False
    return name not in model.trial or not (model.trial[name][..., 5] % 1).any()


def candidate_sides(model: Clues, name: str) -> tuple[int, int] | None:
    """The last two sizes of an output that may hold candidates."""
    shape = model.shape(name)
    if len(shape) == 3 and isinstance(shape[1], int) and isinstance(shape[2], int) and min(shape[1], shape[2]) > 4:
        return shape[1], shape[2]
    return None
