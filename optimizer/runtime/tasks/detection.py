"""detection: boxes, each with a class and a score."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

from optimizer.runtime import Array, InputError, boxes, np, suggest
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.metrics import SampleStats, box_matching
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement, same_proportions
from optimizer.runtime.recognition import Certainty, ModelInfo, box_layouts
from optimizer.runtime.recognition.box_layouts import Layout
from optimizer.runtime.tasks import Count, Index, Names, Sample, Share, Task, to_plain

# In a row of these, how many numbers come before the classes' scores. Their boxes need non-maximum suppression.
CANDIDATES = {"yolov5": 5, "yolov8": 4}
_YOLO = (*CANDIDATES, "end-to-end")
_SUPPRESSED = (*CANDIDATES, "ssd")
_USUAL_SCORE = 0.5
# mAP counts boxes down to this score, of which so many are kept in an image.
_MIN_SCORE, _MAX_FAINT_BOXES = 0.001, 100
# With fewer boxes than this, the gates on tensors stay.
_ENOUGH_BOXES = 30


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _outputs_left_unjudged(stats: SampleStats) -> Collection[str]:
    """Return the outputs that the box gates stand in for. Final boxes swap places at any change in a score."""
    needed = 1 if stats.task.layout in ("end-to-end", "rtdetr", "boxes", "nvinfer") else _ENOUGH_BOXES
    return stats.task.outputs if box_matching.box_count(stats) >= needed else []


class Detection(Task):
    name = "detection"
    annotations = ("rows",)
    has_classes = True
    metrics = (
        box_matching.MAP,
        box_matching.BOX_AGREEMENT,
        replace(box_matching.BOX_RECALL, skip_tensor_gates=_outputs_left_unjudged),
        box_matching.BOX_PRECISION,
        box_matching.SCORE_DRIFT,
        box_matching.BOX_IOU,
    )
    conventions = (
        {"outputs": boxes.PLAIN, "layout": "boxes", "categories": "id"},
        {"outputs": boxes.DETR, "layout": "detr", "categories": "id", "normalized": True},
    )

    layout: Layout | None = None
    """How the outputs hold boxes. `yolov8` is also YOLO11's. The default is read from the model."""
    outputs: Names = ()
    """The one output of a YOLO, the scores and boxes of a DETR or an SSD, or the boxes, scores and labels."""
    channels_first: bool | None = None
    """For `yolov5` and `yolov8`: the output is `[batch, numbers, candidates]`, and not the other way round."""
    normalized: bool | None = None
    """Boxes are shares of the input's width and height, and not its pixels."""
    score: Share | None = None
    """The threshold that the detector is deployed with. The default is 0.25 for a YOLO, and else 0.5."""
    iou: Share | None = None
    """For `yolov5`, `yolov8` and `ssd`: a box that overlaps a better one of its class by more is dropped.
    The default is 0.7 for an export of Ultralytics, and else 0.45."""
    max_detections: Count | None = None
    """The most boxes in an image. The default is the model's library's, or 300 for those three layouts, or all."""
    clip: bool | None = None
    """Cut boxes to the image. The default is to do so for a YOLO."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""
    categories: Literal["id", "rank"] | dict[str, Index] | None = None
    """Which of the model's classes each of the data's is: the one of its `id`, or of its `rank` among the ids, or as a
    map from its name to a number says. The default is the one of the same name."""
    nvinfer: tuple[Count, Count] | None = None
    """With this height and width of the input, `fold` gives the `cov` and `bbox` that DeepStream's own parser reads.
    A recipe with a `deepstream` package sets it."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if model.items != "images" or model.metadata.get("task", "detect") != "detect":
            return Certainty.NO
        try:
            found = cls().resolve_defaults(model)
        except InputError:
            return Certainty.NO
        if found.layout not in _YOLO or model.literal("names"):
            return Certainty.SURE
        name = found.outputs[0]
        if found.layout == "end-to-end":
            likely = len(model.shape(name)) == 3 or model.annotated
        else:
            rows = found._candidates(model.trial[name][0]) if name in model.trial else np.zeros((1, 5))
            if rows[:, 2:].min() < -1e-3 or rows[:, 4:].max() > 1.001:
                return Certainty.NO
            likely = bool(box_layouts.anchors(model, len(rows))) or rows[:, :4].max() > 2
        return Certainty.LIKELY if likely else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        head = model.metadata.get("task", "detect")
        if head in ("segment", "pose", "obb", "classify") and not self.outputs:
            raise InputError(f"its metadata says that its head is for `{head}`, and all but boxes would be dropped.")
        layout, outputs = box_layouts.locate(model, self.layout, self.outputs, self.labels)
        labels, shape = self.labels or model.own_classes, model.shape(outputs[0])
        found: dict[str, Any] = {"layout": layout, "clip": layout in _YOLO}
        found |= {"score": 0.25 if layout in _YOLO else _USUAL_SCORE, "normalized": "detr" in layout}
        if layout in _SUPPRESSED:
            found |= {"iou": 0.7 if model.metadata.get("author") == "Ultralytics" else 0.45, "max_detections": 300}
        if box_layouts.is_rtdetr(model.metadata):
            # Its queries do not repeat each other, and its image has no margins.
            found |= {"score": 0.25, "clip": False} | ({"iou": 1.0} if layout in CANDIDATES else {})
        classes = None
        if layout in CANDIDATES and (sides := box_layouts.candidate_sides(model, outputs[0])):
            numbers = len(labels) + CANDIDATES[layout]
            first = sides[0] == numbers if labels and numbers in sides else sides[0] < sides[1]
            first = first if self.channels_first is None else self.channels_first
            classes = sides[0 if first else 1] - CANDIDATES[layout]
            if classes < 1 or (labels and len(labels) != classes):
                raise InputError(f"as {layout}, `{outputs[0]}` has {classes} classes, and {len(labels)} are named.")
            found["channels_first"] = first
            if outputs[0] in model.trial:
                rows = model.trial[outputs[0]][0].T if first else model.trial[outputs[0]][0]
                found["normalized"] = bool(rows[:, :4].max() <= 2)
        elif layout == "ssd" and self.channels_first is None:
            found["normalized"] = bool(model.trial.get(outputs[1], np.zeros(1)).max() <= 2)
        elif stray := [key for key in ("iou", "channels_first") if getattr(self, key) is not None]:
            raise InputError(f"`{stray[0]}` is for yolov5 and yolov8, and the layout is {layout}. Remove it.")
        elif layout.startswith("detr") and isinstance(shape[-1], int):
            classes = shape[-1] - 1 if layout == "detr" else shape[-1]
        categories = self._map_categories(model.categories, labels, classes, layout)
        if not labels:
            names = {number: name for name, number in categories.items()}
            labels = tuple(names.get(number, str(number)) for number in range(max(names, default=-1) + 1))
        left_out = {key: value for key, value in found.items() if getattr(self, key) is None}
        return replace(self, **left_out, outputs=outputs, labels=labels or tuple(model.classes), categories=categories)

    def _map_categories(
        self, named: Mapping[int, str], labels: Sequence[str], classes: int | None, layout: Layout
    ) -> dict[str, int]:
        """Return the model's class for each of the data's that it has."""
        by_id = {name: number for number, name in named.items()}
        by_rank = {named[number]: rank for rank, number in enumerate(sorted(named))}
        if isinstance(self.categories, str):
            return by_id if self.categories == "id" else by_rank
        known = {_plain_name(label): number for number, label in enumerate(labels)}
        found = {name: known[_plain_name(name)] for name in by_id if _plain_name(name) in known}
        # Classes may differ by their case alone.
        found |= {label: number for number, label in enumerate(labels) if label in by_id}
        classes = classes or len(labels) or None
        if self.categories is not None:
            if named and (unknown := [name for name in self.categories if name not in by_id]):
                raise InputError(f"the data has no class `{unknown[0]}`. {suggest(unknown[0], list(by_id))}")
            return found | self.categories
        if found:
            # Lists that agree wherever their names do are one list, with some names spelt otherwise.
            agreeing = (order for order in (by_id, by_rank) if found.items() <= order.items())
            return next(agreeing, found) if len(named) == classes and 2 * len(found) > len(named) else found
        if layout in _YOLO:
            return by_rank if classes in (None, len(named)) else by_id
        return by_rank if len(named) == classes and max(named) >= len(named) else by_id

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        if self.layout not in _YOLO or model.items != "images":
            return {}
        stated = model.literal("imgsz")
        size = box_layouts.input_size(model) or (stated if isinstance(stated, list) else (640, 640))
        return {"letterbox": list(size), "centering": "down", "antialias": False, "scale": 1 / 255}

    @property
    def threshold(self) -> float:
        return _USUAL_SCORE if self.score is None else self.score

    def _candidates(self, output: Array) -> Array:
        return output.T if self.channels_first else output

    def read_boxes(self, sample: Sample, least: float = _MIN_SCORE) -> Boxes:
        """Return its boxes in the model's own coordinates. Candidates below `least` and the threshold are dropped."""
        arrays = list(map(sample.output, self.outputs))
        if self.layout in _SUPPRESSED:
            least, rows = min(least, self.threshold), self._candidates(arrays[0])
            if self.layout == "ssd":
                found = boxes.from_priors(rows, arrays[1], least)
            else:
                found = boxes.from_candidates(rows, objectness=self.layout == "yolov5", least=least)
            most = max(len(found.above(self.threshold / 2)), _MAX_FAINT_BOXES)
            return found.suppressed(self.iou or 0, min(most, self.max_detections or most))
        if self.layout == "nvinfer" and self.nvinfer:
            return boxes.from_grid(arrays[0], arrays[1], self.nvinfer[1])
        if self.layout == "detr":
            return boxes.from_queries(*arrays)
        if self.layout == "detr-sigmoid":
            return boxes.from_sigmoid_queries(arrays[0], arrays[1], self.max_detections)
        if self.layout == "rtdetr":
            return boxes.from_centred(arrays[0])
        found = Boxes.of(arrays[0]) if self.layout == "end-to-end" else boxes.from_plain(*arrays)
        # The rest is padding.
        return found[found.scores > 0]

    def decode(self, sample: Sample) -> Boxes:
        """Return boxes below the threshold too, for mAP."""
        return self._in_image(self.read_boxes(sample), sample)

    def results(self, samples: Sequence[Sample]) -> list[Any]:
        # A faint box suppresses no better one, so those that are not shown need not be read.
        found = (self._in_image(self.read_boxes(sample, self.threshold), sample) for sample in samples)
        return [self.format_result(f) if np.isfinite(f.rows).all() else to_plain(self.format_result(f)) for f in found]

    def _in_image(self, found: Boxes, sample: Sample) -> Boxes:
        found = found.best_first()[: self.max_detections]
        if self.normalized and INPUT_SIZES in sample.extras:
            found = found.scaled(*sample.extra(INPUT_SIZES))
        if PLACEMENTS not in sample.extras:
            return found
        placement = Placement(*sample.extra(PLACEMENTS))
        found = replace(found, corners=placement.to_image(found.corners))
        return found.clipped(placement.height, placement.width) if self.clip else found

    def format_result(self, result: Boxes) -> list[dict[str, Any]]:
        names = dict(enumerate(self.labels))
        rows = result.above(self.threshold).rows.tolist()
        return [{"label": names.get(int(n), str(int(n))), "score": score, "box": box} for *box, score, n in rows]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        given = self.categories if isinstance(self.categories, dict) else {}
        return {label: number for number, label in enumerate(self.labels)} | given

    def read_label(self, sample: Sample) -> Array | None:
        """Return rows of x, y, width, height, class and crowd, in the image's own pixels and of the model's classes."""
        if "rows" not in (true := sample.annotations):
            return None
        rows = np.reshape(true["rows"], (-1, 6)).astype(float)
        if true["shares"] or true["size"]:
            own, stated = sample.extra(PLACEMENTS)[:2], true["size"] or (1, 1)
            if true["shares"] or same_proportions(own, stated):
                rows[:, :4] *= np.tile((own / stated)[::-1], 2)
        if self.categories != "id":
            named = zip(rows[:, 4], true["names"], strict=True)
            rows[:, 4] = [number if name is None else self._numbers.get(name, -1) for number, name in named]
        return np.asarray(rows[rows[:, 4] >= 0])

    def found_classes(self, result: Boxes, label: Array | None) -> list[int]:
        shown = result.above(self.threshold)
        return list(map(int, (shown if label is None else box_matching.true_positives(shown, label)).classes))

    def distance(self, result: Boxes, reference: Boxes) -> float:
        """Return how many boxes are lost or new, plus the mean changes in the others' scores and places."""
        found = box_matching.match_boxes([box_matching.both_sides(self, result, reference)], self.threshold)
        moved = (found.drift + found.paired - found.overlap) / np.maximum(found.paired, 1)
        return round(float((found.wanted - found.recalled + found.given - found.confirmed + moved)[0]), 6)
