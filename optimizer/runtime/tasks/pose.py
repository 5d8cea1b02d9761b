"""pose: a YOLO's boxes, each with key points."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.metrics import shapes
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement
from optimizer.runtime.settings import Range
from optimizer.runtime.tasks import Count, ModelInfo, Sample
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.truth import Truth

# How much COCO's annotators differ on each of a person's points, from the nose to the ankles.
_PAIRED = (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089)
_PERSON = (0.026, *(sigma for sigma in _PAIRED for _ in ("left", "right")))
# The share of its box that a thing is taken to fill, where no area is stated.
_FILLED = 0.53
# A point that the reference is less sure of is nowhere in particular.
_SEEN = 0.5


class Pose(Detection):
    name = "pose"
    head = "pose"
    most_scored = 20
    metrics = (
        shapes.average_precision("keypoint_map", "COCO's mean average precision of key points.", "true key points"),
        shapes.agreement("keypoint_similarity", "The mean OKS of the points of a box that the reference has too."),
        *Detection.metrics,
    )
    conventions = ()

    keypoints: tuple[Count, Literal[2, 3]] | None = None
    """How many points a box has, and the numbers of each: x, y and perhaps a score. The default is the model's."""
    sigmas: tuple[Annotated[float, Range(gt=0)], ...] = ()
    """How far each point may be off, for OKS. The default is COCO's for 17 points, and else one over their number."""

    @property
    def extra_columns(self) -> int:
        return self.keypoints[0] * self.keypoints[1] if self.keypoints else 0

    def resolve_defaults(self, model: ModelInfo) -> Self:
        match self.keypoints or model.literal("kpt_shape"):
            case [int(count), (2 | 3) as width]:
                sigmas = self.sigmas or (_PERSON if count == len(_PERSON) else (1 / count,) * count)
            case _:
                raise InputError("it does not say how many points it has. Give them, as in `keypoints: [17, 3]`.")
        if len(sigmas) != count:
            raise InputError(f"`sigmas` has {len(sigmas)} numbers, and there are {count} points. Give one for each.")
        return replace(self, keypoints=(count, width), sigmas=sigmas).with_layout(model)

    def in_image(self, found: Boxes, sample: Sample) -> Boxes:
        found = super().in_image(found, sample)
        points = np.array(found.shapes, float).reshape(len(found), *self.keypoints or ())
        if PLACEMENTS in sample.extras:
            at = Placement(*sample.extra(PLACEMENTS))
            places = at.to_image(points[..., :2] * (sample.extra(INPUT_SIZES)[::-1] if self.normalized else 1))
            points[..., :2] = places.clip(0, (at.width, at.height)) if self.clip else places
        return replace(found, shapes=points)

    def format_shape(self, shape: Array) -> dict[str, Any]:
        return {"keypoints": shape.tolist()}

    def _similarity(self, gaps: Array, area: float, counted: Any) -> Array:
        """Return COCO's OKS for each row of points, given how far each is off in x and y."""
        errors = (gaps**2).sum(axis=-1) / (2 * np.array(self.sigmas)) ** 2 / (area + 1e-12) / 2
        return np.asarray(np.exp(-errors[:, counted if counted.any() else ~counted]).mean(axis=1))

    def against_truth(self, ranked: Boxes, truth: Truth) -> tuple[Array, Array] | None:
        points, likeness = np.asarray(ranked.shapes)[..., :2], np.zeros((len(ranked), len(truth.rows)))
        unmarked = np.zeros(len(truth.rows), bool)
        if not all("keypoints" in shape for shape in truth.shapes):
            return None
        for column, (shape, (corner, size, _)) in enumerate(
            zip(truth.shapes, truth.rows.reshape(-1, 3, 2), strict=True)
        ):
            if len(shape["keypoints"]) not in (2 * (count := len(self.sigmas)), 3 * count):
                raise InputError(f"a label has {len(shape['keypoints'])} numbers for the model's {count} key points.")
            true = np.reshape(shape["keypoints"], (count, -1))
            marked = true[:, 2] > 0 if true.shape[1] == 3 else true.any(axis=1) & (true >= 0).all(axis=1)
            unmarked[column] = not marked.any()
            # Points near a thing that has none marked are excused.
            wanted = true[:, :2] * truth.zoom if marked.any() else points.clip(corner - size, corner + 2 * size)
            area = shape["area"] * np.prod(truth.zoom) if "area" in shape else _FILLED * size.prod()
            likeness[:, column] = self._similarity(points - wanted, area, marked)
        return likeness, unmarked | truth.crowds

    def likeness(self, ours: Boxes, theirs: Boxes) -> float:
        got, wanted = np.asarray(ours.shapes), np.asarray(theirs.shapes)
        area = _FILLED * np.prod(theirs.corners[0, 2:] - theirs.corners[0, :2])
        placed = self._similarity((got - wanted)[..., :2], area, (wanted[0, :, 2:] >= _SEEN).all(axis=1))[0]
        return float(placed - np.abs(got - wanted)[..., 2:].sum() / got.shape[1])

    def distance(self, result: Boxes, reference: Boxes) -> float:
        return super().distance(result, reference) + shapes.distance(self, result, reference)
