"""segmentation: a class for each pixel, or one mask."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, Self

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.activations import sigmoid
from optimizer.runtime.masks import to_run_lengths
from optimizer.runtime.metrics.masks import class_overlaps
from optimizer.runtime.preprocess.image_files import open_image
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement
from optimizer.runtime.recognition import heads
from optimizer.runtime.settings import Names, Share
from optimizer.runtime.tasks import Certainty, Measure, Metric, ModelInfo, Pooled, Sample, SampleStats, Task

if TYPE_CHECKING:
    from PIL.Image import Resampling

# The class of a pixel that the model's crop leaves out.
_UNSEEN = -1
# A true mask's value for a pixel that does not count.
_IGNORED = 255
# A class with less than this share of the pixels is mostly its own edge, so it is left out of `mask_agreement`.
_RARE = 0.002
# From this overlap with its true pixels, a class counts as found in an image.
_FOUND_IOU = 0.25


def _in_image(plane: Array, sample: Sample, resample: Resampling, fill: int = 0) -> Array:
    """Return a plane of the output, laid over the raw image's pixels."""
    from PIL import Image

    if PLACEMENTS not in sample.extras:
        return plane
    at, (height, width) = Placement(*sample.extra(PLACEMENTS)), sample.extra(INPUT_SIZES)
    across, down = plane.shape[1] / width, plane.shape[0] / height
    terms = (at.zoom_x * across, 0, at.shift_x * across, 0, at.zoom_y * down, at.shift_y * down)
    image = Image.fromarray(plane.astype(np.float32))
    size = (int(at.width), int(at.height))
    return np.asarray(image.transform(size, Image.Transform.AFFINE, terms, resample, 1, fill))


def _against_reference(task: Task, classes: Array, reference: Array) -> Array:
    return class_overlaps(classes, reference)


def _against_mask(task: Segmentation, classes: Array, mask: Array) -> Array:
    from PIL import Image

    true = np.asarray(Image.fromarray(mask).resize((classes.shape[1], classes.shape[0]), Image.Resampling.NEAREST))
    if task.threshold is not None and not (np.isin(true, (0, 1, _IGNORED)).all() and (true == 1).any()):
        # White is the foreground, unless a 1 is, and greys are a JPEG's noise.
        return class_overlaps(classes, true > 127)
    return class_overlaps(classes, np.where(true == _IGNORED, _UNSEEN, true))


def _mean_iou(stats: SampleStats, least_share: float = 0) -> Measure | None:
    """Return the mean IoU of the classes with `least_share` of the pixels or more, or of one mask's foreground."""
    overlaps = [np.reshape(each, (-1, 3)).astype(int) for each in stats.values]
    areas = np.zeros((len(overlaps), max(each[:, 0].max(initial=1) for each in overlaps) + 1, 2))
    for own, each in zip(areas, overlaps, strict=True):
        own[each[:, 0]] = each[:, 1:]
    totals = areas[..., 1].sum(axis=0)
    areas = areas[:, totals >= least_share * totals.sum()] if stats.task.threshold is None else areas[:, 1:]

    def score(rows: Array) -> float:
        shared, either = areas[rows].sum(axis=0).T
        return float((shared[either > 0] / either[either > 0]).mean()) if either.any() else np.nan

    return Pooled(score, len(areas)) if areas.any() else None


def _map_outputs(model: ModelInfo) -> list[str]:
    least = 1 if model.architecture.endswith("ForSemanticSegmentation") else 8

    def is_map(shape: Sequence[int | str], dtype: str) -> bool:
        sides = [size for size in shape[1:] if isinstance(size, str) or size >= least]
        return len(sides) >= 2 and (len(shape) == 4 or (len(shape) == 3 and "float" not in dtype))

    maps = [tensor.name for tensor in model.outputs if is_map(model.shape(tensor.name), tensor.dtype)]
    return sorted(maps, key=heads.is_auxiliary)


def _contenders(planes: Array) -> Array:
    """Return the classes that can win somewhere once the planes are enlarged. The rest are not worth enlarging."""
    edged = np.pad(planes, ((0, 0), (0, 1), (0, 1)), "edge")
    corners = (edged[:, :-1, :-1], edged[:, 1:, :-1], edged[:, :-1, 1:], edged[:, 1:, 1:])
    return np.flatnonzero((reduce(np.maximum, corners) >= reduce(np.minimum, corners).max(axis=0)).any(axis=(1, 2)))


def _best_classes(planes: Array, sample: Sample) -> Array:
    from PIL.Image import Resampling

    classes, best = np.array(0), np.array(-np.inf)
    for number in _contenders(planes):
        scores = _in_image(planes[number], sample, Resampling.BILINEAR)
        classes, best = np.where(scores > best, number, classes), np.maximum(best, scores)
    return classes


class Segmentation(Task):
    name = "segmentation"
    annotations = ("mask",)
    has_classes = True
    metrics = (
        Metric(
            "mean_iou",
            "The classes' mean IoU with the true masks.",
            _against_mask,
            _mean_iou,
            lambda stats, allowed: {"max_drop": allowed.drop},
            against="annotations",
            needs="true `masks`",
        ),
        Metric(
            "mask_agreement",
            "The same with the reference's masks.",
            _against_reference,
            partial(_mean_iou, least_share=_RARE),
            lambda stats, allowed: {"min": allowed.overlap},
            needs="a mask that is not empty. Check the preprocessing",
        ),
    )

    output: str | None = None
    """The output that holds each pixel's class or scores. The default is the first that can."""
    labels: Names = ()
    """The class names, from class 0. The default is the model's, or else the data's."""
    channels_last: bool | None = None
    """The scores are `[batch, height, width, classes]`. The default is read from the shapes."""
    threshold: Share | None = None
    """For one score a pixel: the probability from which it is foreground. The default is the model's, or else 0.5."""
    logits: bool | None = None
    """For one score a pixel: it needs a sigmoid. The default is to find out by running the model."""
    reduce_labels: bool | None = None
    """In the true masks, 0 does not count and class n is n + 1. The default is the model's `do_reduce_labels`."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        outputs = [name for name in _map_outputs(model) if not heads.is_auxiliary(name)]
        if model.items != "images" or len(outputs) != 1 or "task" in model.metadata or "rows" in model.annotations:
            return Certainty.NO
        if model.architecture:
            return Certainty.SURE if model.architecture.endswith("ForSemanticSegmentation") else Certainty.NO
        if sum(not heads.is_auxiliary(tensor.name) for tensor in model.outputs) > 1:
            return Certainty.NO
        last, shape = model.last_operators[outputs[0]], model.shape(outputs[0])
        if model.annotated or last in ("ArgMax", "Softmax"):
            return Certainty.SURE
        if len(model.outputs) > 1 or (last == "Sigmoid" and 1 in (shape[1], shape[-1])):
            return Certainty.LIKELY
        return Certainty.POSSIBLE if model.raw and 3 not in (shape[1], shape[-1]) else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        if not (outputs := [name for name in _map_outputs(model) if self.output in (None, name)]):
            raise InputError("no output has a class, or scores, for each pixel.")
        shape, input_shape = model.shape(outputs[0]), model.inputs[0].shape or ("?", 3)
        last = input_shape[1] not in (1, 3) if self.channels_last is None else self.channels_last
        labels = self.labels or model.files.classes() or tuple(model.classes)
        found: dict[str, Any] = {"output": outputs[0], "labels": labels, "channels_last": last}
        scored = "float" in next(tensor.dtype for tensor in model.outputs if tensor.name == outputs[0])
        if scored and shape[-1 if last else 1] == 1:
            trial = model.trial.get(outputs[0], np.zeros(1))
            stated = model.paddle_postprocess.get("thresh", 0.5)
            found["threshold"] = stated if self.threshold is None else self.threshold
            found["logits"] = bool(trial.min() < -1e-3 or trial.max() > 1.001) if self.logits is None else self.logits
        elif self.threshold is not None or self.logits is not None:
            raise InputError(f"`threshold` and `logits` are for one score a pixel, which `{outputs[0]}` does not have.")
        return replace(self, **found)

    def decode(self, sample: Sample) -> Array:
        """Return each pixel's class, in the raw image."""
        from PIL.Image import Resampling

        values = np.atleast_3d(sample.output(self.output or ""))
        channels_last = self.channels_last or sample.output(self.output or "").ndim == 2
        planes = values.transpose(2, 0, 1) if channels_last else values
        if planes.dtype.kind != "f":
            return _in_image(planes[0], sample, Resampling.NEAREST, _UNSEEN).astype(int)
        if self.threshold is not None:
            scores = _in_image(planes[0], sample, Resampling.BILINEAR)
            classes = (sigmoid(scores) if self.logits else scores) > self.threshold
        else:
            classes = _best_classes(planes, sample)
        return np.where(_in_image(np.ones(planes.shape[1:]), sample, Resampling.NEAREST), classes, _UNSEEN)

    @property
    def _foreground(self) -> str:
        return self.labels[-1] if self.labels else "foreground"

    def format_result(self, result: Array) -> list[dict[str, Any]]:
        binary = self.threshold is not None
        names = {1: self._foreground} if binary else dict(enumerate(self.labels))
        return [
            {
                "label": names.get(number, str(number)),
                "area": (result == number).sum(),
                "mask": to_run_lengths(result == number),
            }
            for number in np.unique(result[result >= binary]).tolist()
        ]

    def read_label(self, sample: Sample) -> Array | None:
        if (png := sample.annotations.get("mask")) is None:
            return None
        with open_image(io.BytesIO(base64.b64decode(png))) as image:
            mask = np.asarray(image).astype(np.int32)
        return np.where(np.isin(mask, (0, _IGNORED)), _IGNORED, mask - 1) if self.reduce_labels else mask

    def found_classes(self, result: Array, label: Array | None) -> list[int] | list[str]:
        """Return the classes that are no speck. Given a true mask, those that overlap their own there."""
        numbers, shared, either = (
            class_overlaps(result, result) if label is None else _against_mask(self, result, label)
        ).T
        found = numbers[shared >= (_RARE * result.size if label is None else _FOUND_IOU * either)].tolist()
        return list(found) if self.threshold is None else [self._foreground] * (1 in found)

    def distance(self, result: Array, reference: Array) -> float:
        _, shared, either = class_overlaps(result, reference).sum(axis=0)
        return float(1 - shared / max(either, 1))
