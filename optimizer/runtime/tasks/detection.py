"""detection: boxes, each with a class and a score."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from optimizer.runtime import Array, boxes, np
from optimizer.runtime.activations import sigmoid, softmax
from optimizer.runtime.boxes import CANDIDATES, YOLO, Boxes, BoxFormat, Layout
from optimizer.runtime.metrics import Metric, SampleStats, box_matching
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement
from optimizer.runtime.settings import Code
from optimizer.runtime.tasks import Certainty, Count, Index, ModelInfo, Names, Reading, Sample, Share, Task, to_plain
from optimizer.runtime.truth import Truth

# The columns of an SSD's scores that are classes, by where its background is.
_CLASSES = {"first": slice(1, None), "last": slice(None, -1), "none": slice(None)}
_USUAL_SCORE = 0.5
# mAP counts boxes down to this score, of which so many are kept in an image.
_MIN_SCORE, _MAX_FAINT_BOXES = 0.001, 100
# With fewer boxes than this, the gates on tensors stay.
_ENOUGH_BOXES = 30


def _outputs_left_unjudged(stats: SampleStats) -> Collection[str]:
    """Return the outputs that the box gates stand in for. Final boxes swap places at any change in a score."""
    needed = 1 if stats.task.layout in ("end-to-end", "rtdetr", "boxes", "nvinfer") else _ENOUGH_BOXES
    return (*stats.task.outputs, *stats.task.other_outputs) if box_matching.box_count(stats) >= needed else []


class Detection(Task):
    """A subclass reads a YOLO's head whose rows end in `extra_columns` more numbers, and makes shapes of those."""

    name = "detection"
    # What Ultralytics' metadata calls it, and how many boxes of one class in one image its mAP counts.
    head: ClassVar[str] = "detect"
    most_scored: ClassVar[int] = box_matching.MOST_SCORED
    annotations = ("rows",)
    has_classes = True
    metrics: ClassVar[Sequence[Metric]] = (
        box_matching.MAP,
        box_matching.BOX_AGREEMENT,
        replace(box_matching.BOX_RECALL, skip_tensor_gates=_outputs_left_unjudged),
        box_matching.BOX_PRECISION,
        box_matching.SCORE_DRIFT,
        box_matching.BOX_IOU,
    )
    conventions: ClassVar[Sequence[Mapping[str, Any]]] = (
        {"outputs": boxes.PLAIN, "layout": "boxes", "categories": "id"},
        {"outputs": boxes.DETR, "layout": "detr", "categories": "id", "normalized": True},
    )

    layout: Layout | None = None
    """How the outputs hold boxes. `yolov8` is also YOLO11's, and `ssd` is any list of candidates with a box and a row
    of scores each. The default is read from the model."""
    function: Code | None = field(default=None, metadata={"key": "decode"})
    """In place of `layout`: `file.py:function`, from one sample's outputs by name to its `boxes`, `scores` and
    `labels`. The release carries the file."""
    outputs: Names = ()
    """The one output of a YOLO, the scores and boxes of a DETR or an SSD, or the boxes, scores and labels."""
    channels_first: bool | None = None
    """For `yolov5` and `yolov8`: the output is `[batch, numbers, candidates]`, and not the other way round."""
    box_format: BoxFormat | None = None
    """For `ssd`: two corners, or a centre or a corner with a size. This and the next two are read from the model's
    outputs, or chosen by the labels."""
    background: Literal["first", "last", "none"] | None = None
    """For `ssd`: which of the scores is no class."""
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    """For `ssd`: what makes probabilities of the scores."""
    normalized: bool | None = None
    """Boxes are shares of the input's width and height, and not its pixels."""
    score: Share | None = None
    """The threshold that the detector is deployed with. The default is 0.25 for a YOLO, and else 0.5."""
    iou: Share | None = None
    """For `yolov5`, `yolov8`, `ssd` and `decode`: a box that overlaps a better one of its class by more is dropped.
    The default is 0.7 for an export of Ultralytics, and else 0.45."""
    max_detections: Count | None = None
    """The most boxes in an image. The default is the model's library's, or 300 for those four, or all."""
    clip: bool | None = None
    """Cut boxes to the image. The default is to do so for a YOLO and after `decode`."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""
    categories: Literal["id", "rank"] | dict[str, Index] | None = None
    """Which of the model's classes each of the data's is: the one of its `id`, or of its `rank` among the ids, or as a
    map from its name to a number says. The default is the one of the same name."""
    nvinfer: tuple[Count, Count] | None = None
    """With this height and width of the input, `fold` gives the `cov` and `bbox` that DeepStream's own parser reads.
    A recipe with a `deepstream` package sets it."""

    def __post_init__(self) -> None:
        if self.function and (self.layout or self.extra_columns or self.head != Detection.head):
            raise ValueError("`decode` reads plain boxes by itself. Remove it, or `layout` or this task's `name`.")

    @property
    def extra_columns(self) -> int:
        return 0

    @property
    def other_outputs(self) -> tuple[str, ...]:
        """The outputs that it reads besides `outputs`."""
        return ()

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        from optimizer.runtime.recognition import detectors

        return detectors.recognise(cls(), model)

    def resolve_defaults(self, model: ModelInfo) -> Self:
        return self.with_layout(model)

    def with_layout(self, model: ModelInfo) -> Self:
        from optimizer.runtime.recognition import detectors

        return replace(self, **detectors.settings_for(self, model))

    def readings(self, model: ModelInfo) -> list[Reading]:
        from optimizer.runtime.recognition import detectors

        return detectors.readings(self, model)

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        from optimizer.runtime.recognition.box_layouts import input_size

        if self.layout not in YOLO or model.items != "images":
            return {}
        stated = model.literal("imgsz")
        size = input_size(model) or (stated if isinstance(stated, list) else (640, 640))
        return {"letterbox": list(size), "centering": "down", "antialias": False, "scale": 1 / 255}

    @property
    def threshold(self) -> float:
        return _USUAL_SCORE if self.score is None else self.score

    def _candidates(self, arrays: Sequence[Array], sample: Sample, least: float) -> Boxes:
        if self.has_code:
            from optimizer.runtime.usercode import load_function

            size = tuple(sample.extra(INPUT_SIZES).tolist()) if INPUT_SIZES in sample.extras else None
            outputs = {name: array.copy() for name, array in zip(self.outputs, arrays, strict=True)}
            return boxes.from_returned(load_function(*next(iter(self.files.items())))(outputs, size=size)).above(least)
        rows = arrays[0].T if self.channels_first else arrays[0]
        if self.layout != "ssd":
            return boxes.from_candidates(
                rows, objectness=self.layout == "yolov5", least=least, extra=self.extra_columns
            )
        scores = rows.reshape(len(places := arrays[1].reshape(-1, 4)), -1)
        if self.activation in ("softmax", "sigmoid"):
            scores = softmax(scores) if self.activation == "softmax" else sigmoid(scores)
        return boxes.from_priors(scores, places, self.box_format or "xyxy", _CLASSES[self.background or "first"], least)

    def suppress(self, found: Boxes, most: int) -> Boxes:
        return found.suppressed(self.iou or 0, most)

    def read_boxes(self, sample: Sample, least: float = _MIN_SCORE) -> Boxes:
        """Return its boxes in the model's own coordinates. Candidates below `least` and the threshold are dropped."""
        arrays, extra = list(map(sample.output, self.outputs)), self.extra_columns
        if self.layout in (*CANDIDATES, "ssd", None):
            found = self._candidates(arrays, sample, min(least, self.threshold))
            most = max(len(found.above(self.threshold / 2)), _MAX_FAINT_BOXES)
            return self.suppress(found, min(most, self.max_detections or most))
        if self.layout == "nvinfer" and self.nvinfer:
            return boxes.from_grid(arrays[0], arrays[1], self.nvinfer[1])
        if self.layout == "detr":
            return boxes.from_queries(*arrays)
        if self.layout == "detr-sigmoid":
            return boxes.from_sigmoid_queries(arrays[0], arrays[1], self.max_detections)
        if self.layout == "rtdetr" or self.head == "obb":
            found = boxes.from_centred(arrays[0], extra)
        else:
            found = Boxes.of(arrays[0], extra) if self.layout == "end-to-end" else boxes.from_plain(*arrays)
        # The rest is padding, or has a shape that is not worth making.
        return found.above(min(least, self.threshold)) if extra else found[found.scores > 0]

    def decode(self, sample: Sample) -> Boxes:
        """Return boxes below the threshold too, for mAP."""
        return self.in_image(self.read_boxes(sample), sample)

    def results(self, samples: Sequence[Sample]) -> list[Any]:
        # A faint box suppresses no better one, so those that are not shown need not be read.
        found = (self.in_image(self.read_boxes(sample, self.threshold), sample) for sample in samples)
        plain = ((self.format_result(each), each.shapes is None and np.isfinite(each.rows).all()) for each in found)
        return [result if finite else to_plain(result) for result, finite in plain]

    def in_image(self, found: Boxes, sample: Sample) -> Boxes:
        """Return the best boxes, in the image's own pixels."""
        found = found.best_first()[: self.max_detections]
        if self.normalized and INPUT_SIZES in sample.extras:
            found = found.scaled(*sample.extra(INPUT_SIZES))
        if PLACEMENTS not in sample.extras:
            return found
        placement = Placement(*sample.extra(PLACEMENTS))
        found = replace(found, corners=placement.to_image(found.corners))
        return found.clipped(placement.height, placement.width) if self.clip else found

    def format_shape(self, shape: Any) -> dict[str, Any]:
        raise NotImplementedError

    def format_result(self, result: Boxes) -> list[dict[str, Any]]:
        names, shown = dict(enumerate(self.labels)), result.above(self.threshold)
        rows = shown.rows.tolist()
        found = [{"label": names.get(int(n), str(int(n))), "score": score, "box": box} for *box, score, n in rows]
        if shown.shapes is None:
            return found
        return [entry | self.format_shape(shape) for entry, shape in zip(found, shown.shapes, strict=True)]

    def cut_out(self, pixels: Array, entry: Mapping[str, Any]) -> Array:
        left, top, right, bottom = np.round(entry["box"]).clip(0, None).astype(int)
        left, top = min(left, pixels.shape[1] - 1), min(top, len(pixels) - 1)
        return pixels[top : max(bottom, top + 1), left : max(right, left + 1)]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        given = self.categories if isinstance(self.categories, dict) else {}
        return {label: number for number, label in enumerate(self.labels)} | given

    def read_label(self, sample: Sample) -> Truth | None:
        """Return the true things that are of the model's classes."""
        if "rows" not in (true := sample.annotations):
            return None
        truth = Truth.read(true, sample.extra(PLACEMENTS)[:2] if PLACEMENTS in sample.extras else ())
        if self.categories == "id":
            return truth.of_classes(truth.rows[:, 4].tolist())
        # YOLO's labels count from 0, and have no background.
        named = zip(truth.rows[:, 4] + (true["shares"] and self.background == "first"), true["names"], strict=True)
        return truth.of_classes([number if name is None else self._numbers.get(name, -1) for number, name in named])

    def found_classes(self, result: Boxes, label: Truth | None) -> list[int]:
        shown = result.above(self.threshold)
        return list(map(int, (shown if label is None else box_matching.true_positives(shown, label)).classes))

    def distance(self, result: Boxes, reference: Boxes) -> float:
        """Return how many boxes are lost or new, plus the mean changes in the others' scores and places."""
        found = box_matching.match_boxes([box_matching.both_sides(self, result, reference)], self.threshold)
        moved = (found.drift + found.paired - found.overlap) / np.maximum(found.paired, 1)
        return round(float((found.wanted - found.recalled + found.given - found.confirmed + moved)[0]), 6)
