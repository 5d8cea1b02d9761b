"""The metrics of an engine's tensors, which every model has whatever its task, and their default limits."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from optimizer.evaluation.estimates import Maximum, Single, Tail
from optimizer.evaluation.limits import Closeness, Custom, GatedMetric
from optimizer.evaluation.verdicts import ADVICE, Gate, finite, passing
from optimizer.runtime import Array, InputError, np
from optimizer.runtime.metrics import Thresholds, Tolerance
from optimizer.runtime.metrics.masks import class_overlaps
from optimizer.runtime.metrics.measures import Mean, Measure, NanMean, Pooled, Ratio

if TYPE_CHECKING:
    from optimizer.evaluation.comparison import Comparison, OutputRows, Worst

# An error of this share of its deviation costs a regression 3 points of R².
_QUANTITY_ERROR = 0.17
# Whatever the labels are, an engine that agrees this often loses no more than 3 points of accuracy.
_BLIND_AGREEMENT = 0.97
# In a search, the gate's own sampling error is allowed for as if it read this many samples.
GATE_SAMPLES = 1000
# The largest error over unseen samples is taken to be this much larger.
EXTREME_MARGIN = 1.25
# By `scaled_error`: an engine this close has only met a strict threshold.
CLOSE = 0.1


@dataclass(frozen=True)
class OutputStats:
    """What a metric of tensors reads of one output."""

    found: Comparison
    # Whether the data has labels, and each sample's where it has just one.
    labelled: bool
    labels: Array | None
    # Whether the labels are this output's classes, and whether no output has scores that could show a near tie.
    classified: bool
    all_discrete: bool
    # The limit that is judged, and the name of the column that its metric collected.
    limit: Any = None
    column: str = ""

    @property
    def collected(self) -> Array | None:
        return self.found.engine.collected.get(self.column)


def _hits(rank: str, stats: OutputStats) -> Measure:
    if stats.found.label_problem:
        raise InputError(f"{stats.found.label_problem}. Correct the labels, or mark those to ignore with -100.")
    if (column := getattr(stats.found.engine, rank)) is None or np.isnan(column).all():
        problem = "the labels are not one class number a prediction" if column is None else "every label is ignored"
        raise InputError(
            f"{rank} cannot be measured: {problem if stats.labelled else 'the data has no labels'}. "
            "Give the data set integer labels, or use `agreement`."
        )
    return NanMean(column, decisions=True)


def _flip_rate(comparison: Comparison) -> float:
    """Return a cautious share of predictions that will change, two standard errors above the estimate.

    Counting flips is too coarse: 1.5% of 256 samples is four. So the closest fifth of the decisions is taken to be
    spread evenly, and each is paired with every observed change in a lead.
    """
    before, after = comparison.reference.leads, comparison.engine.leads
    if before is None or after is None or not len(before):
        return 0.0
    order, close = np.argsort(before), max(len(before) // 5, 1)
    losses = np.sort((before - after)[order[: max(len(order) // 2, 1)]])
    reach = before[order[close - 1]]
    among_close = np.clip(losses / reach, 0, 1).mean() if reach > 0 else 1.0
    among_rest = 1 - np.searchsorted(losses, before[order[close:]]) / len(losses)
    rate = float(among_close * close + among_rest.sum()) / len(before)
    return rate + 2 * math.sqrt(rate**2 / close + rate / max(len(before), GATE_SAMPLES))


def _unseen_top1(stats: OutputStats, value: float, reference: Callable[[], float]) -> float | None:
    """Estimate top-1 on other data. A flip gains or loses a point, so the drop varies as the flips' root."""
    flips, count = _flip_rate(stats.found), len(stats.found.agreements)
    return None if stats.found.discrete else min(value, max(reference() - flips, value - math.sqrt(flips / count)))


def _unseen_agreement(stats: OutputStats, value: float, reference: object) -> float | None:
    return None if stats.found.discrete else min(value, 1 - _flip_rate(stats.found))


def _agreement_limit(stats: OutputStats, allowed: Tolerance) -> Thresholds | None:
    """Return a limit that is strict where no label and no score tells a near tie from damage."""
    if stats.all_discrete and not stats.classified:
        return {"min": max(allowed.agreement, min(_BLIND_AGREEMENT, 1 - 1 / max(int(stats.found.values.sum()), 1)))}
    return {"min": allowed.agreement} if stats.classified or stats.found.discrete else None


def _decisions(stats: OutputStats) -> Measure | None:
    clear, kept = stats.found.clear, stats.found.kept
    if clear is None or kept is None or not clear.any():
        return None
    return NanMean(np.where(clear > 0, kept / np.maximum(clear, 1), np.nan), decisions=True)


def _decisions_limit(stats: OutputStats, allowed: Tolerance) -> Thresholds | None:
    """Return a limit that lets one decision change."""
    clear = stats.found.clear
    return {"min": min(allowed.decisions, 1 - 1 / int(clear.sum()))} if clear is not None and clear.any() else None


def _expected_drop(stats: OutputStats) -> Measure | None:
    drops, stakes = stats.found.expected_drops, stats.found.stakes
    return None if drops is None or stakes is None else Ratio(drops, stakes)


def _expected_drop_limit(stats: OutputStats, allowed: Tolerance) -> Thresholds | None:
    stakes = stats.found.stakes
    return {"max": max(allowed.expected_drop, 1 / float(stakes.sum()))} if stakes is not None and stakes.any() else None


def _single(found: Worst | None, otherwise: float) -> Measure:
    return Single(found.value, found.where) if found else Single(otherwise, "")


def _rare_values_limit(stats: OutputStats, allowed: Tolerance) -> Thresholds | None:
    """Return a limit that is looser for the worst of many values than for the worse of two."""
    least = allowed.rare_values if stats.found.distinct > 2 else allowed.agreement
    return {"min": least} if stats.found.discrete else None


def _cosine_limit(stats: OutputStats, allowed: Tolerance) -> Thresholds | None:
    """Return no limit for one number a sample, whose cosine is only whether the signs agree."""
    return {"min": allowed.cosine} if not stats.found.discrete and stats.found.values.max() > 1 else None


def _relative_error(stats: OutputStats) -> Measure:
    powers = stats.found.powers
    return Ratio(stats.found.squared_errors, powers if powers.any() else np.ones_like(powers), 0.5)


def _scaled_error(stats: OutputStats) -> Measure:
    errors, variations = stats.found.scaled_errors, stats.found.typical_variations
    if errors is None or variations is None or not variations.any():
        return _relative_error(stats)
    return Ratio(errors, variations, 0.5)


def _channel_error_limit(stats: OutputStats, allowed: Tolerance) -> Thresholds | None:
    most = _QUANTITY_ERROR if stats.found.quantities and not stats.classified else math.inf
    return None if stats.found.discrete else {"max": min(allowed.channel_error, most)}


def _needed_atols(rows: OutputRows, rtol: float) -> Array:
    """Return the least `atol` at which `numpy.allclose` holds: at `rtol`, and at the tighter one of a search."""
    errors, sizes = np.abs(rows.values - rows.reference), np.abs(rows.reference)
    return np.column_stack([(errors - each * sizes).max(axis=1, initial=0) for each in (rtol, rtol / EXTREME_MARGIN)])


def _are_close(stats: OutputStats, *, tighter: bool = False) -> Array:
    needed = stats.found.engine.collected[stats.column][:, int(tighter)]
    return np.asarray(needed <= stats.limit.atol / (EXTREME_MARGIN if tighter else 1))


def _all_close_gate(gate: Gate, stats: OutputStats) -> Gate:
    limit, needed = stats.limit, float(stats.found.engine.collected[stats.column][:, 0].max())
    failure = f"{gate.name} holds for {gate.value:.1%} of the samples at rtol {limit.rtol:g}, atol {limit.atol:g}."
    details = {key: value for key, value in gate.details.items() if key != ADVICE}
    details |= {"rtol": limit.rtol, "atol": limit.atol, "needed_atol": finite(needed)}
    if math.isfinite(needed) and (needed <= 2 * limit.atol or stats.found.scaled_error < CLOSE):
        details[ADVICE] = f"atol: {passing(needed, 'max')}"
    return replace(gate, failure=failure, details=details)


def _mask_ious(rows: OutputRows, _: None) -> Array | None:
    """Return each sample's mean IoU of the classes other than 0 that either side has."""
    if rows.classes is None or rows.expected is None:
        return None
    foregrounds = (each[each[:, 0] > 0] for each in map(class_overlaps, rows.classes, rows.expected))
    return np.array([(each[:, 1] / each[:, 2]).mean() if len(each) else 1.0 for each in foregrounds])


def _ranks(values: Array) -> Array:
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[index])


def _similarities(rows: Array | None) -> Array:
    if rows is None:
        raise InputError("spearman needs one score or one embedding a sample. Try `export: {pooling: mean}`.")
    if rows.shape[1] == 1:
        return np.asarray(rows[:, 0])
    rows = rows[: len(rows) // 2 * 2].astype(np.float64)
    rows /= np.maximum(np.linalg.norm(rows, axis=1), 1e-30)[:, None]
    return np.asarray(np.einsum("ij,ij->i", rows[0::2], rows[1::2]))


def _spearman(stats: OutputStats) -> Measure:
    got, labels = _similarities(stats.collected), stats.labels
    wanted = _similarities(stats.found.reference.collected[stats.column]) if labels is None else labels
    if len(wanted) != len(got):
        if not np.array_equal(wanted[0::2], wanted[1::2]) or len(wanted) != 2 * len(got):
            raise InputError("spearman takes embeddings two by two, with one label. Use `pairs: separate`.")
        wanted = wanted[0::2]

    def correlation(rows: Array) -> float:
        with np.errstate(all="ignore"):
            return float(np.corrcoef(_ranks(wanted[rows]), _ranks(got[rows]))[0, 1]) if len(rows) > 1 else np.nan

    measure = Pooled(correlation, len(got))
    measure.samples_per_unit = len(stats.found.agreements) // max(len(got), 1)
    return measure


_score = partial(GatedMetric, per_sample=None, scope="main output", reported=False)
_error = partial(_score, scope="each output", lower_is_better=True, drop=None)
OUTPUT_METRICS = (
    _score(
        "top1",
        "The share of samples whose label has the highest score.",
        reduce=partial(_hits, "top1"),
        default=lambda stats, allowed: {"max_drop": allowed.drop} if stats.classified else None,
        against="labels",
        unseen=_unseen_top1,
    ),
    _score(
        "top5",
        "The share of samples whose label is among the five highest.",
        reduce=partial(_hits, "top5"),
        against="labels",
    ),
    _score(
        "agreement",
        "The share of predictions equal to the reference's. It needs no labels.",
        reduce=lambda stats: Mean(stats.found.agreements, decisions=True),
        default=_agreement_limit,
        unseen=_unseen_agreement,
        reported=True,
    ),
    _score(
        "decisions",
        "The share of top classes equal to the reference's, where those are no near tie. It needs no labels.",
        reduce=_decisions,
        default=_decisions_limit,
        needs="class scores. Name such an output with `output`",
        has_margin=True,
        in_baseline=False,
    ),
    _error(
        "expected_drop",
        "The accuracy that changed top classes cost, if the reference's probabilities are right. It needs no labels.",
        reduce=_expected_drop,
        default=_expected_drop_limit,
        needs="logits or probabilities. Name such an output with `output`",
        scope="main output",
        has_margin=True,
    ),
    _score(
        "rare_values",
        "For a boolean, integer or text output: the lowest recall or precision of any value, against the reference.",
        reduce=lambda stats: stats.found.rarest and _single(stats.found.rarest, 1),
        default=_rare_values_limit,
        needs="a boolean, integer or text output. Name one with `output`",
        scope="each output",
        has_interval=False,
        in_baseline=False,
    ),
    _score(
        "cosine",
        "The mean cosine similarity of each sample's output with the reference's.",
        reduce=lambda stats: Mean(stats.found.cosines),
        default=_cosine_limit,
        scope="each output",
        signed=True,
        is_distance=True,
    ),
    _error(
        "kl",
        "The mean Kullback-Leibler divergence from the reference's class probabilities.",
        reduce=lambda stats: Mean(stats.found.divergences),
        default=lambda stats, allowed: {"max": allowed.kl} if stats.found.vocabulary else None,
        scope="main output",
        is_distance=True,
    ),
    _error(
        "relative_error",
        "The norm of the error over the norm of the reference, on all samples together.",
        reduce=_relative_error,
        default=lambda stats, allowed: None if stats.found.discrete else {"max": allowed.relative_error},
        is_distance=True,
    ),
    _error(
        "scaled_error",
        "The error over how much the reference varies between samples, with every channel on its own scale.",
        reduce=_scaled_error,
        default=lambda stats, allowed: None if stats.found.discrete else {"max": allowed.scaled_error},
        is_distance=True,
    ),
    _error(
        "channel_error",
        "`scaled_error` of the worst channel, along any axis.",
        reduce=lambda stats: _single(stats.found.worst_channel, stats.found.relative_error),
        default=_channel_error_limit,
        has_interval=False,
    ),
    _error(
        "sample_error",
        "`scaled_error` of the worst sample, once one in 200 is set aside.",
        reduce=lambda stats: Tail(stats.found.sample_errors),
        default=lambda stats, allowed: (
            {"max": allowed.sample_error} if stats.found.is_mask or not stats.found.discrete else None
        ),
        has_interval=False,
    ),
    _error(
        "score_shift",
        "For values from 0 to 1: the share by which those of 0.25 or more have moved one way, in the worst channel.",
        reduce=lambda stats: _single(stats.found.score_shift, 0),
        default=lambda stats, allowed: stats.found.score_shift and {"max": allowed.score_shift},
        has_interval=False,
    ),
    _error(
        "max_abs_error",
        "The largest error of any value. More samples can only raise it, so `confidence` does not apply.",
        reduce=lambda stats: Maximum(stats.found.largest_errors),
        has_interval=False,
        is_distance=True,
    ),
    _score(
        "allclose",
        "`numpy.allclose`, for each sample.",
        reduce=lambda stats: Mean(_are_close(stats), decisions=True),
        scope="each output",
        limit_class=Closeness,
        collect=_needed_atols,
        collect_by="rtol",
        in_baseline=False,
        unseen=lambda stats, *_: float(_are_close(stats, tighter=True).mean()),
        all_or_nothing=_all_close_gate,
    ),
    _score(
        "mask_iou",
        "The overlap of foreground masks, by class: with the labels if they are masks, and else with the reference's.",
        reduce=lambda stats: None if stats.collected is None else Mean(stats.collected),
        needs="an output of classes or their scores",
        collect=_mask_ious,
        reads_labels=True,
        reported=True,
    ),
    _score(
        "spearman",
        "The rank correlation of scores, or of embedding pairs' cosines: with the labels, or with the reference's.",
        reduce=_spearman,
        collect=lambda rows, _: rows.values,
        reads_labels=True,
        signed=True,
        reported=True,
    ),
    _score(
        "custom",
        "A function of your own.",
        reduce=lambda scores: scores.engine,
        scope="function",
        drop="plain",
        limit_class=Custom,
        reads_labels=True,
    ),
)
