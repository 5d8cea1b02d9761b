"""A task's decoding as nodes at the end of its model, and the same in NumPy for the gates to hold those against."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from optimizer.runtime import Array, Feed, InputError, boxes, np
from optimizer.runtime.boxes import CANDIDATES
from optimizer.runtime.tasks import Task, split_batch
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tasks.embedding import Embedding

if TYPE_CHECKING:
    from calibration.rewrites.graph_io import GraphIOEditor

# The outputs of a folded detector, or of one for DeepStream's own parser, and how many boxes a DETR's has.
DETECTIONS, GRID_OUTPUTS, _QUERIES = "detections", ("cov", "bbox"), 100
POOLED = "pooled_embedding"


@dataclass(frozen=True)
class ClassifierHead:
    task: Classification

    def folded_task(self) -> Task:
        """Return the task of an engine that has `append_to`'s nodes."""
        return replace(self.task, activation="none")

    def append_to(self, editor: GraphIOEditor) -> None:
        if self.task.activation != "none":
            scores = editor.output(name := self.task.output or "")
            is_softmax = self.task.activation == "softmax"
            editor.give(editor.add("Softmax", scores, axis=1) if is_softmax else editor.add("Sigmoid", scores), name)

    def apply(self, outputs: Feed, extras: Feed) -> Feed:
        """Return what `append_to`'s nodes should make of the model's outputs."""
        name = self.task.output or ""
        return outputs | {name: self.task.activate(outputs[name].astype(np.float32))}


@dataclass(frozen=True)
class DetectorHead:
    task: Detection

    @property
    def _rows(self) -> int:
        return self.task.max_detections or _QUERIES

    @property
    def _min_score(self) -> float:
        """Below the threshold, so that the gates can tell a box that wavers about it from one that is lost."""
        return self.task.threshold / 2

    @property
    def _to_pixels(self) -> Array:
        """The scale from rows of normalised boxes to pixels."""
        height, width = self.task.nvinfer if self.task.nvinfer and self.task.normalized else (1, 1)
        return np.array([width, height, width, height, 1, 1], np.float32)

    def folded_task(self) -> Task:
        task = self.task
        if task.layout not in (*CANDIDATES, "detr"):
            raise InputError(f"the layout {task.layout} is not one whose decoding can be folded. Remove `postprocess`.")
        if task.nvinfer and not task.labels:
            raise InputError("DeepStream needs the detector's classes. Name them with `task: {labels: [...]}`.")
        task = replace(task, layout="end-to-end", outputs=(DETECTIONS,), iou=None, channels_first=None)
        return replace(task, layout="nvinfer", outputs=GRID_OUTPUTS, normalized=False) if task.nvinfer else task

    def append_to(self, editor: GraphIOEditor) -> None:
        from optimizer.folding import box_graphs

        task = self.task
        first, *others = map(editor.output, task.outputs)
        if task.layout == "detr":
            rows = box_graphs.from_queries(editor, first, *others)
        else:
            first = editor.add("Transpose", first, perm=[0, 2, 1]) if task.channels_first else first
            rows = box_graphs.from_candidates(editor, first, objectness=task.layout == "yolov5")
            rows = box_graphs.suppress(editor, rows, task.iou or 0.0, self._rows, self._min_score)
        rows = box_graphs.best(editor, rows, self._rows, self._min_score)
        if task.nvinfer:
            rows = editor.add("Mul", rows, self._to_pixels)
            box_graphs.give_grid(editor, rows, GRID_OUTPUTS, self._rows, len(task.labels), task.nvinfer[1])
        else:
            editor.give(rows, DETECTIONS, (self._rows, 6))

    def apply(self, outputs: Feed, extras: Feed) -> Feed:
        task = self.task
        final = np.zeros((len(outputs[task.outputs[0]]), self._rows, 6), np.float32)
        for own, sample in zip(final, split_batch(outputs, {}, None, len(final)), strict=True):
            kept = task.read_boxes(sample).best_first().above(self._min_score).rows[: len(own)]
            own[: len(kept)] = kept
        if not task.nvinfer:
            return {DETECTIONS: final}
        columns, classes = (final * self._to_pixels).transpose(0, 2, 1), len(task.labels)
        origins, units = boxes.grid_terms(self._rows, task.nvinfer[1])
        cov = columns[:, 4:5] * (columns[:, 5:] == np.arange(classes)[:, None])
        bbox = np.tile((columns[:, :4] - origins) / units, (1, classes, 1))
        return {name: grid[:, :, None].astype(np.float32) for name, grid in zip(GRID_OUTPUTS, (cov, bbox), strict=True)}


@dataclass(frozen=True)
class PoolingHead:
    task: Embedding

    def folded_task(self) -> Task:
        return replace(self.task, output=POOLED, pooling=None)

    def append_to(self, editor: GraphIOEditor) -> None:
        from calibration.rewrites.graph_io import FLOAT

        add, tokens = editor.add, editor.output(self.task.output or "")
        width = (next(v for v in editor.model.graph.outputs if v.name == self.task.output).shape or (None,))[-1]
        masks = [v for v in editor.model.graph.inputs if "mask" in str(v.name).lower() and len(v.shape or ()) == 2]
        if masks:
            weights = add("Unsqueeze", add("Cast", min(masks, key=lambda value: str(value.name)), to=FLOAT), [2])
        else:
            weights = add("Add", add("Mul", editor.columns(tokens, 0, 1), 0.0), 1.0)
        if self.task.pooling == "cls":
            weights = add("Mul", weights, add("Relu", add("Sub", 2.0, add("CumSum", weights, 1))))
        total, count = (add("ReduceSum", value, [1], keepdims=0) for value in (add("Mul", tokens, weights), weights))
        editor.give(add("Div", total, add("Max", count, 1.0)), POOLED, (width,))

    def apply(self, outputs: Feed, extras: Feed) -> Feed:
        samples = split_batch(outputs, extras, None, len(outputs[self.task.output or ""]))
        return {POOLED: np.stack(list(map(self.task.decode, samples)))}


def head_of(task: Task) -> ClassifierHead | DetectorHead | PoolingHead:
    if isinstance(task, Classification):
        return ClassifierHead(task)
    if isinstance(task, Detection) and not (task.extra_columns or task.has_code):
        return DetectorHead(task)
    if isinstance(task, Embedding) and task.pooling:
        return PoolingHead(task)
    raise InputError(f"the task `{task.name}` has no decoding that a graph can hold. Set `postprocess: false`.")
