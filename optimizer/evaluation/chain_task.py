"""What the gates make of the results of `stages`, which are `predict`'s own JSON."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from optimizer.runtime import Array, np, polygons
from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance, error_rates, f1_drop_limit, ratio
from optimizer.runtime.metrics.measures import Measure, Ratio
from optimizer.runtime.tasks import Names, Sample, Task
from optimizer.runtime.truth import Truth

RESULT = "result"


class Things(NamedTuple):
    """What a result or the labels hold for one image."""

    outlines: list[Array]
    texts: list[str | None]
    # For each, its class by each stage that gives one.
    classes: list[tuple[str | None, ...]]
    # The true ones that nobody could read, and the crowds.
    uncounted: Sequence[Array] = ()
    entries: Sequence[dict[str, Any]] = ()

    @classmethod
    def true(cls, annotations: dict[str, Any], size: Sequence[int]) -> Self:
        truth = Truth.read(annotations, size)
        outlines, counted = truth.outlines(), np.flatnonzero(~truth.crowds).tolist()
        names = (annotations["names"][row] or str(int(truth.rows[row, 4])) for row in counted)
        return cls(
            [outlines[row] for row in counted],
            [truth.shapes[row].get("text") for row in counted],
            [(name,) for name in names],
            [outlines[row] for row in np.flatnonzero(truth.crowds)],
        )


def outline_of(entry: dict[str, Any]) -> Array:
    return np.array(entry["polygon"], float) if "polygon" in entry else polygons.of_box(entry["box"])


def _counted(found: Things, wanted: Things) -> list[int]:
    """Return which of those found do not lie mostly in one that is not counted."""
    shared, own, _ = polygons.shared_areas(found.outlines, wanted.uncounted)
    return list(np.flatnonzero((shared <= own / 2).all(axis=1)).tolist())


def _blocks(found: Sequence[Array], wanted: Sequence[Array]) -> list[tuple[list[int], list[int]]]:
    """Return the lines of both sides that cover each other, so that a line may be split or joined at no cost."""
    shared, own, theirs = polygons.shared_areas(found, wanted)
    owners = np.arange(len(found) + len(wanted))
    for row, column in zip(*np.nonzero(shared > np.minimum(own, theirs) / 2), strict=True):
        owners[owners == owners[row]] = owners[len(found) + column]
    sides = owners[: len(found)], owners[len(found) :]
    return [
        (np.flatnonzero(sides[0] == each).tolist(), np.flatnonzero(sides[1] == each).tolist())
        for each in np.unique(owners)
    ]


def _joined(things: Things, rows: Sequence[int]) -> str:
    order = polygons.reading_order([things.outlines[row] for row in rows])
    return " ".join(things.texts[rows[each]] or "" for each in order)


def _read_errors(task: "Chain", found: Things, wanted: Things) -> tuple[int, ...] | None:
    """Return the wrong characters and all that are wanted, and the lines that are read exactly and all."""
    if None in wanted.texts and not wanted.entries:
        return None
    counted, totals = _counted(found, wanted), np.zeros(4, int)
    for ours, theirs in _blocks([found.outlines[row] for row in counted], wanted.outlines):
        got, true = _joined(found, [counted[row] for row in ours]), _joined(wanted, theirs)
        got, true = (text.casefold() if task.ignore_case else text for text in (got, true))
        edits, length = error_rates.count_edits(got, true, "characters", exact=True)
        totals += edits, length, len(theirs) * (not edits), len(theirs)
    return tuple(totals.tolist())


def _terms(column: int, stats: SampleStats) -> Measure | None:
    part, whole = stats.columns[column : column + 2]
    return Ratio(part, whole) if whole.any() else None


def _of_lines(metric: Metric) -> Metric:
    """Return a character error rate, as measured on the lines that the `reader` gives."""
    return replace(metric, per_sample=_read_errors, reduce=lambda stats: _terms(0, stats), setting="reader")


def _exact_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets one line change. A line is lost by any one character, so it is twice `cer`'s."""
    return {"max_drop": min(max(2 * allowed.drop, 1 / stats.columns[3].sum().item()), 1)}


def _same_classes(task: "Chain", found: Things, reference: Things) -> tuple[int, int]:
    pairs = polygons.pair_up(polygons.ious(found.outlines, reference.outlines))
    return sum(found.classes[row] == reference.classes[column] for row, column in pairs), len(pairs)


def _agreement_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    least = allowed.agreement if stats.task.labelled else allowed.decisions
    return {"min": min(least, 1 - 1 / max(stats.columns[1].sum().item(), 2))}


def _right_ones(task: "Chain", found: Things, truth: Things) -> tuple[list[str], int]:
    """Return the classes of those that have a true one's place and class, and how many count."""
    counted, stage = _counted(found, truth), task.classifiers.index(task.labelled or "")
    names = [found.classes[row][stage] or "" for row in counted]
    alike = [[name.casefold() == (true or "").casefold() for (true,) in truth.classes] for name in names]
    likeness = polygons.ious([found.outlines[row] for row in counted], truth.outlines)
    pairs = polygons.pair_up(likeness * np.reshape(alike, likeness.shape))
    return [names[row] for row, _ in pairs], sum(map(bool, names))


def _f1_terms(task: "Chain", found: Things, truth: Things) -> tuple[int, int]:
    right, count = _right_ones(task, found, truth)
    return 2 * len(right), count + len(truth.outlines)


class Chain(Task):
    name = "stages"
    has_classes = True
    metrics = (
        replace(_of_lines(error_rates.CER), needs="true lines with their texts"),
        Metric(
            "exact_match",
            "",
            _read_errors,
            lambda stats: _terms(2, stats),
            against="annotations",
            setting="reader",
            needs="true lines with their texts",
        ),
        _of_lines(error_rates.TRANSCRIPT_ERROR),
        Metric(
            "stage_f1",
            "F1 of the things that have a true one's place, and its class by the stage that is `labelled`.",
            _f1_terms,
            ratio,
            f1_drop_limit,
            against="annotations",
            setting="labelled",
            needs="true boxes, and a stage that is `labelled`",
        ),
        Metric(
            "stage_agreement",
            "Of the things that the reference finds too, the share that every later classifier gives the same class.",
            _same_classes,
            ratio,
            _agreement_limit,
            setting="classifiers",
            needs="a thing that both find",
        ),
    )

    # The later stage that reads text, those that give a class, and the one of those whose classes the data has.
    reader: str | None = None
    ignore_case: bool = False
    classifiers: Names = ()
    labelled: str | None = None

    def decode(self, sample: Sample) -> Things:
        entries = json.loads(sample.output(RESULT).item())
        classes = [
            tuple(entry[name][0]["label"] if entry[name] else None for name in self.classifiers) for entry in entries
        ]
        texts = [entry.get(self.reader) for entry in entries]
        return Things(list(map(outline_of, entries)), texts, classes, entries=entries)

    def format_result(self, result: Things) -> Sequence[dict[str, Any]]:
        return result.entries

    def read_label(self, sample: Sample) -> Things | None:
        true = sample.annotations
        return Things.true(true, true["own_size"]) if "rows" in true else None

    def found_classes(self, result: Things, label: Things | None) -> list[str] | None:
        if self.labelled and label:
            return _right_ones(self, result, label)[0]
        return [name for own in result.classes for name in own if name] if self.classifiers else None

    def distance(self, result: Things, reference: Things) -> float:
        """Return how many things are lost, new or of another class, plus how many characters differ."""
        same, paired = _same_classes(self, result, reference)
        edits = (self.reader and _read_errors(self, result, reference)) or (0,)
        return len(result.outlines) + len(reference.outlines) - paired - same + edits[0]
