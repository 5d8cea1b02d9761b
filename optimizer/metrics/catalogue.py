"""How each metric is had from an evaluation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optimizer.errors import InputError
from optimizer.metrics import detection
from optimizer.metrics.comparison import Comparison, Worst
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.limits import BOX_METRICS, Closeness, Custom, Limit, Metrics
from optimizer.metrics.measures import Averaged, Counted, Maximum, Measure, Pooled, Ratio, Single, Tail
from optimizer.metrics.task import task_named, task_names
from optimizer.tensors.arrays import Array

# These judge one output unless told otherwise, and the other comparisons judge each.
FOR_ONE_OUTPUT = frozenset({"top1", "top5", "agreement", "decisions", "expected_drop", "kl", "mask_iou", "spearman"})
# These read the outputs together, whatever their shapes.
FOR_ALL_OUTPUTS = BOX_METRICS | {"custom"}


def _hits(name: str, column: Array | None, found: Comparison, evaluation: Evaluation) -> Measure:
    if found.label_problem:
        raise InputError(f"{found.label_problem}. Correct the labels, or mark those to ignore with -100.")
    if column is None or np.isnan(column).all():
        problem = "the labels are not one class number a prediction" if column is None else "every label is ignored"
        raise InputError(
            f"{name} cannot be measured: {problem if evaluation.labelled else 'the data has no labels'}. "
            "Give the data set integer labels, or use `agreement`."
        )
    return Counted(column, decisions=True)


def _scaled_error(found: Comparison) -> Measure:
    if found.scaled_errors is None or found.typical_variations is None or not found.typical_variations.any():
        return _relative_error(found)
    return Ratio(found.scaled_errors, found.typical_variations, 0.5)


def _relative_error(found: Comparison) -> Measure:
    return Ratio(found.squared_errors, found.powers if found.powers.any() else np.ones_like(found.powers), 0.5)


def _decisions(found: Comparison) -> Measure:
    if found.clear is None or found.kept is None or not found.clear.any():
        raise InputError("decisions cannot be measured: the output is not class scores. Name another with `output`.")
    return Counted(np.where(found.clear > 0, found.kept / np.maximum(found.clear, 1), np.nan), decisions=True)


def _expected_drop(found: Comparison) -> Measure:
    if found.expected_drops is None or found.stakes is None:
        raise InputError("expected_drop is for logits and probabilities. Name such an output with `output`.")
    return Ratio(found.expected_drops, found.stakes)


def _single(found: Worst | None, otherwise: float) -> Measure:
    return Single(found.value, found.where) if found else Single(otherwise, "")


def _rare_values(found: Comparison) -> Measure:
    if found.rarest is None:
        raise InputError("rare_values is for boolean, integer and text outputs. Name one with `output`.")
    return _single(found.rarest, 1)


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


def _spearman(found: Comparison, labels: Array | None) -> Measure:
    got = _similarities(found.engine.vectors)
    wanted = _similarities(found.reference.vectors) if labels is None else labels
    if len(wanted) != len(got):
        if not np.array_equal(wanted[0::2], wanted[1::2]) or len(wanted) != 2 * len(got):
            raise InputError("spearman takes embeddings two by two, with one label. Use `pairs: separate`.")
        wanted = wanted[0::2]

    def correlation(rows: Array) -> float:
        with np.errstate(all="ignore"):
            return float(np.corrcoef(_ranks(wanted[rows]), _ranks(got[rows]))[0, 1]) if len(rows) > 1 else np.nan

    return Pooled(correlation, len(got))


_COMPARED: dict[str, Callable[[Comparison], Measure]] = {
    "agreement": lambda found: Averaged(found.agreements, decisions=True),
    "decisions": _decisions,
    "expected_drop": _expected_drop,
    "rare_values": _rare_values,
    "cosine": lambda found: Averaged(found.cosines),
    "kl": lambda found: Averaged(found.divergences),
    "relative_error": _relative_error,
    "scaled_error": _scaled_error,
    "channel_error": lambda found: _single(found.worst_channel, found.relative_error),
    "sample_error": lambda found: Tail(found.sample_errors),
    "score_shift": lambda found: _single(found.score_shift, 0),
    "max_abs_error": lambda found: Maximum(found.largest_errors),
    "mask_iou": lambda found: Averaged(np.asarray(found.engine.mask_iou)),
}


def measure(name: str, limit: Limit, evaluation: Evaluation, output: str) -> Measure:
    if isinstance(limit, Custom):
        scored: Measure = evaluation.custom[limit.key].engine
        return scored
    if evaluation.scored and (score := evaluation.task_score(name)):
        return score.measure(evaluation.scored.task, evaluation.scored.engine, limit)
    if name not in Metrics.model_fields:
        tasks = " or ".join(task for task in task_names() if name in task_named(task).scores)
        raise InputError(f"{name} is a metric of the task {tasks}. Name that with `task:`, and give no `postprocess`.")
    if name in BOX_METRICS:
        return detection.measure(name, evaluation.boxes or (), limit)
    found = evaluation.comparisons[output]
    if isinstance(limit, Closeness):
        return Averaged(found.needed_atols[str(limit.rtol)] <= limit.atol, decisions=True)
    if name in ("top1", "top5"):
        return _hits(name, getattr(found.engine, name), found, evaluation)
    if name == "spearman":
        return _spearman(found, evaluation.labels)
    return _COMPARED[name](found)
