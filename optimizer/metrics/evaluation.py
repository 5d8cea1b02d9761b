"""Everything measured of one engine on one data set. Outputs stream through, and what is kept of a sample is small."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import Field

from optimizer.data.base import GROUPS, NAMES, TRUTH
from optimizer.data.preprocessing import FRAMES
from optimizer.metrics import boxes, detection
from optimizer.metrics.comparison import Column, Comparer, Comparison, Measured
from optimizer.metrics.errors import Deviations
from optimizer.metrics.functions import CustomMetric, CustomScores, Postprocess, by_sample
from optimizer.metrics.reference import REAL, Expected, Outputs
from optimizer.metrics.request import Extras, Request
from optimizer.metrics.scoring import Scored, Scoring
from optimizer.metrics.task import Score, Task
from optimizer.metrics.values import parts, spread
from optimizer.metrics.variation import Survey, Variation
from optimizer.tensors.arrays import Array, Feed
from optimizer.tensors.comparison import distance


@dataclass(frozen=True)
class CornerOutputs:
    label: str
    wanted: Feed
    got: Feed
    extras: Feed


class Corner(Measured):
    """One output at one corner of a profile."""

    label: str
    output: str
    # The error over the output's norm and over its variation. Both are infinite if it is not finite.
    relative: float
    scaled: float
    # The same two for the worst real sample.
    worst_relative: float
    worst_scaled: float
    # It has another shape than the reference's, here or on the data.
    misshapen: bool


class Evaluation(Measured):
    count: int
    # The outputs that metrics judge, which are those of `postprocess` if there is one.
    outputs: list[str]
    # Of those that have the reference's shape in every batch.
    comparisons: dict[str, Comparison]
    # How many values of each output are NaN or infinite, where any are.
    non_finite: dict[str, int]
    labelled: bool
    # Each sample's label, where it has just one, and what else the data says of it.
    labels: Column | None
    extras: dict[str, Column]
    # Each image's `detection.tally`, where the boxes are not the task's.
    boxes: list[dict[str, Column]] | None = None
    reference_boxes: list[dict[str, Column]] | None = None
    corners: list[Corner] = []
    # What the task made of the outputs.
    scored: Scored | None = None
    # By `Custom.key`. Their functions run each time, so these are not stored.
    custom: dict[str, Any] = Field({}, exclude=True)

    @property
    def odd(self) -> list[str]:
        """The outputs that cannot be compared value by value."""
        return [name for name in self.outputs if name not in self.comparisons]

    @cached_property
    def class_output(self) -> str:
        """The first output that the labels fit, or else that they are of the right form for, or else the first."""
        fitting = [name for name, found in self.comparisons.items() if found.fits_labels]
        fitting += [name for name, found in self.comparisons.items() if found.label_problem]
        return next(iter(fitting), self.outputs[0])

    def of_reference(self) -> Evaluation:
        """As if the engine were the reference, for the score that a drop is measured from."""
        comparisons = {name: found.of_reference() for name, found in self.comparisons.items()}
        custom = {key: replace(s, engine=s.reference) for key, s in self.custom.items() if s.reference is not None}
        scored = self.scored and self.scored.of_reference()
        return self.model_copy(
            update={"comparisons": comparisons, "boxes": self.reference_boxes, "custom": custom, "scored": scored}
        )

    def for_task(self, task: Task | None) -> Evaluation:
        """After it is read from its file."""
        return self.model_copy(update={"scored": self.scored and self.scored.model_copy(update={"task": task})})

    @property
    def has_classes(self) -> bool:
        return self.scored is None or self.scored.task.has_classes

    def task_score(self, name: str) -> Score | None:
        return self.scored.task.scores.get(name) if self.scored else None


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _non_finite(outputs: Outputs) -> dict[str, int]:
    return {name: int((~np.isfinite(value)).sum()) for name, value in outputs.items() if _is_float(value)}


def _has_nan(outputs: Outputs) -> bool:
    return any(_is_float(value) and np.isnan(value).any() for value in outputs.values())


def _boxes(wanted: Outputs, got: Outputs, batch: Expected) -> Iterator[tuple[boxes.Boxes, boxes.Boxes, Array | None]]:
    """Each image's: the reference's, the engine's and the true ones."""
    frames = batch.extras.get(FRAMES, np.ones((batch.size, 2)))
    before, after = (map(boxes.from_named, by_sample(side, batch.size), frames) for side in (wanted, got))
    truths: list[Array | None] = [
        np.array([row[:6] for row in json.loads(text)]) for text in batch.extras.get(TRUTH, ())
    ]
    return zip(before, after, truths or [None] * batch.size, strict=True)


class _View:
    """The model's own outputs, or those of `postprocess`. It surveys the reference, and then compares engines."""

    def __init__(self, sequences: Iterable[str]) -> None:
        self._sequences = set(sequences)
        self._surveys: dict[str, Survey] = defaultdict(Survey)
        self.variations: dict[str, Variation] = {}
        self.start(Extras())

    def real(self, name: str, array: Array, extras: Feed) -> Array | None:
        """Which tokens of an output are not padding. None unless it has an axis of tokens."""
        real = extras.get(REAL)
        tokens = array.ndim > 2 or name in self._sequences
        return real if real is not None and tokens and array.shape[:2] == real.shape else None

    def survey(self, outputs: Outputs, batch: Expected) -> None:
        for name, value in outputs.items():
            if _is_float(value):
                array = np.atleast_1d(value)
                real = self.real(name, array, batch.extras)
                for part in parts(array, batch.size):
                    self._surveys[name].add(array[part], None if real is None else real[part])

    def end_survey(self, *, by_position: bool) -> None:
        self.variations = {name: survey.finish(by_position=by_position) for name, survey in self._surveys.items()}
        self._surveys.clear()

    def start(self, extras: Extras) -> None:
        self._extras = extras
        self.comparers: dict[str, Comparer | None] = {}
        self._non_finite = Counter[str]()

    def add(self, wanted: Outputs, got: Outputs, batch: Expected) -> None:
        for name, array in wanted.items():
            if name not in self.comparers:
                self.comparers[name] = Comparer(name, self.variations.get(name), self._extras)
            comparer = self.comparers[name]
            if comparer and getattr(array, "shape", 0) == getattr(got.get(name), "shape", 1):
                comparer.add(array, got[name], batch.size, batch.labels, self.real(name, array, batch.extras))
                continue
            if comparer:
                self._non_finite[name] += comparer.non_finite
            self.comparers[name] = None
            self._non_finite.update(_non_finite({name: got.get(name)}))

    @property
    def has_non_finite(self) -> bool:
        return self._non_finite.total() > 0 or any(each and each.non_finite for each in self.comparers.values())

    def finish(self) -> tuple[dict[str, Comparison], dict[str, int]]:
        found = {name: comparer.finish() for name, comparer in self.comparers.items() if comparer}
        return found, dict(self._non_finite + Counter({name: each.non_finite for name, each in found.items()}))


class Evaluator:
    """Reads the reference once to learn how its outputs vary, and once more beside each engine's outputs.

    `sequences` names outputs of two axes that have a value for each token. `synthetic` says that the data is noise.
    """

    def __init__(
        self,
        batches: Callable[[], Iterable[Expected]],
        request: Request,
        *,
        sequences: Iterable[str] = (),
        synthetic: bool = False,
    ) -> None:
        self._batches, self._request = batches, request
        self._postprocess = request.postprocess and Postprocess(request.postprocess)
        self._raw = _View(sequences)
        self._judged = _View(sequences) if self._postprocess else self._raw
        for batch in batches():
            self._raw.survey(batch.outputs, batch)
            if self._postprocess and not _has_nan(batch.outputs):
                self._judged.survey(self._postprocess(batch.outputs, batch), batch)
        for view in {self._raw, self._judged}:
            view.end_survey(by_position=not synthetic)

    def evaluate(self, outputs: Iterable[Feed], corners: Iterable[CornerOutputs] = ()) -> Evaluation:
        """`outputs` are an engine's, batch by batch."""
        request, count = self._request, 0
        self._raw.start(Extras())
        self._judged.start(request.extras)
        custom = {limit.key: CustomMetric(limit) for limit in request.metrics.custom} if request.metrics else {}
        labels: list[Array | None] = []
        extras: dict[str, list[Array]] = defaultdict(list)
        tallies: dict[str, list[detection.Tally]] = defaultdict(list)
        scoring = request.scored_by and Scoring(request.scored_by)
        task_has_boxes = request.scored_by is not None and "map" in request.scored_by.scores
        broken = False
        for batch, got in zip(self._batches(), outputs, strict=True):
            count += batch.size
            wanted: Outputs = batch.outputs
            judged: Outputs = got
            self._raw.add(wanted, got, batch)
            labels.append(batch.labels if batch.labels is None or batch.labels.size == batch.size else np.zeros(0))
            for name in batch.extras.keys() & {NAMES, GROUPS}:
                extras[name].append(batch.extras[name])
            # NaN fails the engine whatever else is measured, so tasks and users' functions need not cope with it.
            if (request.functions or scoring) and (broken := broken or self._raw.has_non_finite):
                continue
            if self._postprocess:
                wanted, judged = self._postprocess(wanted, batch), self._postprocess(got, batch)
                self._judged.add(wanted, judged, batch)
            for metric in custom.values():
                metric.add(batch, wanted, judged)
            if scoring:
                scoring.add(batch, got)
            if not task_has_boxes and (request.boxes or (TRUTH in batch.extras and boxes.readable(wanted))):
                for before, after, truth in _boxes(wanted, judged, batch):
                    tallies["reference_boxes"].append(detection.tally(before, before, truth))
                    tallies["boxes"].append(detection.tally(after, before, truth))
        view = self._raw if broken else self._judged
        comparisons, non_finite = view.finish()
        raw = comparisons if view is self._raw else self._raw.finish()[0]
        scores: dict[str, CustomScores] = {} if broken else {key: metric.finish() for key, metric in custom.items()}
        single = np.concatenate([np.zeros(0, int) if part is None else part.reshape(-1) for part in labels])
        return Evaluation(
            count=count,
            outputs=list(view.comparers),
            comparisons=comparisons,
            non_finite=non_finite,
            labelled=labels[0] is not None,
            labels=single if len(single) == count else None,
            extras={name: np.concatenate(pieces) for name, pieces in extras.items()},
            corners=[found for corner in corners for found in self._corner(corner, raw)],
            custom=scores,
            scored=scoring.finish() if scoring and not broken else None,
            **tallies,
        )

    def _corner(self, corner: CornerOutputs, seen: Mapping[str, Comparison]) -> Iterator[Corner]:
        for name, array in corner.got.items():
            # Where there is nothing to compare with, as for stored outputs, the engine need only be finite.
            expected, comparison = corner.wanted.get(name, array), seen.get(name)
            misshapen = comparison is None or expected.shape != array.shape
            real = self._raw.real(name, array, corner.extras)
            if real is not None and not misshapen:
                expected, array = (
                    np.where(spread(real, array.ndim), side, np.zeros_like(side)) for side in (expected, array)
                )
            relative = scaled = distance({name: array if misshapen else expected}, {name: array})
            worst_relative = worst_scaled = 0.0
            if comparison and not misshapen and 0 < relative < math.inf:
                relative, scaled = self._corner_errors(name, *np.atleast_1d(expected, array), real, comparison)
            if comparison:
                worst_relative = math.sqrt(comparison.squared_errors.max() / (comparison.powers.mean() or 1))
                worst_scaled = float(comparison.sample_errors.max())
            yield Corner(
                label=corner.label,
                output=name,
                relative=relative,
                scaled=scaled,
                worst_relative=worst_relative,
                worst_scaled=worst_scaled,
                misshapen=misshapen,
            )

    def _corner_errors(
        self, name: str, wanted: Array, got: Array, real: Array | None, seen: Comparison
    ) -> tuple[float, float]:
        """Against the corner's own size or a typical sample's, whichever is more: one value may be near zero."""
        if name not in self._raw.variations:
            # A few decisions may all differ by chance, so one change is let pass.
            changed = max(int((wanted != got).sum()) - 1, 0) / wanted.size
            return changed, changed
        variation, sums = self._raw.variations[name], np.zeros(5)
        for part in parts(wanted, len(wanted)):
            finite = np.isfinite(wanted[part])
            a, b = wanted[part][finite].astype(np.float64), got[part][finite]
            scaled = Deviations.of(wanted[part], got[part], None if real is None else real[part], variation).scaled(
                variation, 1
            )
            sums += [((a - b) ** 2).sum(), a @ a, *(column[0] for column in scaled)]
        error, power, scaled_error, own, typical = sums
        usual = wanted.size * seen.powers.sum() / max(seen.values.sum(), 1)
        return math.sqrt(error / (max(power, usual) or 1)), math.sqrt(scaled_error / (max(own, typical) or 1))
