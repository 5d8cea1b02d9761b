"""oriented-detection: a YOLO's boxes, each turned by an angle."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optimizer.runtime import Array, np, polygons
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.metrics import box_matching, shapes
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement
from optimizer.runtime.tasks import Sample
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.truth import Truth

# So many candidates are compared with all the better ones at once.
_BLOCK = 256


def _sides(found: Boxes) -> tuple[Array, Array]:
    """Return each box's centre, and its width and its height as two vectors."""
    (angles,), size = np.asarray(found.shapes).T, found.corners[:, 2:] - found.corners[:, :2]
    axes = np.stack([np.cos(angles), np.sin(angles), -np.sin(angles), np.cos(angles)], axis=1).reshape(-1, 2, 2)
    return found.corners[:, :2] + size / 2, axes * size[:, :, None]


def _probable_ious(first: Boxes, second: Boxes) -> Array:
    """Return one less the Hellinger distance of each pair, taken as Gaussians (Llerena and others, 2021)."""
    terms = []
    for centres, sides in map(_sides, (first, second)):
        spread = sides.transpose(0, 2, 1) @ sides / 12
        terms.append(np.array([*centres.T, spread[:, 0, 0], spread[:, 1, 1], spread[:, 0, 1]]))
    ours, theirs = terms[0][:, :, None], terms[1][:, None]
    (x, y), (xx, yy, xy) = ours[:2] - theirs[:2], (ours[2:] + theirs[2:]) / 2
    own, other = (np.maximum(each[2] * each[3] - each[4] ** 2, 1e-12) for each in (ours, theirs))
    both = np.maximum(xx * yy - xy**2, 1e-12)
    apart = (yy * x**2 - 2 * xy * x * y + xx * y**2) / both / 8 + np.log(both / np.sqrt(own * other)) / 2
    return np.asarray(1 - np.sqrt(-np.expm1(-apart.clip(0))))


class OrientedDetection(Detection):
    name = "oriented-detection"
    head = "obb"
    metrics = (
        shapes.average_precision(
            "oriented_map", "COCO's mean average precision, by the IoU of the turned boxes.", box_matching.MAP.needs
        ),
        shapes.agreement("polygon_iou", "The mean IoU of a turned box with the reference's."),
        *(metric for metric in Detection.metrics if metric.against == "reference"),
    )
    conventions = ()

    @property
    def extra_columns(self) -> int:
        return 1

    def suppress(self, found: Boxes, most: int) -> Boxes:
        """As in Ultralytics, a box is dropped by any better one that it overlaps, even one that is dropped itself."""
        ranked, kept = found.best_first(), list[int]()
        for start in range(0, len(ranked), _BLOCK):
            own, rivals = ranked[start : start + _BLOCK], ranked[: start + _BLOCK]
            repeats = (_probable_ious(own, rivals) > (self.iou or 0)) & (own.classes[:, None] == rivals.classes)
            kept += (start + np.flatnonzero(~np.tril(repeats, start - 1).any(axis=1))).tolist()
            if len(kept) >= most:
                break
        return ranked[np.array(kept[:most], int)]

    def in_image(self, found: Boxes, sample: Sample) -> Boxes:
        found = found.best_first()[: self.max_detections]
        if self.normalized and INPUT_SIZES in sample.extras:
            found = found.scaled(*sample.extra(INPUT_SIZES))
        centres, sides = _sides(found)
        outlines = centres[:, None] + np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) @ sides / 2
        if PLACEMENTS in sample.extras:
            outlines = Placement(*sample.extra(PLACEMENTS)).to_image(outlines)
        return replace(found, corners=polygons.bounds(outlines), shapes=outlines)

    def format_shape(self, shape: Array) -> dict[str, Any]:
        return {"polygon": shape.tolist()}

    def cut_out(self, pixels: Array, entry: Mapping[str, Any]) -> Array:
        from PIL import Image

        corners = polygons.clockwise(np.array(entry["polygon"]))
        quad, image = corners[[0, 3, 2, 1]].ravel().tolist(), Image.fromarray(pixels)
        return np.asarray(
            image.transform(polygons.sides(corners), Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)
        )

    def against_truth(self, ranked: Boxes, truth: Truth) -> tuple[Array, Array]:
        return polygons.ious(np.asarray(ranked.shapes), truth.outlines(), truth.crowds), truth.crowds

    def likeness(self, ours: Boxes, theirs: Boxes) -> float:
        return float(polygons.ious(np.asarray(ours.shapes), np.asarray(theirs.shapes))[0, 0])

    def distance(self, result: Boxes, reference: Boxes) -> float:
        return super().distance(result, reference) + shapes.distance(self, result, reference)
