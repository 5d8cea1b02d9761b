"""A detector's settings, from what the model and the data say."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from optimizer.runtime import InputError, np, suggest
from optimizer.runtime.boxes import CANDIDATES, YOLO, Layout
from optimizer.runtime.recognition import Certainty, ModelInfo, Reading, box_layouts, candidates

# The task of each of Ultralytics' heads.
_TASKS = {"segment": "instance-segmentation", "pose": "pose", "obb": "oriented-detection", "classify": "classification"}
# The settings that only some layouts have. None is the user's own function.
_ONLY_FOR = {
    "iou": (*CANDIDATES, "ssd", None),
    "channels_first": tuple(CANDIDATES),
    **dict.fromkeys(("box_format", "background", "activation"), ("ssd",)),
}


def recognise(task: Any, model: ModelInfo) -> Certainty:
    """Say whether the model is of this kind of detector, which has no settings yet."""
    stated = model.metadata.get("task")
    # Older exports of a YOLO with masks state nothing, and have two outputs.
    shaped = task.head == "detect" or (task.head == "segment" and len(model.outputs) == 2)
    if model.items != "images" or not (stated == task.head if stated else shaped):
        return Certainty.NO
    try:
        found = task.resolve_defaults(model)
    except InputError:
        return Certainty.NO
    name = found.outputs[0]
    if found.layout == "ssd":
        return Certainty.SURE if model.annotated or "box" in found.outputs[1].lower() else Certainty.LIKELY
    if found.layout not in YOLO or model.literal("names"):
        return Certainty.SURE
    if found.layout == "end-to-end":
        likely = len(model.shape(name)) == 3 or model.annotated
    else:
        rows = model.trial[name][0] if name in model.trial else np.zeros((5, 5))
        rows = rows.T if found.channels_first else rows
        if (own := rows[:, : rows.shape[1] - found.extra_columns])[:, 2:].min() < -1e-3 or own[:, 4:].max() > 1.001:
            return Certainty.NO
        likely = bool(box_layouts.anchors(model, len(rows))) or rows[:, :4].max() > 2
    return Certainty.LIKELY if likely else Certainty.NO


def readings(task: Any, model: ModelInfo) -> list[Reading]:
    """Return the ways to read a list of candidates that agree with the task's own settings."""
    if task.function:
        return []
    layout, outputs = box_layouts.locate(model, task.layout, task.outputs, task.labels, task.extra_columns)
    if layout != "ssd" or outputs[0] not in model.trial:
        return []
    found = candidates.readings(model, outputs, task.labels or model.own_classes, box_layouts.input_size(model))
    # What the recipe states is taken as it is, and leaves only the rest open.
    left = [
        Reading({k: v for k, v in each.settings.items() if getattr(task, k) is None}, each.likely) for each in found
    ]
    agreeing = [
        own
        for own, each in zip(left, found, strict=True)
        if all(getattr(task, key) in (None, each.settings[key]) for key in ("box_format", "background"))
    ]
    ranked = sorted(agreeing or left, key=lambda each: not each.likely)
    ranked = [each for place, each in enumerate(ranked) if all(each.settings != o.settings for o in ranked[:place])]
    if ranked and not ranked[0].likely:
        # The outputs still have a say in what is left open.
        liked = {item for each in found if each.likely for item in each.settings.items()}
        ranked = [Reading(each.settings, liked.issuperset(each.settings.items())) for each in ranked]
    return sorted(ranked, key=lambda each: not each.likely)


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _map_categories(
    task: Any, named: Mapping[int, str], labels: Sequence[str], classes: int | None, found: Mapping[str, Any]
) -> dict[str, int]:
    """Return the model's class for each of the data's that it has."""
    by_id = {name: number for number, name in named.items()}
    by_rank = {named[number]: rank for rank, number in enumerate(sorted(named))}
    if isinstance(task.categories, str):
        return by_id if task.categories == "id" else by_rank
    known = {_plain_name(label): number for number, label in enumerate(labels)}
    alike = {name: known[_plain_name(name)] for name in by_id if _plain_name(name) in known}
    # Classes may differ by their case alone.
    alike |= {label: number for number, label in enumerate(labels) if label in by_id}
    classes = classes or len(labels) or None
    if task.categories is not None:
        if named and (unknown := [name for name in task.categories if name not in by_id]):
            raise InputError(f"the data has no class `{unknown[0]}`. {suggest(unknown[0], list(by_id))}")
        return alike | dict(task.categories)
    if alike:
        # Lists that agree wherever their names do are one list, with some names spelt otherwise.
        agreeing = (order for order in (by_id, by_rank) if alike.items() <= order.items())
        return next(agreeing, alike) if len(named) == classes and 2 * len(alike) > len(named) else alike
    if found.get("background") == "first" and len(named) + 1 == classes:
        return {name: rank + 1 for name, rank in by_rank.items()}
    if found["layout"] in (*YOLO, None):
        return by_rank if classes in (None, len(named)) else by_id
    return by_rank if len(named) == classes and max(named) >= len(named) else by_id


def _of_yolo_rows(
    task: Any, model: ModelInfo, layout: Layout, name: str, labels: Sequence[str]
) -> tuple[dict[str, Any], int | None]:
    """Return the settings that a YOLO's candidates show, and the number of its classes."""
    if (sides := box_layouts.candidate_sides(model, name)) is None:
        return {}, None
    others = CANDIDATES[layout] + task.extra_columns
    numbers = len(labels) + others
    first = sides[0] == numbers if labels and numbers in sides else sides[0] < sides[1]
    first = first if task.channels_first is None else task.channels_first
    classes = sides[0 if first else 1] - others
    if classes < 1 or (labels and len(labels) != classes):
        raise InputError(f"as {layout}, `{name}` has {classes} classes, and {len(labels)} are named.")
    rows = (model.trial[name][0].T if first else model.trial[name][0]) if name in model.trial else None
    return {"channels_first": first, "normalized": rows is not None and bool(rows[:, :4].max() <= 2)}, classes


def settings_for(task: Any, model: ModelInfo) -> dict[str, Any]:
    """Return every setting that the task leaves open. Raises InputError if the model does not fit."""
    if (head := model.metadata.get("task")) in _TASKS and head != task.head and not (task.outputs or task.function):
        raise InputError(f"its metadata says that its head is for `{head}`. Write `task: {_TASKS[head]}`.")
    labels, classes = tuple(task.labels or model.own_classes), None
    layout, outputs, files = None, task.outputs or model.output_names, task.files
    if task.function:
        files = {f"{task.function.name}.py": task.function.path.read_bytes()}
    else:
        layout, outputs = box_layouts.locate(model, task.layout, task.outputs, task.labels, task.extra_columns)
    for key, layouts in _ONLY_FOR.items():
        if getattr(task, key) is not None and layout not in layouts:
            raise InputError(f"`{key}` is not for {f'the layout {layout}' if layout else '`decode`'}. Remove it.")
    found: dict[str, Any] = {"layout": layout, "clip": layout in (*YOLO, None) and task.head != "obb"}
    found |= {"score": 0.25 if layout in YOLO else task.threshold, "normalized": "detr" in (layout or "")}
    if task.clip and task.head == "obb":
        raise InputError("a turned box that is cut to the image is no box. Remove `clip`.")
    if layout in _ONLY_FOR["iou"]:
        found |= {"iou": 0.7 if model.metadata.get("author") == "Ultralytics" else 0.45, "max_detections": 300}
    if box_layouts.is_rtdetr(model.metadata):
        # Its queries do not repeat each other, and its image has no margins.
        found |= {"score": 0.25, "clip": False} | ({"iou": 1.0} if layout in CANDIDATES else {})
    width = model.shape(outputs[0])[-1:]
    if layout in CANDIDATES:
        shown, classes = _of_yolo_rows(task, model, layout, outputs[0], labels)
        found |= shown
    elif layout == "ssd":
        usual = {"box_format": "xyxy", "background": task.background or "first", "activation": "none"}
        found |= usual | next((each.settings for each in readings(task, model)), {})
        columns = model.trial[outputs[0]].size * 4 // model.trial[outputs[1]].size if outputs[0] in model.trial else 0
        classes = max(columns - (found["background"] == "last"), 0) or None
        labels = (
            ("background", *labels) if found["background"] == "first" and 0 < len(labels) == columns - 1 else labels
        )
    elif layout and layout.startswith("detr") and isinstance(width[0], int):
        classes = width[0] - 1 if layout == "detr" else width[0]
    categories = _map_categories(task, model.categories, labels, classes, found)
    if not labels:
        names = {number: name for name, number in categories.items()}
        labels = tuple(names.get(number, str(number)) for number in range(max(names, default=-1) + 1))
    left_out = {key: value for key, value in found.items() if getattr(task, key) is None}
    stated = {"outputs": outputs, "labels": labels or tuple(model.classes), "categories": categories}
    return left_out | stated | {"function": None, "files": files}
