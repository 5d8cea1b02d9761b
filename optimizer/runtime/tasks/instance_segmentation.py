"""instance-segmentation: a YOLO's boxes, each with a mask that is a weighted sum of the model's prototypes."""

from dataclasses import replace
from typing import Any, Self

from optimizer.runtime import Array, InputError, masks, np
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.masks import Patch
from optimizer.runtime.metrics import shapes
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement
from optimizer.runtime.tasks import Count, ModelInfo, Sample
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.truth import Truth


def _taps(
    start: float, end: float, zoom: float, shift: float, cells: int, side: float
) -> tuple[int, Array, Array, Array]:
    """Return the first pixel from `start` to `end`, and for each, the two cells about it and the second's weight."""
    pixels = np.arange(np.ceil(start), np.ceil(end))
    places = (pixels + 0.5) * zoom + shift - 0.5
    if np.allclose(ends := np.array([shift, shift + side * zoom]), ends.round()):
        # As in Ultralytics, cells that are all margin do not bleed into the image.
        places = places.clip(ends[0], ends[1] - 1)
    places = places.clip(0, cells - 1)
    low = places.astype(int)
    return int(np.ceil(start)), low, np.minimum(low + 1, cells - 1), (places - low).astype(np.float32)


def _cut_out(logits: Array, corners: Array, at: Placement) -> Patch:
    """Return a box's mask in the image's pixels. `at` places the image among the cells of `logits`."""
    left, top, right, bottom = corners.clip(0, (at.width, at.height) * 2)
    top, upper, lower, down = _taps(top, bottom, at.zoom_y, at.shift_y, len(logits), at.height)
    left, first, second, across = _taps(left, right, at.zoom_x, at.shift_x, logits.shape[1], at.width)
    rows = logits[upper] + (logits[lower] - logits[upper]) * down[:, None]
    inside = rows[:, first] + (rows[:, second] - rows[:, first]) * across > 0
    return Patch(inside, top, left, (int(at.height), int(at.width)))


def _true_mask(truth: Truth, row: int) -> Patch | None:
    height, width = truth.size
    if runs := truth.shapes[row].get("runs"):
        mask = masks.from_run_lengths(runs)
        return Patch.of(mask[np.arange(height) * len(mask) // height][:, np.arange(width) * mask.shape[1] // width])
    return Patch.of(masks.fill(polygons, height, width)) if (polygons := truth.polygons(row)) else None


def _iou(ours: Patch, theirs: Patch, *, crowd: bool = False) -> float:
    shared = ours.shared(theirs)
    return shared and shared / (ours.area if crowd else ours.area + theirs.area - shared)


class InstanceSegmentation(Detection):
    name = "instance-segmentation"
    head = "segment"
    metrics = (
        shapes.average_precision("mask_map", "COCO's mean average precision of the masks.", "true polygons or masks"),
        shapes.agreement("mask_overlap", "The mean IoU of the two masks of a box that the reference has too."),
        *Detection.metrics,
    )
    conventions = ()

    prototypes: str | None = None
    """The output that holds the prototypes of the masks. The default is the one of four axes."""
    coefficients: Count | None = None
    """How many numbers of each box weigh them. The default is read from that output."""

    @property
    def extra_columns(self) -> int:
        return self.coefficients or 0

    @property
    def other_outputs(self) -> tuple[str, ...]:
        return (self.prototypes or "",)

    def resolve_defaults(self, model: ModelInfo) -> Self:
        planes = [t.name for t in model.outputs if len(model.shape(t.name)) == 4 and self.prototypes in (None, t.name)]
        if len(planes) != 1 or not isinstance(count := model.shape(planes[0])[1], int):
            raise InputError("no one output holds prototypes, as `[batch, count, height, width]`. Name `prototypes`.")
        if self.coefficients not in (None, count):
            raise InputError(f"`{planes[0]}` has {count} prototypes, and `coefficients` is not that. Remove it.")
        return replace(self, prototypes=planes[0], coefficients=count).with_layout(model)

    def in_image(self, found: Boxes, sample: Sample) -> Boxes:
        found, planes = super().in_image(found, sample), sample.output(self.prototypes or "").astype(np.float32)
        if PLACEMENTS not in sample.extras:
            raise InputError("masks are in an image's own pixels, and arrays have none. Give the data set `images`.")
        at, (down, across) = Placement(*sample.extra(PLACEMENTS)), planes.shape[1:] / sample.extra(INPUT_SIZES)
        at = Placement(*np.multiply(at, (1, 1, across, down, across, down)))
        logits = np.tensordot(np.asarray(found.shapes, np.float32), planes, 1)
        patches = [_cut_out(own, corners, at) for own, corners in zip(logits, found.corners, strict=True)]
        return replace(found, shapes=np.array(patches, object))[np.flatnonzero([each.area for each in patches])]

    def format_shape(self, shape: Patch) -> dict[str, Any]:
        return {"area": shape.area, "mask": masks.to_run_lengths(shape.whole())}

    def against_truth(self, ranked: Boxes, truth: Truth) -> tuple[Array, Array] | None:
        true = [found for row in range(len(truth.rows)) if (found := _true_mask(truth, row))]
        if len(true) < len(truth.rows):
            return None
        likeness, patches = np.zeros((len(ranked), len(true))), np.asarray(ranked.shapes)
        for row, column in zip(*np.nonzero(ranked.classes[:, None] == truth.rows[:, 4]), strict=True):
            likeness[row, column] = _iou(patches[row], true[column], crowd=truth.crowds[column])
        return likeness, truth.crowds

    def likeness(self, ours: Boxes, theirs: Boxes) -> float:
        return _iou(*np.asarray(ours.shapes), *np.asarray(theirs.shapes))

    def distance(self, result: Boxes, reference: Boxes) -> float:
        return super().distance(result, reference) + shapes.distance(self, result, reference)
