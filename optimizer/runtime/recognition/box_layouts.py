"""What a detector's metadata, names and shapes say of how it holds its boxes."""

import math
import re
from collections.abc import Mapping, Sequence

from optimizer.runtime import InputError, boxes
from optimizer.runtime.boxes import Layout
from optimizer.runtime.recognition import ModelInfo, candidates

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
    if set(boxes.PLAIN) <= set(model.output_names):
        return boxes.PLAIN
    if any(len(names) != 1 for names in found):
        return ()
    corners, scores, classes = (model.shape(names[0]) for names in found)
    return tuple(names[0] for names in found) if corners[-1:] == (4,) and scores == classes else ()


def _paired_layouts(model: ModelInfo, outputs: tuple[str, ...], *, named: bool) -> tuple[Layout, ...]:
    """Return the layouts that scores and boxes can be in, the likeliest first. The recipe may have `named` them."""
    shapes = list(map(model.shape, outputs))
    stated = shapes[0][-1:] == (len(model.files.classes()),)
    detr: tuple[Layout, ...] = ("detr-sigmoid", "detr") if stated else ("detr", "detr-sigmoid")
    queries = len(shapes[0]) == 3 and shapes[1] == (*shapes[0][:2], 4)
    if outputs == boxes.DETR or outputs[0] not in model.trial:
        return detr if queries and (named or outputs == boxes.DETR) else ()
    scores, places = (model.trial[name] for name in outputs)
    if places.shape[-1:] != (4,) or not places.size or scores.size % (places.size // 4):
        return ()
    centred = places.min() >= 0 and places.max() <= 1 and (places[..., 2:] < places[..., :2]).any()
    if named and queries and centred and (scores.min() < 0 or scores.max() > 1):
        return detr
    return ("ssd",) if candidates.readings(model, outputs, (), input_size(model)) else ()


def _is_end_to_end(model: ModelInfo, name: str) -> bool:
    shape = model.shape(name)
    stated = model.literal("end2end") or (model.literal("args") or {}).get("nms") or is_rtdetr(model.metadata)
    if len(shape) not in (2, 3) or (anchors(model, shape[-2]) and not stated):
        return False
    return name not in model.trial or not (model.trial[name][..., 5] % 1).any()


def candidate_sides(model: ModelInfo, name: str) -> tuple[int, int] | None:
    """Return the last two sizes of an output that may hold candidates."""
    shape = model.shape(name)
    if len(shape) == 3 and isinstance(shape[1], int) and isinstance(shape[2], int) and min(shape[1], shape[2]) > 4:
        return shape[1], shape[2]
    return None


def locate(
    model: ModelInfo, layout: Layout | None, outputs: tuple[str, ...], labels: Sequence[str], extra: int = 0
) -> tuple[Layout, tuple[str, ...]]:
    """Return the layout and the outputs that hold boxes. The recipe may have stated either, and the classes.

    Only a YOLO's rows may end in `extra` numbers.
    """
    model.check_outputs(*outputs)
    names = model.output_names
    found: dict[Layout, tuple[str, ...]] = {}
    if not extra and (plain := outputs if len(outputs) == 3 else _plain_outputs(model)):
        found["boxes"] = plain
    paired = outputs or (boxes.DETR if set(boxes.DETR) <= set(names) else candidates.find_outputs(model))
    if not extra and len(paired) == 2:
        asked = (layout,) if layout in ("detr", "detr-sigmoid", "ssd") else ()
        found |= dict.fromkeys(asked or _paired_layouts(model, paired, named=bool(outputs)), paired)
    # A row of scores that has its boxes beside it is no YOLO's.
    for name in (name for name in outputs or names if layout or outputs or name not in paired):
        final = model.shape(name)[-1:] == (6 + extra,)
        if final and (layout in ("end-to-end", "rtdetr") or _is_end_to_end(model, name)):
            centred = layout == "rtdetr" or (layout is None and is_rtdetr(model.metadata))
            found.setdefault("rtdetr" if centred else "end-to-end", (name,))
        if sides := candidate_sides(model, name):
            found.setdefault(_yolo_version(model, sides, layout, labels, extra), (name,))
    for each in found.items():
        if layout in (None, each[0]) and outputs in ((), each[1]):
            return each
    raise InputError(
        f"no outputs hold boxes in {f'the layout {layout}' if layout else 'a layout that is known'}. "
        f"Say which do with `layout` and `outputs`. {'' if extra else decode_advice(model)}".strip()
    )


def _yolo_version(
    model: ModelInfo, sides: tuple[int, int], layout: Layout | None, labels: Sequence[str], extra: int
) -> Layout:
    """Return `yolov5` if its candidates have an objectness, and `yolov8` if not."""
    if layout in ("yolov5", "yolov8"):
        return layout
    classes = len(labels or model.own_classes)
    if classes and {classes + extra + 4, classes + extra + 5} & set(sides):
        return "yolov8" if classes + extra + 4 in sides else "yolov5"
    per_cell = anchors(model, max(sides))
    if per_cell == 3 or (sides[0] > sides[1] and min(sides) - extra in (len(model.categories) + 5, 85)):
        return "yolov5"
    return "yolov8" if per_cell == 1 or sides[0] < sides[1] or min(sides) == 5 + extra else "yolov5"


def may_detect(model: ModelInfo) -> bool:
    """Whether the data has true boxes, or an output has the shape or the name of boxes."""
    shapes = {name: model.shape(name) for name in model.output_names}
    boxed = (len(shape) > 2 and (shape[-1] == 4 or "box" in name.lower()) for name, shape in shapes.items())
    return model.items == "images" and ("rows" in model.annotations or any(boxed))


def decode_advice(model: ModelInfo) -> str:
    """Return how to give a head that is not known a function, with the start of one."""
    shapes = {name: model.shape(name) for name in model.output_names}
    rows = {
        name: shape[len(shape) > 2 or shape[:1] == (1,) or isinstance((*shape, 0)[0], str) :]
        for name, shape in shapes.items()
    }
    lines = [
        "A detector's own head is read by a function: write `task: {name: detection, decode: decode.py:decode}`, "
        "and fill in this decode.py:",
        "",
        "def decode(outputs):",
        *(f"    # outputs[{name!r}] is {list(shape)}" for name, shape in rows.items()),
        "    boxes = ...   # rows of x1, y1, x2, y2, in the input's pixels",
        "    scores = ...  # one for each box, from 0 to 1",
        "    labels = ...  # each box's class, from 0",
        "    return boxes, scores, labels",
    ]
    return "\n    ".join(lines).replace("\n    \n", "\n\n")
