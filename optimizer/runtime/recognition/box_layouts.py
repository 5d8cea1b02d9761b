"""What a detector's metadata, names and shapes say of how it holds its boxes."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Literal

from optimizer.runtime import InputError, boxes, np, suggest
from optimizer.runtime.recognition import ModelInfo

Layout = Literal["yolov5", "yolov8", "end-to-end", "rtdetr", "detr", "detr-sigmoid", "ssd", "boxes", "nvinfer"]
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def is_rtdetr(metadata: Mapping[str, str]) -> bool:
    """Whether Ultralytics' metadata names its RT-DETR head. Older exports name only the model."""
    return bool(re.search("rt-?detr", metadata.get("head") or metadata.get("description", ""), re.I))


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


def _paired_outputs(model: ModelInfo) -> tuple[str, ...]:
    """Return the outputs that are named like each candidate's scores and its box."""
    if set(boxes.DETR) <= {tensor.name for tensor in model.outputs}:
        return boxes.DETR
    found = [[t.name for t in model.outputs if re.search(w, t.name, re.I)] for w in ("score|conf", "box")]
    return (found[0][0], found[1][0]) if all(len(names) == 1 for names in found) else ()


def _paired_layouts(model: ModelInfo, outputs: tuple[str, ...], *, named: bool) -> tuple[Layout, ...]:
    """Return the layouts that scores and boxes can be in, the likeliest first. The recipe may have `named` them."""
    shapes = list(map(model.shape, outputs))
    if len(shapes[0]) != 3 or shapes[1] != (*shapes[0][:2], 4):
        return ()
    stated = shapes[0][-1:] == (len(model.files.classes()),)
    detr: tuple[Layout, ...] = ("detr-sigmoid", "detr") if stated else ("detr", "detr-sigmoid")
    if outputs == boxes.DETR or outputs[0] not in model.trial:
        return detr if named or outputs == boxes.DETR else ()
    scores, places = (model.trial[name] for name in outputs)
    if scores.min() < 0 or scores.max() > 1:
        return detr if named and places.min() >= 0 and places.max() <= 1 else ()
    background_first = np.allclose(scores.sum(axis=2), 1, atol=1e-3) and scores[0].mean(axis=0).argmax() == 0
    return ("ssd",) if background_first and (places[..., 2:] >= places[..., :2]).all() else ()


def _is_end_to_end(model: ModelInfo, name: str) -> bool:
    shape = model.shape(name)
    stated = model.literal("end2end") or (model.literal("args") or {}).get("nms") or is_rtdetr(model.metadata)
    if len(shape) not in (2, 3) or shape[-1] != 6 or (anchors(model, shape[-2]) and not stated):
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
    if paired := outputs if len(outputs) == 2 else _paired_outputs(model):
        asked = (layout,) if layout in ("detr", "detr-sigmoid", "ssd") else ()
        found |= dict.fromkeys(asked or _paired_layouts(model, paired, named=bool(outputs)), paired)
    for name in outputs or names:
        if model.shape(name)[-1:] == (6,) and (layout in ("end-to-end", "rtdetr") or _is_end_to_end(model, name)):
            centred = layout == "rtdetr" or (layout is None and is_rtdetr(model.metadata))
            found.setdefault("rtdetr" if centred else "end-to-end", (name,))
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
    classes = len(labels or model.own_classes)
    if classes and {classes + 4, classes + 5} & set(sides):
        return "yolov8" if classes + 4 in sides else "yolov5"
    per_cell = anchors(model, max(sides))
    if per_cell == 3 or (sides[0] > sides[1] and min(sides) in (len(model.categories) + 5, 85)):
        return "yolov5"
    return "yolov8" if per_cell == 1 or sides[0] < sides[1] or min(sides) == 5 else "yolov5"
