"""text-detection: the lines of text in a DB map, which scores each pixel (Liao and others, 2020)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self

from optimizer.runtime import Array, InputError, np, packages, polygons
from optimizer.runtime.activations import sigmoid
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance
from optimizer.runtime.metrics.measures import Mean, Measure, Ratio
from optimizer.runtime.preprocess.decoders import PACKAGES
from optimizer.runtime.preprocess.images import INPUT_SIZES, PLACEMENTS, Placement, image_input
from optimizer.runtime.recognition.box_layouts import input_size
from optimizer.runtime.settings import Range
from optimizer.runtime.tasks import Certainty, Count, ModelInfo, Sample, Share, Task
from optimizer.runtime.truth import Truth

# A line that falls below `score` by less than this share of it still counts as found, against the reference.
_SLACK = 0.2
# In pixels: the thinnest core of a line in the map, and the thinnest line in the image.
_THINNEST_CORE, _THINNEST_LINE = 3, 4
# With fewer lines than this, the gates on tensors stay.
_ENOUGH_LINES = 30
# A line that is so many times as high as it is wide runs down the page.
_UPRIGHT = 1.5
# For a model that states none. They are RapidOCR's.
_USUAL: dict[str, Any] = {"pixel_threshold": 0.3, "score": 0.5, "unclip": 1.6, "dilate": True, "max_detections": 1000}


def _rectangle(points: Array) -> tuple[Array, float]:
    """Return the corners of the smallest rectangle about the points, and its short side."""
    import cv2

    found = cv2.minAreaRect(points.astype(np.float32))
    return polygons.clockwise(cv2.boxPoints(found)), min(found[1])


def _mean_inside(scores: Array, outline: Array) -> float:
    import cv2

    last = np.array(scores.shape[::-1]) - 1
    low, high = (end.clip(0, last).astype(int) for end in (np.floor(outline.min(axis=0)), np.ceil(outline.max(axis=0))))
    part = scores[low[1] : high[1] + 1, low[0] : high[0] + 1]
    return float(cv2.mean(part, cv2.fillPoly(np.zeros(part.shape, np.uint8), [(outline - low).astype(np.int32)], 1))[0])


def _grown(core: Array, ratio: float) -> Array:
    """Return whole points of the rounded outline that the model was taught to shrink to this core."""
    reach = ratio * polygons.area(core) / np.linalg.norm(core - np.roll(core, 1, axis=0), axis=1).sum()
    corners = np.trunc(core)
    across, down = (np.roll(corners, -1, axis=0) - corners).T
    after = np.arctan2(-across, down)
    before = np.roll(after, 1)
    angles = before[:, None] + ((after - before) % (2 * np.pi))[:, None] * np.linspace(0, 1, 7)
    points = corners[:, None] + reach * np.stack([np.cos(angles), np.sin(angles)], axis=2)
    return np.asarray(np.floor(points + 0.5)).reshape(-1, 2)


def _outlines(lines: Boxes) -> Array:
    return np.asarray(lines.shapes)


def _against_truth(task: "TextDetection", found: Boxes, truth: Truth) -> tuple[int, ...]:
    """Return the counts of `_share`. As in ICDAR 2015, a line that lies mostly in an unreadable one does not count."""
    likeness = polygons.ious(_outlines(found.above(task.threshold)), truth.outlines(), truth.crowds)
    counted = likeness[(likeness[:, truth.crowds] <= 0.5).all(axis=1)][:, ~truth.crowds]
    hits = len(polygons.pair_up(counted))
    return hits, counted.shape[1], hits, len(counted)


def _against_reference(task: "TextDetection", found: Boxes, reference: Boxes) -> list[int]:
    counts = []
    for wanted, offered in ((reference, found), (found, reference)):
        likeness = polygons.ious(_outlines(wanted.above(task.threshold)), _outlines(offered))
        counts += [len(polygons.pair_up(likeness)), len(likeness)]
    return counts


def _share(column: int, stats: SampleStats) -> Measure | None:
    """Each page has four counts: of the wanted lines that are found and of all, and so of the given lines."""
    part, whole = stats.columns[column : column + 2]
    return Ratio(part, whole) if whole.any() else Mean(np.ones(len(whole))) if stats.columns.any() else None


def _line_count(stats: SampleStats) -> int:
    return int(stats.columns[1].sum())


def _drop_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets one line change."""
    return {"max_drop": max(allowed.drop, 1 / max(min(_line_count(stats), stats.columns[3].sum()), 10))}


def _kept_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    return {"min": min(allowed.recall, 1 - 1 / max(_line_count(stats), 2))}


def _finds_text(model: ModelInfo, output: str) -> bool:
    """Whether the map lights up on a made-up page's letters, and not on the plain shapes of the same ink below them."""
    from PIL import Image, ImageDraw, ImageFont

    height, width = input_size(model) or (256, 320)
    tensor, page = model.inputs[0], Image.new("L", (width, height), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(max(height // 12, 12))
    pen.multiline_text(
        (width // 16, height // 16), "Total amount due 1984\nThank you very much", "black", font, spacing=height // 10
    )
    pen.ellipse((width * 0.3, height * 0.6, width * 0.7, height * 0.95), "black")
    pixels = np.tile(np.asarray(page) / 127.5 - 1, (1, 3, 1, 1)).astype(tensor.dtype)
    found = model.run({tensor.name: pixels}).get(output) if tensor.admits(pixels.shape) else None
    if found is None or found.shape[-2:] != (height, width):
        return False
    letters, shapes = np.array_split(found.reshape(height, width) > 0.5, 2)
    return bool(0.03 < letters.mean() < 0.5 and shapes.mean() < letters.mean() / 2)


def _maps(model: ModelInfo) -> list[str]:
    return [
        t.name for t in model.outputs if len(shape := model.shape(t.name)) == 4 and shape[1] == 1 and "float" in t.dtype
    ]


_labelled = partial(
    Metric, per_sample=_against_truth, default=_drop_limit, against="annotations", needs="true polygons"
)
_compared = partial(
    Metric,
    per_sample=_against_reference,
    default=_kept_limit,
    needs="a line that reaches `score`. Check the preprocessing",
)


class TextDetection(Task):
    name = "text-detection"
    annotations = ("rows",)
    packages = PACKAGES["opencv"]
    takes_pages = True
    metrics = (
        _labelled(
            "text_recall", "The share of the true lines that are found, at an IoU of 0.5.", reduce=partial(_share, 0)
        ),
        _labelled("text_precision", "The share of the lines found that are true ones.", reduce=partial(_share, 2)),
        _compared(
            "polygon_recall",
            "The share of the reference's lines that the engine has too.",
            reduce=partial(_share, 0),
            skip_tensor_gates=lambda stats: [stats.task.output] * (_line_count(stats) >= _ENOUGH_LINES),
        ),
        _compared(
            "polygon_precision",
            "The share of the engine's lines that the reference has too.",
            reduce=partial(_share, 2),
        ),
    )

    output: str | None = None
    """The output that holds the map. The default is the first that can."""
    logits: bool | None = None
    """The map needs a sigmoid. The default is to find out by running the model."""
    pixel_threshold: Share | None = None
    """A pixel above this is text. This and the next five default to the model's `inference.yml`, and else to 0.3."""
    score: Share | None = None
    """The least mean score of a line's pixels, or else 0.5."""
    unclip: Annotated[float, Range(ge=0)] | None = None
    """A line grows by this times its area over its perimeter, or else 1.6."""
    dilate: bool | None = None
    """Widen the pixels of text by one before lines are traced, or else true."""
    scored_by: Literal["box", "outline"] | None = None
    """Which of a line's pixels give its score, or else `box`."""
    max_detections: Count | None = None
    """The most patches of text that are looked at in an image, or else 1000."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if model.items != "images" or len(model.outputs) != 1 or not _maps(model) or "mask" in model.annotations:
            return Certainty.NO
        if model.architecture or "task" in model.metadata or not image_input(model.inputs):
            return Certainty.NO
        stated = model.paddle_postprocess.get("name") == "DBPostProcess" or "rows" in model.annotations
        return Certainty.SURE if stated or _finds_text(model, _maps(model)[0]) else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        packages.require(self.packages, f"the task {self.name}")
        if not (maps := [name for name in _maps(model) if self.output in (None, name)]):
            raise InputError("no output is a map of one score a pixel, as `[batch, 1, height, width]`.")
        if model.paddle_postprocess.get("box_type", "quad") != "quad":
            raise InputError(
                "inference.yml asks for curved outlines with `box_type`, and lines have four corners here."
            )
        trial = model.trial.get(maps[0], np.zeros(1))
        usual: dict[str, Any] = _USUAL | {"output": maps[0], "logits": bool(trial.min() < -1e-3 or trial.max() > 1.001)}
        return replace(self, **{key: value for key, value in usual.items() if getattr(self, key) is None})

    def preprocessing_defaults(self, model: ModelInfo) -> dict[str, Any]:
        sizes = {"min_side": 736, "max_side": 2000, "multiple_of": 32, "rounding": "down", "pad_strips": True}
        values = {"antialias": False, "color": "bgr", "mean": 0.5, "std": 0.5, "transparency": "contrast"}
        return values if input_size(model) else sizes | values

    @property
    def threshold(self) -> float:
        return self.score or 0

    def _lines(self, scores: Array) -> list[tuple[Array, float]]:
        """Return each line's corners in the map, and its score."""
        import cv2

        text = (scores > (self.pixel_threshold or 0)).astype(np.uint8)
        text = cv2.dilate(text, np.ones((2, 2), np.uint8)).astype(np.uint8, copy=False) if self.dilate else text
        found = []
        for outline in cv2.findContours(text, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0][: self.max_detections]:
            core, thickness = _rectangle(outline := outline.reshape(-1, 2))
            if thickness >= _THINNEST_CORE:
                score = _mean_inside(scores, outline if self.scored_by == "outline" else core)
                corners, thickness = _rectangle(_grown(core, self.unclip or 0))
                if score >= (1 - _SLACK) * self.threshold and thickness >= _THINNEST_CORE + 2:
                    found.append((corners, score))
        return found

    def decode(self, sample: Sample) -> Boxes:
        """Return lines a little below the threshold too, with whole corners in the image's own pixels."""
        scores = sample.output(self.output or "")[0].astype(np.float32, copy=False)
        lines = self._lines(sigmoid(scores) if self.logits else scores)
        corners = np.reshape([corners for corners, _ in lines], (-1, 4, 2))
        if PLACEMENTS in sample.extras:
            at = Placement(*sample.extra(PLACEMENTS))
            corners = at.to_image(corners * (sample.extra(INPUT_SIZES) / scores.shape)[::-1])
            corners = corners.round().clip(0, (at.width - 1, at.height - 1))
        sides = np.linalg.norm(corners[:, [1, 3]] - corners[:, :1], axis=2)
        found = Boxes(polygons.bounds(corners), np.array([score for _, score in lines]), np.zeros(len(lines)), corners)
        return found[(sides >= _THINNEST_LINE).all(axis=1)]

    def format_result(self, result: Boxes) -> list[dict[str, Any]]:
        shown = result.above(self.threshold)
        order = polygons.reading_order(outlines := _outlines(shown))
        return [{"polygon": outlines[line].astype(int), "score": shown.scores[line]} for line in order]

    def cut_out(self, pixels: Array, entry: Mapping[str, Any]) -> Array:
        """Return the line as a rectangle. One that runs down the page is laid on its side."""
        import cv2

        width, height = polygons.sides(corners := np.array(entry["polygon"], np.float32))
        warp = cv2.getPerspectiveTransform(corners, polygons.of_box((0, 0, width, height)).astype(np.float32))
        line = cv2.warpPerspective(
            pixels, warp, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        return np.rot90(line) if height >= _UPRIGHT * width else line

    def read_label(self, sample: Sample) -> Truth | None:
        true = sample.annotations
        return Truth.read(true, sample.extra(PLACEMENTS)[:2]) if "rows" in true else None

    def distance(self, result: Boxes, reference: Boxes) -> float:
        """Return how many lines are lost or new, plus how far the others are from overlapping wholly."""
        likeness = polygons.ious(*(_outlines(side.above(self.threshold)) for side in (result, reference)))
        pairs = [likeness[pair] for pair in polygons.pair_up(likeness)]
        return round(float(sum(likeness.shape) - len(pairs) - sum(pairs)), 6)
