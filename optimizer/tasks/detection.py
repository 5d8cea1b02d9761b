"""detection: boxes, each with a class and a score."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import NonNegativeInt, PositiveInt

from optimizer.data.preprocessing import FRAMES, PLACEMENTS, Placement
from optimizer.errors import InputError, suggest
from optimizer.metrics import box_grids, boxes, detection
from optimizer.metrics.boxes import Boxes
from optimizer.metrics.limits import BOX_METRICS, Drift, Matching
from optimizer.options import AnyCase, Names, Share
from optimizer.system.lazy import np
from optimizer.tasks import (
    Certainty,
    Clues,
    Floor,
    Limit,
    Measure,
    Sample,
    Score,
    Tally,
    Task,
    Tolerance,
    View,
    box_clues,
)
from optimizer.tensors.arrays import Array, Feed

if TYPE_CHECKING:
    from calibration.rewrites.ends import Ends

Layout = Literal["yolov5", "yolov8", "end-to-end", "detr", "detr-sigmoid", "boxes", "nvinfer"]
# In a row of these, how many numbers come before the classes' scores. Their boxes need non-maximum suppression.
CANDIDATES = {"yolov5": 5, "yolov8": 4}
_YOLO = (*CANDIDATES, "end-to-end")
# mAP counts boxes down to this score, of which so many are kept in an image.
_FAINTEST, _MOST_FAINT = 0.001, 100
# With fewer boxes than this, the gates on tensors stay.
_ENOUGH = 30
# The output of a folded engine, and how many rows it has for a DETR.
_FOLDED, _QUERIES = "detections", 100


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _measure(name: str, task: Detection, tallies: Sequence[Tally], limit: Limit) -> Measure:
    return detection.measure(name, tallies, limit, task.threshold)


class Detection(Task):
    name: ClassVar[str] = "detection"
    scores: ClassVar[Mapping[str, Score]] = {
        name: Score("See [metrics](#metrics).", partial(_measure, name), labelled=name == "map")
        for name in sorted(BOX_METRICS)
    }

    layout: Annotated[Layout, AnyCase] | None = None
    """How the outputs hold boxes. `yolov8` is also YOLO11's. The default is read from the model."""
    outputs: Names = ()
    """The one output of a YOLO, DETR's logits and boxes, or the boxes, scores and labels."""
    channels_first: bool | None = None
    """For `yolov5` and `yolov8`: the output is `[batch, numbers, candidates]`, and not the other way round."""
    normalized: bool | None = None
    """Boxes are shares of the input's width and height, and not its pixels."""
    score: Share | None = None
    """The threshold that the detector is deployed with. The default is 0.25 for a YOLO, and else 0.5."""
    iou: Share | None = None
    """For `yolov5` and `yolov8`: a box that overlaps a better one of its class by more is dropped.
    The default is 0.45."""
    max_detections: PositiveInt | None = None
    """The most boxes in an image. The default is 300 for `yolov5` and `yolov8`, and else all."""
    clip: bool | None = None
    """Cut boxes to the image. The default is to do so for a YOLO."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""
    categories: Annotated[Literal["id", "rank"], AnyCase] | dict[str, NonNegativeInt] | None = None
    """Which of the model's classes each of the data's is: the one of its `id`, or of its `rank` among the ids, or as a
    map from its name to a number says. The default is the one of the same name."""
    nvinfer: tuple[PositiveInt, PositiveInt] | None = None
    """With this height and width of the input, `fold` gives the `cov` and `bbox` that DeepStream's own parser reads.
    A recipe with a `deepstream` package sets it."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if model.items != "images" or model.metadata.get("task", "detect") != "detect":
            return Certainty.NO
        try:
            found = cls().fitted(model)
        except InputError:
            return Certainty.NO
        if found.layout not in _YOLO or box_clues.metadata(model, "names"):
            return Certainty.SURE
        name = found.outputs[0]
        if found.layout == "end-to-end":
            likely = len(model.shape(name)) == 3 or model.annotated
        else:
            rows = found._candidates(model.trial[name][0]) if name in model.trial else np.zeros((1, 5))
            if rows[:, 2:].min() < -1e-3 or rows[:, 4:].max() > 1.001:
                return Certainty.NO
            likely = bool(box_clues.anchors(model, len(rows))) or rows[:, :4].max() > 2
        return Certainty.LIKELY if likely else Certainty.NO

    def _located(self, model: Clues) -> tuple[Layout, tuple[str, ...]]:
        """The layout and the outputs."""
        names = [tensor.name for tensor in model.outputs]
        if unknown := [name for name in self.outputs if name not in names]:
            raise InputError(f"there is no output `{unknown[0]}`. {suggest(unknown[0], names)}")
        found: dict[Layout, tuple[str, ...]] = {}
        if plain := self.outputs if len(self.outputs) == 3 else box_clues.plain_outputs(model):
            found["boxes"] = plain
        if len(self.outputs) == 2 or set(boxes.DETR) <= set(names):
            queries = self.outputs if len(self.outputs) == 2 else boxes.DETR
            stated = model.shape(queries[0])[-1:] == (len(model.files.classes()),)
            order: tuple[Layout, ...] = ("detr-sigmoid", "detr") if stated else ("detr", "detr-sigmoid")
            found |= dict.fromkeys(order, queries)
        for name in self.outputs or names:
            if model.shape(name)[-1:] == (6,) and (self.layout == "end-to-end" or box_clues.is_end_to_end(model, name)):
                found.setdefault("end-to-end", (name,))
            if sides := box_clues.candidate_sides(model, name):
                found.setdefault(self._version(model, sides), (name,))
        for layout, outputs in found.items():
            if self.layout in (None, layout) and self.outputs in ((), outputs):
                return layout, outputs
        raise InputError(
            f"no outputs hold boxes in {f'the layout {self.layout}' if self.layout else 'a layout that is known'}. "
            "Say which do with `layout` and `outputs`, or decode them with a `postprocess` function."
        )

    def _version(self, model: Clues, sides: tuple[int, int]) -> Layout:
        """Whether candidates have an objectness, as YOLOv5's do."""
        if self.layout in ("yolov5", "yolov8"):
            return self.layout
        classes = len(self.labels or box_clues.own_labels(model))
        if classes and {classes + 4, classes + 5} & set(sides):
            return "yolov8" if classes + 4 in sides else "yolov5"
        anchors = box_clues.anchors(model, max(sides))
        if anchors == 3 or (sides[0] > sides[1] and min(sides) in (len(model.categories) + 5, 85)):
            return "yolov5"
        return "yolov8" if anchors == 1 or sides[0] < sides[1] or min(sides) == 5 else "yolov5"

    def fitted(self, model: Clues) -> Self:
        layout, outputs = self._located(model)
        labels, shape = self.labels or box_clues.own_labels(model), model.shape(outputs[0])
        found: dict[str, Any] = {"layout": layout, "outputs": outputs, "clip": layout in _YOLO}
        found |= {"score": 0.25 if layout in _YOLO else detection.USUAL_SCORE, "normalized": "detr" in layout}
        classes = None
        if layout in CANDIDATES and (sides := box_clues.candidate_sides(model, outputs[0])):
            numbers = len(labels) + CANDIDATES[layout]
            first = sides[0] == numbers if labels and numbers in sides else sides[0] < sides[1]
            first = first if self.channels_first is None else self.channels_first
            classes = sides[0 if first else 1] - CANDIDATES[layout]
            if classes < 1 or (labels and len(labels) != classes):
                raise InputError(f"as {layout}, `{outputs[0]}` has {classes} classes, and {len(labels)} are named.")
            found |= {"channels_first": first, "iou": 0.45, "max_detections": 300}
            if outputs[0] in model.trial:
                places = model.trial[outputs[0]][0, :4] if first else model.trial[outputs[0]][0, :, :4]
                found["normalized"] = bool(places.max() <= 2)
        elif stray := [key for key in ("iou", "channels_first") if getattr(self, key) is not None]:
            raise InputError(f"`{stray[0]}` is for yolov5 and yolov8, and the layout is {layout}. Remove it.")
        elif "detr" in layout and isinstance(shape[-1], int):
            classes = shape[-1] - 1 if layout == "detr" else shape[-1]
        categories = self._categories(model.categories, labels, classes, layout)
        if not labels:
            names = {number: name for name, number in categories.items()}
            labels = tuple(names.get(number, str(number)) for number in range(max(names, default=-1) + 1))
        given = self.model_dump(exclude_none=True, exclude={"outputs"})
        return self.model_copy(
            update=found | given | {"labels": labels or tuple(model.classes), "categories": categories}
        )

    def _categories(
        self, named: Mapping[int, str], labels: Sequence[str], classes: int | None, layout: Layout
    ) -> dict[str, int]:
        """The model's class for each of the data's that it has."""
        by_id = {name: number for number, name in named.items()}
        by_rank = {named[number]: rank for rank, number in enumerate(sorted(named))}
        if isinstance(self.categories, str):
            return by_id if self.categories == "id" else by_rank
        known = {_plain_name(label): number for number, label in enumerate(labels)}
        found = {name: known[_plain_name(name)] for name in by_id if _plain_name(name) in known}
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

    def preparation(self, model: Clues) -> dict[str, Any]:
        if self.layout not in _YOLO or model.items != "images":
            return {}
        stated = box_clues.metadata(model, "imgsz")
        return {"letterbox": list(box_clues.input_size(model) or (stated if isinstance(stated, list) else (640, 640)))}

    @property
    def threshold(self) -> float:
        return detection.USUAL_SCORE if self.score is None else self.score

    def _candidates(self, output: Array) -> Array:
        return output.T if self.channels_first else output

    def _read(self, sample: Sample) -> Boxes:
        """In the model's own coordinates."""
        arrays = [sample.outputs[name] for name in self.outputs]
        if sample.size > 1 or arrays[0].ndim > 2:
            if any(len(array) != sample.size for array in arrays):
                raise InputError(f"`{self.outputs[0]}` has no batch axis. Give the data `batch_size: 1`.")
            arrays = [array[sample.rows.start] for array in arrays]
        if self.layout in CANDIDATES:
            least = min(_FAINTEST, self.threshold)
            found = boxes.from_candidates(self._candidates(arrays[0]), objectness=self.layout == "yolov5", least=least)
            most = max(len(found.above(self.threshold / 2)), _MOST_FAINT)
            return found.suppressed(self.iou or 0, min(most, self.max_detections or most))
        if self.layout == "nvinfer" and self.nvinfer:
            return box_grids.read(arrays[0], arrays[1], self.nvinfer[1])
        if self.layout == "detr":
            return boxes.from_queries(*arrays)
        if self.layout == "detr-sigmoid":
            return boxes.from_sigmoid_queries(*arrays)
        found = Boxes.of(arrays[0]) if self.layout == "end-to-end" else boxes.from_plain(*arrays)
        # The rest is padding.
        return found[found.scores > 0]

    def decode(self, sample: Sample) -> Boxes:
        """With boxes below the threshold too, for mAP."""
        found = self._read(sample).best_first()[: self.max_detections]
        if PLACEMENTS not in sample.extras:
            return found
        placement = Placement(*sample.extra(PLACEMENTS))
        found = found.scaled(*sample.extra(FRAMES)) if self.normalized else found
        found = replace(found, corners=placement.restored(found.corners))
        return found.clipped(placement.height, placement.width) if self.clip else found

    def predicted(self, result: Boxes) -> list[dict[str, Any]]:
        names = dict(enumerate(self.labels))
        return [
            {"label": names.get(int(number), str(int(number))), "score": score, "box": box}
            for *box, score, number in result.above(self.threshold).rows.tolist()
        ]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        given = self.categories if isinstance(self.categories, dict) else {}
        return {label: number for number, label in enumerate(self.labels)} | given

    def _true_boxes(self, sample: Sample) -> Array | None:
        """In the image's own pixels, and of the model's classes. A row may end in its class's name."""
        if (truth := sample.truth) is None:
            return None
        numbered = ([*row[:4], self._numbers.get(row[6], -1) if row[6:] else row[4], row[5]] for row in truth)
        rows = np.reshape([row for row in numbered if row[4] >= 0], (-1, 6)).astype(float)
        if PLACEMENTS in sample.extras:
            rows[:, 2:4] += rows[:, :2]
            rows[:, :4] = Placement(*sample.extra(PLACEMENTS)).restored(rows[:, :4])
            rows[:, 2:4] -= rows[:, :2]
        return rows

    def tally(self, result: Boxes, reference: Boxes, sample: Sample) -> Tally:
        return detection.tally(result, reference, self._true_boxes(sample))

    def _count(self, tallies: Sequence[Tally]) -> int:
        return sum(len(Boxes.of(each["boxes"]).above(self.threshold)) for each in tallies)

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        found: dict[str, Limit] = {}
        if true_boxes := sum(len(each.get("true_classes", ())) for each in tallies):
            # Among few boxes, one that changes says little.
            found["map"] = Floor(max_drop=max(allowed.drop, 1 / max(true_boxes, 10)))
        if count := self._count(tallies):
            kept = Matching(min=min(allowed.recall, 1 - 1 / max(count, 2)))
            found |= {"box_recall": kept, "box_precision": kept, "box_iou": Matching(min=allowed.overlap)}
            found["score_drift"] = Drift(max=allowed.score_shift)
        return found

    def judged_alone(self, tallies: Sequence[Tally]) -> Collection[str]:
        """Final boxes change places with the least change in a score, so that their values never compare."""
        needed = 1 if self.layout in ("end-to-end", "boxes", "nvinfer") else _ENOUGH
        return self.outputs if self._count(tallies) >= needed else ()

    def change(self, tally: Tally) -> float:
        """How many boxes are lost or new, with the mean changes in the others' scores and places."""
        found = detection.match([tally], self.threshold)
        moved = (found.drift + found.paired - found.overlap) / np.maximum(found.paired, 1)
        return round(float((found.wanted - found.recalled + found.given - found.confirmed + moved)[0]), 6)

    def show(self, result: Boxes, sample: Sample) -> View:
        return View(boxes=self.predicted(result))

    @property
    def _faintest_folded(self) -> float:
        """Below the threshold, so that the gates can tell a box that wavers about it from one that is lost."""
        return self.threshold / 2

    def folded(self) -> Self:
        if self.layout not in (*CANDIDATES, "detr"):
            raise InputError(f"the layout {self.layout} is not one whose decoding can be folded. Remove `postprocess`.")
        final: dict[str, Any] = {"layout": "end-to-end", "outputs": (_FOLDED,), "iou": None, "channels_first": None}
        if self.nvinfer:
            if not self.labels:
                raise InputError("DeepStream needs the detector's classes. Name them with `task: {labels: [...]}`.")
            final |= {"layout": "nvinfer", "outputs": box_grids.OUTPUTS, "normalized": False}
        return self.model_copy(update=final)

    def for_deepstream(self, size: tuple[int, int]) -> Self:
        return self.model_copy(update={"nvinfer": size})

    @property
    def _to_pixels(self) -> Array:
        """What multiplies a row."""
        height, width = self.nvinfer if self.nvinfer and self.normalized else (1, 1)
        return np.array([width, height, width, height, 1, 1], np.float32)

    def append_to(self, ends: Ends) -> None:
        from optimizer.metrics import box_graphs

        first, *others = map(ends.output, self.outputs)
        most, least = self.max_detections or _QUERIES, self._faintest_folded
        if self.layout == "detr":
            rows = box_graphs.from_queries(ends, first, *others)
        else:
            first = ends.add("Transpose", first, perm=[0, 2, 1]) if self.channels_first else first
            rows = box_graphs.from_candidates(ends, first, objectness=self.layout == "yolov5")
            rows = box_graphs.suppressed(ends, rows, self.iou or 0.0, most, least)
        rows = box_graphs.best(ends, rows, most, least)
        if self.nvinfer:
            box_grids.append(ends, ends.add("Mul", rows, self._to_pixels), most, len(self.labels), self.nvinfer[1])
        else:
            ends.give(rows, _FOLDED, (most, 6))

    def final_outputs(self, outputs: Feed) -> Feed:
        size = len(outputs[self.outputs[0]])
        final = np.zeros((size, self.max_detections or _QUERIES, 6), np.float32)
        for row, own in enumerate(final):
            found = self._read(Sample(outputs, {}, None, slice(row, row + 1), size)).best_first()
            kept = found.above(self._faintest_folded).rows[: len(own)]
            own[: len(kept)] = kept
        if self.nvinfer:
            grids = box_grids.written(final * self._to_pixels, len(self.labels), self.nvinfer[1])
            return dict(zip(box_grids.OUTPUTS, grids, strict=True))
        return {_FOLDED: final}
