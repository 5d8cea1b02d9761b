"""How one output of an engine compares with the reference's. A few numbers are kept of each sample, and no output."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from optimizer.core.tensors.comparison import FAINT, SIGMOID_ERROR, on_sigmoid_grid
from optimizer.evaluation import decisions
from optimizer.evaluation.columns import ColumnBuilder
from optimizer.evaluation.decisions import ClassLabels, RareValues
from optimizer.evaluation.deviations import ChannelErrors, Deviations, ScoreShift, by_row, count_by_row
from optimizer.evaluation.output_layout import class_count, only, parts, spread
from optimizer.evaluation.variation import Variation
from optimizer.runtime import Array, Feed

Column = Annotated[NDArray[Any], PlainValidator(np.asarray), PlainSerializer(lambda array: array.tolist())]
# A mask has at least this many values in a sample that are not zero, and at most this share.
_LEAST_FOREGROUND, _MOST_FOREGROUND = 10, 1 / 3


class Measured(BaseModel):
    """Stored as JSON between a gate's `run` and its `judge`, and never published."""

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants", arbitrary_types_allowed=True)


class Worst(Measured):
    value: float
    # The channel or the value that it is of.
    where: str


class SideScores(Measured):
    """What is scored of the engine and of the reference alike."""

    # The share of a sample's labels that are the top class, or among the top five. NaN where all are ignored.
    top1: Column | None = None
    top5: Column | None = None
    # The top class, where a sample has just one.
    predictions: Column | None = None
    # With labels: the classes that each sample has right, at any of its positions, one sample after another.
    right_classes: Column | None = None
    leads: Column | None = None
    # What the metrics that were asked for have collected, by `GatedMetric.column`.
    collected: dict[str, Column] = {}


class Comparison(Measured):
    """Each column has an entry for each sample, or for each batch if the output has no batch axis."""

    discrete: bool
    non_finite: int
    # How many values count, the sums of squares of their errors and of the reference's, and the largest error.
    values: Column
    squared_errors: Column
    powers: Column
    largest_errors: Column
    cosines: Column
    agreements: Column
    divergences: Column
    engine: SideScores
    reference: SideScores
    # Why labels that are class numbers cannot be those of this output.
    label_problem: str | None = None

    # Of a float output: the three results of `Deviations.scaled`.
    scaled_errors: Column | None = None
    variations: Column | None = None
    typical_variations: Column | None = None
    worst_channel: Worst | None = None
    score_shift: Worst | None = None
    # Of class scores: the decisions that are no near tie, and how many of them the engine keeps.
    clear: Column | None = None
    kept: Column | None = None
    # The sum of `decisions.expected_drops`, and how many decisions that is a share of. In a map or a sequence those
    # are only as many as are not background, since IoU, F1 and word error rate give no credit for the rest.
    expected_drops: Column | None = None
    stakes: Column | None = None
    # See `decisions.over_vocabulary` and `decisions.are_quantities`.
    vocabulary: bool = False
    quantities: bool = False
    # Of a discrete output. The last two are how many values the reference has, and how many in a sample are not zero.
    rarest: Worst | None = None
    distinct: int = 0
    foreground: Column | None = None

    @property
    def fits_labels(self) -> bool:
        return self.engine.top1 is not None

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.squared_errors.sum() / (self.powers.sum() or 2 * len(self.powers)))

    @property
    def scaled_error(self) -> float:
        if self.scaled_errors is None or self.typical_variations is None:
            return self.relative_error
        return math.sqrt(self.scaled_errors.sum() / (self.typical_variations.sum() or 1))

    @property
    def is_mask(self) -> bool:
        """Whether it is discrete and mostly zero, with enough other values in a sample to judge each by itself."""
        if self.foreground is None:
            return False
        return bool(_LEAST_FOREGROUND <= self.foreground.mean() <= _MOST_FOREGROUND * self.values.mean())

    @property
    def sample_errors(self) -> Array:
        """Each sample's error over its own variation, or over a typical sample's if that is more."""
        if self.foreground is not None and self.is_mask:
            return np.asarray((1 - self.agreements) * self.values / np.maximum(self.foreground, self.foreground.mean()))
        if self.scaled_errors is None or self.variations is None or self.typical_variations is None:
            return np.asarray(1 - self.agreements)
        scales = np.maximum(self.variations, self.typical_variations)
        return np.asarray(np.sqrt(self.scaled_errors / np.where(scales > 0, scales, 1)))

    def of_reference(self) -> Self:
        """Return it as if the engine were the reference, for the score that a drop is measured from."""
        perfect = dict.fromkeys(("cosines", "agreements"), np.ones(len(self.values)))
        return self.model_copy(update=perfect | {"engine": self.reference, "kept": self.clear})


@dataclass(frozen=True)
class OutputRows:
    """Some samples of one output, of the engine or of the reference, with a row for each."""

    # Both are zero at padding.
    values: Array
    reference: Array
    # Its top classes, and those of the labels or else of the reference. Both are -1 where nothing counts.
    classes: Array | None = None
    expected: Array | None = None


Collectors = Mapping[str, Callable[[OutputRows], "Array | None"]]


class Comparer:
    """Takes one output batch by batch. `variation` is None for one that is not floating point."""

    def __init__(self, name: str, variation: Variation | None, collectors: Collectors, *, leads: bool) -> None:
        self._name, self._variation, self._collectors, self._leads = name, variation, collectors, leads
        self._columns: dict[str, ColumnBuilder] = defaultdict(ColumnBuilder)
        self._parts = 0
        self.non_finite = 0
        self._label_problem: str | None = None
        self._rare = RareValues()
        # Of the batch with the largest samples.
        self._shape: tuple[int, ...] = (0, 0)
        self._channels = ChannelErrors(variation) if variation else None
        self._shift = ScoreShift(variation) if variation else None

    def add(self, wanted: Array, got: Array, samples: int, labels: Array | None, real: Array | None) -> None:
        """Compare one batch. `real` is false at padding, and has the first two axes of the output."""
        wanted, got = np.atleast_1d(wanted, got)
        batched = len(wanted) == samples
        self._shape = max(self._shape, wanted.shape if batched else (1, *wanted.shape), key=lambda s: math.prod(s[1:]))
        for part in parts(wanted, samples):
            rows = len(wanted[part]) if batched else 1
            own_labels = labels if labels is None or len(labels) != samples else labels[part]
            own_real = None if real is None else real[part]
            with np.errstate(all="ignore"):
                found, a, b = self._distances(wanted[part], got[part], rows, own_real)
                decided, classes = self._decisions(wanted[part], got[part], rows, own_labels, own_real)
            found |= decided
            sides = {"reference": a, "engine": b}
            for (side, values), (key, collect) in product(sides.items(), self._collectors.items()):
                if (column := collect(OutputRows(values, a, *classes.get(side, ())))) is not None:
                    found[f"{side} {key}"] = column
            for name, column in found.items():
                self._columns[name].add(column)
            self._parts += 1

    def _distances(self, wanted: Array, got: Array, rows: int, real: Array | None) -> tuple[Feed, Array, Array]:
        """Return the columns of errors, and both sides as rows of the values that count."""
        counted = np.ones(wanted.shape, bool)
        if real is not None:
            counted &= spread(real, wanted.ndim)
        if wanted.dtype.kind not in "fiub":
            # Text is right or wrong.
            wanted, got = np.ones(wanted.shape), (wanted == got).astype(float)
        if not (np.isfinite(wanted).all() and np.isfinite(got).all()):
            self.non_finite += int((counted & (np.isnan(wanted) | (~np.isfinite(got) & (wanted != got)))).sum())
            # An infinity that the reference has too is no error.
            counted &= ~(np.isinf(wanted) & (wanted == got))
        a, b = (by_row(only(side, counted).astype(np.float64), rows) for side in (wanted, got))
        errors = np.abs(a - b)
        powers = np.einsum("ij,ij->i", a, a)
        norms = np.sqrt(powers) * np.sqrt(np.einsum("ij,ij->i", b, b))
        found = {
            "values": count_by_row(counted, rows),
            "squared_errors": np.einsum("ij,ij->i", errors, errors),
            "powers": powers,
            "largest_errors": errors.max(axis=1, initial=0),
            "cosines": np.where(norms == 0, ~errors.any(axis=1), np.einsum("ij,ij->i", a, b) / norms),
            "faint": (a.min(axis=1, initial=0) >= 0) & (a.max(axis=1, initial=0) < FAINT),
        }
        found["on_grid"] = np.array([f and on_sigmoid_grid(row) for f, row in zip(found["faint"], a, strict=True)])
        if self._variation and self._channels and self._shift:
            if found["on_grid"].all() and errors.max(initial=0) <= SIGMOID_ERROR:
                got = wanted
            deviations = Deviations.of(wanted, got, real, self._variation)
            if wanted.size:
                self._channels.add(deviations)
                self._shift.add(wanted, got, deviations.counted)
            names = ("scaled_errors", "variations", "typical_variations")
            found |= dict(zip(names, deviations.scaled(self._variation, rows), strict=True))
        return found, a, b

    def _decisions(
        self, wanted: Array, got: Array, rows: int, labels: Array | None, real: Array | None
    ) -> tuple[Feed, dict[str, list[Array]]]:
        """Return the columns of decisions, and if there are collectors, each side's `classes` and `expected`."""
        maps: dict[str, list[Array]] = {}
        if not wanted.size:
            return {"agreements": np.ones(rows), "divergences": np.zeros(rows)}, maps
        sides, scores = {"reference": wanted, "engine": got}, {}
        classes = class_count(wanted.shape) if self._variation else None
        if self._variation:
            for side, array in sides.items():
                # Padding along the class axis, as in the start and end of an answer, is no class to choose.
                if real is not None and array.ndim == 2:
                    array = np.where(real, array, 0 if self._variation.probabilities else -np.inf)
                scores[side] = decisions.log_probabilities(array, probabilities=self._variation.probabilities)
            sides = {side: found.argmax(axis=-1) for side, found in scores.items()}
        shape = sides["reference"].shape
        padded = real is not None and shape[:2] == real.shape
        counted = np.broadcast_to(spread(real, len(shape)) if real is not None and padded else True, shape)

        def mean(values: Array, where: Array = counted, empty: float = np.nan) -> Array:
            count = by_row(where, rows).sum(axis=1)
            return np.asarray(np.where(count, by_row(np.where(where, values, 0), rows).sum(axis=1) / count, empty))

        same = sides["reference"] == sides["engine"]
        found = {"agreements": mean(same, empty=1), "divergences": np.zeros(rows)}
        if same.size == rows:
            found |= {f"{side}.predictions": top.reshape(-1) for side, top in sides.items()}
        known = self._class_labels(labels, sides["reference"], classes)
        for side, top in sides.items():
            if known:
                ranks = known.ranks(scores[side]) if scores else np.where(known.numbers == top, 0, np.inf)
                found |= {f"{side}.top{k}": mean(ranks < k, counted & known.counted) for k in (1, 5)}
                right = zip(by_row(top, rows), by_row((ranks < 1) & counted & known.counted, rows), strict=True)
                found[f"{side}.right_classes"] = np.concatenate([np.unique(own[hit]) for own, hit in right]).astype(int)
            if self._collectors and top.dtype.kind in "iub":
                truth = known if known and top.ndim > 1 else ClassLabels(sides["reference"], counted)
                both = truth.counted & counted
                maps[side] = [by_row(np.where(both, each.astype(int), -1), rows) for each in (top, truth.numbers)]
        if not self._variation:
            self._rare.add(wanted[counted], got[counted])
            if wanted.dtype.kind in "iub":
                found["foreground"] = by_row(counted & (wanted != 0), rows).sum(axis=1)
            return found, maps
        p, q = scores["reference"], scores["engine"]
        probabilities = np.exp(p)
        found["divergences"] = mean(np.einsum("...k,...k", probabilities, only(p - q, p != -np.inf)), empty=0)
        margin = decisions.tie_margin(self._name, wanted.shape, self._variation, labelled=known is not None)
        if margin is not None or self._leads:
            before, after = decisions.leads(p, q)
            if self._leads:
                found |= {"reference.leads": before[counted], "engine.leads": after[counted]}
            if margin is not None:
                clear = counted & (before > margin)
                found |= {"clear": by_row(clear, rows).sum(axis=1), "kept": by_row(clear & same, rows).sum(axis=1)}
        if margin is not None and decisions.has_odds(self._name, self._variation):
            drops = only(decisions.expected_drops(probabilities, sides["engine"]), counted)
            found |= {"expected_drops": by_row(drops, rows).sum(axis=1), "stakes": count_by_row(counted, rows)}
            if same.size > rows:
                self._rare.add(sides["reference"][counted], sides["engine"][counted])
        return found, maps

    def _class_labels(self, labels: Array | None, predictions: Array, classes: int | None) -> ClassLabels | None:
        known = ClassLabels.of(labels, predictions, classes)
        if known is None or classes in (None, 1) or not known.counted.any():
            return known
        low, high = known.numbers[known.counted].min(), known.numbers[known.counted].max()
        if classes and (low < 0 or high >= classes):
            self._label_problem = f"labels run from {low} to {high}, and the model has classes 0 to {classes - 1}"
            return None
        return known

    def finish(self) -> Comparison:
        # A column that some batches lack says nothing of the data set.
        columns: dict[str, Any] = {
            name: column.finish()
            for name, column in self._columns.items()
            if column.batches == self._parts and not column.ragged
        }
        # Runtimes approximate a sigmoid to an absolute error, which is all there is where it is off everywhere.
        faint, on_grid = columns.pop("faint"), columns.pop("on_grid")
        forgiven = faint & (on_grid | ~faint.all()) & (columns["largest_errors"] <= SIGMOID_ERROR)
        columns["cosines"] = np.where(forgiven, 1, columns["cosines"])
        columns["squared_errors"] = np.where(forgiven, 0, columns["squared_errors"])
        if "stakes" in columns:
            columns["stakes"] = columns["stakes"] * self._rare.foreground

        def group(prefix: str) -> dict[str, Array]:
            return {name.removeprefix(prefix): columns.pop(name) for name in list(columns) if name.startswith(prefix)}

        def worst(found: tuple[float, str] | None) -> Worst | None:
            return found and Worst(value=found[0], where=found[1])

        variation = self._variation
        return Comparison(
            discrete=variation is None,
            non_finite=self.non_finite,
            engine=SideScores(**group("engine."), collected=group("engine ")),
            reference=SideScores(**group("reference."), collected=group("reference ")),
            label_problem=self._label_problem,
            worst_channel=worst(self._channels.worst() if self._channels else None),
            score_shift=worst(self._shift.worst() if self._shift else None),
            vocabulary=variation is not None and decisions.over_vocabulary(self._name, self._shape, variation),
            quantities=variation is not None and decisions.are_quantities(self._name, self._shape, variation),
            rarest=None if variation else worst(self._rare.worst()),
            distinct=self._rare.distinct,
            **columns,
        )
