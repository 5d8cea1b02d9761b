"""What a detector's metadata, names and shapes say of how it holds its boxes."""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

from optimizer.runtime import InputError, boxes, suggest
from optimizer.runtime.recognition import ModelInfo

Layout = Literal["yolov5", "yolov8", "end-to-end", "detr", "detr-sigmoid", "boxes", "nvinfer"]
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def metadata(model: ModelInfo, key: str) -> Any:
    """Return a value of the ONNX file's metadata, where Ultralytics writes Python's literals."""
    try:
        return ast.literal_eval(model.metadata.get(key, "None"))
    except (ValueError, SyntaxError):
        return None


def own_labels(model: ModelInfo) -> tuple[str, ...]:
    names = metadata(model, "names")
    if isinstance(names, dict):
        return tuple(str(names.get(number, names.get(str(number), number))) for number in range(len(names)))
    return tuple(map(str, names)) if isinstance(names, list) else model.files.classes()


def input_size(model: ModelInfo) -> tuple[int, int] | None:
    """Return the input's height and width, if they are fixed."""
    shape = model.inputs[0].shape or ()
    sides = shape[2:] if len(shape) == 4 and shape[1] in (1, 3) else shape[1:3]
    fixed = [side for side in sides if isinstance(side, int)]
    return (fixed[0], fixed[1]) if len(fixed) == 2 else None


def anchors(model: ModelInfo, count: int | str) -> int | None:
    """Return how many candidates each cell of a YOLO's grids gives, if `count` is what such grids give."""
    if size := input_size(model):
        for strides in _STRIDES:
            cells = sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)
            if count in (cells, 3 * cells):
                return int(count) // cells
    return None


def _plain_outputs(model: ModelInfo) -> tuple[str, ...]:
    """Return the outputs that are named like boxes, scores and labels."""
    found = [[t.name for t in model.outputs if re.search(w, t.name, re.I)] for w in ("box", "score", "label|class")]
    if set(boxes.PLAIN) <= {tensor.name for tensor in model.outputs}:
        return boxes.PLAIN
    if any(len(names) != 1 for names in found):
        return ()
    corners, scores, classes = (model.shape(names[0]) for names in found)
    return tuple(names[0] for names in found) if corners[-1:] == (4,) and scores == classes else ()


def _is_end_to_end(model: ModelInfo, name: str) -> bool:
    shape = model.shape(name)
    if len(shape) not in (2, 3) or shape[-1] != 6 or anchors(model, shape[-2]):
        return False
    return name not in model.trial or not (model.trial[name][..., 5] % 1).any()


def candidate_sides(model: ModelInfo, name: str) -> tuple[int, int] | None:
    """Return the last two sizes of an output that may hold candidates."""
    shape = model.shape(name)
    if len(shape) == 3 and isinstance(shape[1], int) and isinstance(shape[2], int) and min(shape[1], shape[2]) > 4:
        return shape[1], shape[2]
    return None


def locate(
    model: ModelInfo, layout: Layout | None, outputs: tuple[str, ...], labels: Sequence[str]
) -> tuple[Layout, tuple[str, ...]]:
    """Return the layout and the outputs that hold boxes. The recipe may have stated either, and the classes."""
    names = [tensor.name for tensor in model.outputs]
    if unknown := [name for name in outputs if name not in names]:
        raise InputError(f"there is no output `{unknown[0]}`. {suggest(unknown[0], names)}")
    found: dict[Layout, tuple[str, ...]] = {}
    if plain := outputs if len(outputs) == 3 else _plain_outputs(model):
        found["boxes"] = plain
    if len(outputs) == 2 or set(boxes.DETR) <= set(names):
        queries = outputs if len(outputs) == 2 else boxes.DETR
        stated = model.shape(queries[0])[-1:] == (len(model.files.classes()),)
        order: tuple[Layout, ...] = ("detr-sigmoid", "detr") if stated else ("detr", "detr-sigmoid")
        found |= dict.fromkeys(order, queries)
    for name in outputs or names:
        if model.shape(name)[-1:] == (6,) and (layout == "end-to-end" or _is_end_to_end(model, name)):
            found.setdefault("end-to-end", (name,))
        if sides := candidate_sides(model, name):
            found.setdefault(_yolo_version(model, sides, layout, labels), (name,))
    for each in found.items():
        if layout in (None, each[0]) and outputs in ((), each[1]):
            return each
    raise InputError(
        f"no outputs hold boxes in {f'the layout {layout}' if layout else 'a layout that is known'}. "
        "Say which do with `layout` and `outputs`, or decode them with a `postprocess` function."
    )


def _yolo_version(model: ModelInfo, sides: tuple[int, int], layout: Layout | None, labels: Sequence[str]) -> Layout:
    """Return `yolov5` if its candidates have an objectness, and `yolov8` if not."""
    if layout in ("yolov5", "yolov8"):
        return layout
    classes = len(labels or own_labels(model))
    if classes and {classes + 4, classes + 5} & set(sides):
        return "yolov8" if classes + 4 in sides else "yolov5"
    per_cell = anchors(model, max(sides))
    if per_cell == 3 or (sides[0] > sides[1] and min(sides) in (len(model.categories) + 5, 85)):
        return "yolov5"
    return "yolov8" if per_cell == 1 or sides[0] < sides[1] or min(sides) == 5 else "yolov5"
