"""segmentation: a class for each pixel, or one mask."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from optimizer.data import masks
from optimizer.data.preprocessing import FRAMES, PLACEMENTS, Placement
from optimizer.errors import InputError
from optimizer.options import Names, Share
from optimizer.system.lazy import np
from optimizer.tasks import Certainty, Clues, Floor, Limit, Pooled, Sample, Score, Tally, Task, Tolerance, View
from optimizer.tensors.arrays import Array

if TYPE_CHECKING:
    from PIL.Image import Resampling

# The class of a pixel that the model's crop leaves out.
_UNSEEN = -1
# A class with less than this share of the pixels is mostly its own edge, so it is left out of `mask_agreement`.
_RARE = 0.002
_SHOWN_SIDE = 240


def _in_image(plane: Array, sample: Sample, resample: Resampling, fill: int = 0) -> Array:
    """A plane of the output, laid over the raw image's pixels."""
    from PIL import Image

    if PLACEMENTS not in sample.extras:
        return plane
    at, (height, width) = Placement(*sample.extra(PLACEMENTS)), sample.extra(FRAMES)
    across, down = plane.shape[1] / width, plane.shape[0] / height
    terms = (at.zoom_x * across, 0, at.shift_x * across, 0, at.zoom_y * down, at.shift_y * down)
    image = Image.fromarray(plane.astype(np.float32))
    return np.asarray(
        image.transform((int(at.width), int(at.height)), Image.Transform.AFFINE, terms, resample, 1, fill)
    )


def _counts(ours: Array, theirs: Array) -> Array:
    """A row for each class that either has: its number, and the pixels of the intersection and of the union."""
    known = (ours != _UNSEEN) & (theirs != _UNSEEN)
    ours, theirs = ours[known], theirs[known]
    size = int(max(ours.max(initial=0), theirs.max(initial=0))) + 1
    shared = np.bincount(ours[ours == theirs], minlength=size)
    either = np.bincount(ours, minlength=size) + np.bincount(theirs, minlength=size) - shared
    return np.column_stack([np.arange(size), shared, either])[either > 0]


def _areas(task: Segmentation, tallies: Sequence[Tally], key: str) -> Array:
    """By sample, judged class, and intersection or union. One mask is judged by its foreground."""
    rows = [np.reshape(tally.get(key, ()), (-1, 3)).astype(int) for tally in tallies]
    areas = np.zeros((len(rows), max(each[:, 0].max(initial=1) for each in rows) + 1, 2))
    for own, each in zip(areas, rows, strict=True):
        own[each[:, 0]] = each[:, 1:]
    totals = areas[..., 1].sum(axis=0)
    if task.threshold is not None:
        return areas[:, 1:]
    return areas[:, totals >= _RARE * totals.sum()] if key == "reference" else areas


def _mean_iou(key: str, task: Segmentation, tallies: Sequence[Tally], limit: Limit) -> Pooled:
    if not (areas := _areas(task, tallies, key)).any():
        raise InputError("there are no masks to compare. Check the data's `masks`, and the preprocessing.")

    def score(rows: Array) -> float:
        shared, either = areas[rows].sum(axis=0).T
        return float((shared[either > 0] / either[either > 0]).mean()) if either.any() else np.nan

    return Pooled(score, len(tallies))


def _run_lengths(mask: Array) -> list[int]:
    """COCO's: by columns, and from a run of zeros."""
    flat = mask.ravel("F")
    return list(np.diff([0, *np.flatnonzero(np.diff(flat, prepend=False)), flat.size]))


def _map_outputs(model: Clues) -> list[str]:
    def is_map(shape: Sequence[int | str], dtype: str) -> bool:
        sides = [size for size in shape[1:] if isinstance(size, str) or size >= 8]
        return len(sides) >= 2 and (len(shape) == 4 or (len(shape) == 3 and "float" not in dtype))

    return [tensor.name for tensor in model.outputs if is_map(model.shape(tensor.name), tensor.dtype)]


class Segmentation(Task):
    name: ClassVar[str] = "segmentation"
    scores: ClassVar[Mapping[str, Score]] = {
        "mean_iou": Score("The classes' mean IoU with the true masks.", partial(_mean_iou, "truth"), labelled=True),
        "mask_agreement": Score("The same with the reference's masks.", partial(_mean_iou, "reference")),
    }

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

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        outputs = _map_outputs(model)
        if model.items != "images" or len(outputs) != 1 or "task" in model.metadata:
            return Certainty.NO
        if model.architecture:
            return Certainty.SURE if model.architecture.endswith("ForSemanticSegmentation") else Certainty.NO
        if len(model.outputs) > 1:
            return Certainty.NO
        last, shape = model.last_operators[outputs[0]], model.shape(outputs[0])
        if model.annotated or last in ("ArgMax", "Softmax"):
            return Certainty.SURE
        if last == "Sigmoid" and 1 in (shape[1], shape[-1]):
            return Certainty.LIKELY
        return Certainty.POSSIBLE if model.raw and 3 not in (shape[1], shape[-1]) else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        if not (outputs := [name for name in _map_outputs(model) if self.output in (None, name)]):
            raise InputError("no output has a class, or scores, for each pixel.")
        shape, input_shape = model.shape(outputs[0]), model.inputs[0].shape or ("?", 3)
        last = input_shape[1] not in (1, 3) if self.channels_last is None else self.channels_last
        labels = self.labels or model.files.classes() or tuple(model.classes)
        found: dict[str, Any] = {"output": outputs[0], "labels": labels, "channels_last": last}
        scored = "float" in next(tensor.dtype for tensor in model.outputs if tensor.name == outputs[0])
        if scored and shape[-1 if last else 1] == 1:
            trial = model.trial.get(outputs[0], np.zeros(1))
            stated = (model.files.settings("inference.yml").get("PostProcess") or {}).get("thresh", 0.5)
            found["threshold"] = stated if self.threshold is None else self.threshold
            found["logits"] = bool(trial.min() < -1e-3 or trial.max() > 1.001) if self.logits is None else self.logits
        elif self.threshold is not None or self.logits is not None:
            raise InputError(f"`threshold` and `logits` are for one score a pixel, which `{outputs[0]}` does not have.")
        return self.model_copy(update=found)

    def decode(self, sample: Sample) -> Array:
        """Each pixel's class, in the raw image."""
        from PIL.Image import Resampling

        values = np.atleast_3d(sample.output(self.output or ""))
        planes = (
            values.transpose(2, 0, 1) if self.channels_last or sample.output(self.output or "").ndim == 2 else values
        )
        if planes.dtype.kind != "f":
            return _in_image(planes[0], sample, Resampling.NEAREST, _UNSEEN).astype(int)
        if self.threshold is not None:
            scores = _in_image(planes[0], sample, Resampling.BILINEAR)
            classes = ((1 + np.tanh(scores / 2)) / 2 if self.logits else scores) > self.threshold
        else:
            # A class that wins nowhere at the output's size is not worth enlarging.
            winners = np.unique(planes.argmax(axis=0))
            classes = winners[np.argmax([_in_image(planes[n], sample, Resampling.BILINEAR) for n in winners], axis=0)]
        return np.where(_in_image(np.ones(planes.shape[1:]), sample, Resampling.NEAREST), classes, _UNSEEN)

    def predicted(self, result: Array) -> list[dict[str, Any]]:
        binary = self.threshold is not None
        names = {1: self.labels[-1] if self.labels else "foreground"} if binary else dict(enumerate(self.labels))
        return [
            {
                "label": names.get(number, str(number)),
                "area": (result == number).sum(),
                "mask": {"size": result.shape, "counts": _run_lengths(result == number)},
            }
            for number in np.unique(result[result >= binary]).tolist()
        ]

    def _true_classes(self, sample: Sample, shape: tuple[int, ...]) -> Array | None:
        from PIL import Image

        if not isinstance(truth := sample.truth, dict):
            return None
        classes = np.asarray(
            Image.fromarray(masks.unpacked(truth)).resize((shape[1], shape[0]), Image.Resampling.NEAREST)
        )
        if self.threshold is not None:
            # White is the foreground, unless a 1 is, and greys are a JPEG's noise.
            return np.where(classes == masks.IGNORED, _UNSEEN, classes) if _is_indexed(classes) else 1 * (classes > 127)
        return np.where(classes == masks.IGNORED, _UNSEEN, classes)

    def tally(self, result: Array, reference: Array, sample: Sample) -> Tally:
        truth = self._true_classes(sample, result.shape)
        return {"reference": _counts(result, reference)} | ({} if truth is None else {"truth": _counts(result, truth)})

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        limits = {"truth": ("mean_iou", Floor(max_drop=allowed.drop))}
        limits["reference"] = "mask_agreement", Floor(min=allowed.overlap)
        return {name: limit for key, (name, limit) in limits.items() if _areas(self, tallies, key).any()}

    def change(self, tally: Tally) -> float:
        _, shared, either = np.reshape(tally["reference"], (-1, 3)).sum(axis=0)
        return float(1 - shared / max(either, 1))

    def show(self, result: Array, sample: Sample) -> View:
        from PIL import Image

        hues = np.stack([(result * 67 + 170) % 256, *np.full((2, *result.shape), 255)], axis=-1)
        image = Image.frombytes("HSV", result.shape[::-1], hues.astype(np.uint8).tobytes()).convert("RGBA")
        image.putalpha(Image.fromarray((result > 0).astype(np.uint8) * 130))
        image.thumbnail((_SHOWN_SIDE, _SHOWN_SIDE), Image.Resampling.NEAREST)
        return View(mask=masks.as_png(image))


def _is_indexed(classes: Array) -> bool:
    return bool(np.isin(classes, (0, 1, masks.IGNORED)).all() and (classes == 1).any())
