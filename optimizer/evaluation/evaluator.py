"""Measures an engine against the reference. Outputs stream through, and what is kept of a sample is small."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from optimizer.core.tensors.comparison import distance
from optimizer.evaluation.columns import ColumnBuilder
from optimizer.evaluation.comparison import Comparer, Comparison, OutputRows
from optimizer.evaluation.deviations import Deviations
from optimizer.evaluation.evaluation import Corner, Evaluation
from optimizer.evaluation.functions import CustomMetric, CustomScores, Postprocess
from optimizer.evaluation.limits import GatedMetric
from optimizer.evaluation.output_layout import parts, spread
from optimizer.evaluation.reference import Expected, Outputs
from optimizer.evaluation.request import EvaluationRequest
from optimizer.evaluation.scoring import Found, Scorer
from optimizer.evaluation.variation import OutputStatistics, Variation
from optimizer.runtime import Array, Feed
from optimizer.runtime.preprocess import ANNOTATIONS, GROUPS, NAMES, TOKEN_MASK
from optimizer.runtime.tasks import Task


@dataclass(frozen=True)
class CornerOutputs:
    label: str
    wanted: Feed
    got: Feed
    extras: Feed


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def _non_finite(outputs: Outputs) -> dict[str, int]:
    return {name: int((~np.isfinite(value)).sum()) for name, value in outputs.items() if _is_float(value)}


def _has_nan(outputs: Outputs) -> bool:
    return any(_is_float(value) and np.isnan(value).any() for value in outputs.values())


def _collect(metric: GatedMetric, argument: Any, rows: OutputRows) -> Array | None:
    return metric.collect(rows, argument) if metric.collect else None


def _top_classes(evaluation: Evaluation, task: Task | None) -> Found | None:
    """Return each side's top classes. With labels, those that are right."""
    main = evaluation.comparisons.get(evaluation.class_output)
    if main is None or not evaluation.has_classes or not (main.fits_labels or (task and task.has_classes)):
        return None
    found = {}
    for name, side in (("engine", main.engine), ("reference", main.reference)):
        if (classes := side.right_classes if main.fits_labels else side.predictions) is None:
            return None
        found[name] = classes.astype(int).tolist()
    return found


class _OutputSet:
    """Of the model's outputs, or of `postprocess`'s: measures how the reference varies, then compares engines."""

    def __init__(self, sequences: Iterable[str]) -> None:
        self._sequences = set(sequences)
        self._statistics: dict[str, OutputStatistics] = defaultdict(OutputStatistics)
        self.variations: dict[str, Variation] = {}
        self.start(EvaluationRequest())

    def token_mask(self, name: str, array: Array, extras: Feed) -> Array | None:
        """Return which tokens of an output are not padding. None unless it has an axis of tokens."""
        real = extras.get(TOKEN_MASK)
        tokens = array.ndim > 2 or name in self._sequences
        return real if real is not None and tokens and array.shape[:2] == real.shape else None

    def add_reference(self, outputs: Outputs, batch: Expected) -> None:
        for name, value in outputs.items():
            if _is_float(value):
                array = np.atleast_1d(value)
                real = self.token_mask(name, array, batch.extras)
                for part in parts(array, batch.size):
                    self._statistics[name].add(array[part], None if real is None else real[part])

    def finish_reference(self, *, by_position: bool) -> None:
        self.variations = {name: each.finish(by_position=by_position) for name, each in self._statistics.items()}
        self._statistics.clear()

    def start(self, request: EvaluationRequest) -> None:
        self._leads = request.leads
        self._collectors = {name: partial(_collect, *asked) for name, asked in request.columns.items()}
        self.comparers: dict[str, Comparer | None] = {}
        self._non_finite = Counter[str]()

    def add(self, wanted: Outputs, got: Outputs, batch: Expected) -> None:
        for name, array in wanted.items():
            if name not in self.comparers:
                self.comparers[name] = Comparer(name, self.variations.get(name), self._collectors, leads=self._leads)
            comparer = self.comparers[name]
            if comparer and getattr(array, "shape", 0) == getattr(got.get(name), "shape", 1):
                comparer.add(array, got[name], batch.size, batch.labels, self.token_mask(name, array, batch.extras))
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
        request: EvaluationRequest,
        *,
        sequences: Iterable[str] = (),
        synthetic: bool = False,
    ) -> None:
        self._batches, self._request = batches, request
        self._postprocess = request.postprocess and Postprocess(request.postprocess)
        self._raw = _OutputSet(sequences)
        self._judged = _OutputSet(sequences) if self._postprocess else self._raw
        for batch in batches():
            self._raw.add_reference(batch.outputs, batch)
            if self._postprocess and not _has_nan(batch.outputs):
                self._judged.add_reference(self._postprocess(batch.outputs, batch), batch)
        for view in {self._raw, self._judged}:
            view.finish_reference(by_position=not synthetic)

    def evaluate(self, outputs: Iterable[Feed], corners: Iterable[CornerOutputs] = ()) -> Evaluation:
        """Compare an engine's `outputs`, batch by batch, with the reference's."""
        request, count = self._request, 0
        self._raw.start(EvaluationRequest())
        self._judged.start(request)
        custom = {limit.key: CustomMetric(limit) for limit in request.custom}
        labels: list[Array | None] = []
        extras: dict[str, ColumnBuilder] = defaultdict(ColumnBuilder)
        scorer: Scorer | None = None
        broken = False
        for batch, got in zip(self._batches(), outputs, strict=True):
            count += batch.size
            wanted: Outputs = batch.outputs
            judged: Outputs = got
            self._raw.add(wanted, got, batch)
            labels.append(batch.labels if batch.labels is None or batch.labels.size == batch.size else np.zeros(0))
            for name in batch.extras.keys() & {NAMES, GROUPS}:
                extras[name].add(batch.extras[name])
            # NaN fails the engine whatever else is measured, so tasks and users' functions need not cope with it.
            if broken := broken or self._raw.has_non_finite:
                continue
            if self._postprocess:
                wanted, judged = self._postprocess(wanted, batch), self._postprocess(got, batch)
                self._judged.add(wanted, judged, batch)
            for metric in custom.values():
                metric.add(batch, wanted, judged)
            if scorer is None and (task := request.scoring_task(wanted, annotated=ANNOTATIONS in batch.extras)):
                scorer = Scorer(task, by_convention=task is not request.task)
            if scorer:
                scorer.add(batch, wanted, judged)
        view = self._raw if broken else self._judged
        comparisons, non_finite = view.finish()
        raw = comparisons if view is self._raw else self._raw.finish()[0]
        scores: dict[str, CustomScores] = {} if broken else {key: metric.finish() for key, metric in custom.items()}
        single = np.concatenate([np.zeros(0, int) if part is None else part.reshape(-1) for part in labels])
        own = None if self._postprocess else request.task
        evaluation = Evaluation(
            count=count,
            outputs=list(view.comparers),
            comparisons=comparisons,
            non_finite=non_finite,
            labelled=labels[0] is not None,
            labels=single if len(single) == count else None,
            extras={name: column.finish() for name, column in extras.items()},
            corners=[found for corner in corners for found in self._corner(corner, raw)],
            custom=scores,
            scored=scorer.finish() if scorer and not broken else None,
            class_names=list(getattr(own, "labels", ())),
        )
        if broken or not (found := (scorer and scorer.found) or _top_classes(evaluation, own)):
            return evaluation
        engine, reference = (dict(Counter(map(evaluation.class_name, found[side]))) for side in ("engine", "reference"))
        return evaluation.model_copy(update={"found": engine, "reference_found": reference})

    def _corner(self, corner: CornerOutputs, seen: Mapping[str, Comparison]) -> Iterator[Corner]:
        for name, array in corner.got.items():
            # Where there is nothing to compare with, as for stored outputs, the engine need only be finite.
            expected, comparison = corner.wanted.get(name, array), seen.get(name)
            misshapen = comparison is None or expected.shape != array.shape
            real = self._raw.token_mask(name, array, corner.extras)
            if real is not None and not misshapen:
                kept = spread(real, array.ndim)
                expected, array = (np.where(kept, side, np.zeros_like(side)) for side in (expected, array))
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
        """Return the relative and the scaled error, against the corner's size or a typical sample's if more."""
        if name not in self._raw.variations:
            # A few decisions may all differ by chance, so one change is let pass.
            changed = max(int((wanted != got).sum()) - 1, 0) / wanted.size
            return changed, changed
        variation, sums = self._raw.variations[name], np.zeros(5)
        for part in parts(wanted, len(wanted)):
            finite = np.isfinite(wanted[part])
            a, b = wanted[part][finite].astype(np.float64), got[part][finite]
            deviations = Deviations.of(wanted[part], got[part], None if real is None else real[part], variation)
            scaled = deviations.scaled(variation, 1)
            sums += [((a - b) ** 2).sum(), a @ a, *(column[0] for column in scaled)]
        error, power, scaled_error, own, typical = sums
        usual = wanted.size * seen.powers.sum() / max(seen.values.sum(), 1)
        return math.sqrt(error / (max(power, usual) or 1)), math.sqrt(scaled_error / (max(own, typical) or 1))
