"""How each metric is computed."""

from __future__ import annotations

import json
from collections.abc import Callable

from optimizer.data.base import FRAMES, TRUTH
from optimizer.errors import InputError
from optimizer.metrics import detection
from optimizer.metrics.evaluation import Evaluation, stacked
from optimizer.metrics.limits import Closeness, Custom, Limit, Matching
from optimizer.metrics.measures import Averaged, Maximum, Measure, Pooled, Ratio
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array
from optimizer.tensors.comparison import Comparison

# These judge one output unless told otherwise, and the other comparisons judge each.
FOR_ONE_OUTPUT = frozenset({"top1", "top5", "agreement", "kl", "mask_iou", "spearman"})
# These read the outputs together, whatever their shapes.
FOR_ALL_OUTPUTS = frozenset({"map", "box_agreement", "custom"})


def _relative_error(found: Comparison) -> Measure:
    errors, signals = found.powers.T
    return Ratio(errors, signals if signals.any() else np.ones_like(signals), 0.5)


def _mask_iou(found: Comparison) -> Measure:
    scores = []
    for number, array in enumerate(found.engine):
        got = found.predictions(array)
        labelled = found.labels is not None and found.fits_labels() and got.ndim > 1
        wanted = found.labels[number] if found.labels and labelled else found.predictions(found.reference[number])
        for a, b in zip(wanted.reshape(got.shape), got, strict=True):
            overlaps = [((a == k) & (b == k)).sum() / ((a == k) | (b == k)).sum() for k in np.union1d(a, b) if k]
            scores.append(np.mean(overlaps) if overlaps else 1.0)
    return Averaged(np.array(scores))


def _ranks(values: Array) -> Array:
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - (counts - 1) / 2)[index])


def _similarities(batches: list[Array]) -> Array:
    if len({batch.shape[1:] for batch in batches}) > 1 or not batches[0].ndim:
        raise InputError("spearman needs one score or one embedding a sample. Try `export: {pooling: mean}`.")
    rows = np.concatenate([batch.reshape(len(batch), -1) for batch in batches]).astype(np.float64)
    if rows.shape[1] == 1:
        return np.asarray(rows[:, 0])
    rows = rows[: len(rows) // 2 * 2] / np.maximum(np.linalg.norm(rows[: len(rows) // 2 * 2], axis=1), 1e-30)[:, None]
    return np.asarray(np.einsum("ij,ij->i", rows[0::2], rows[1::2]))


def _spearman(found: Comparison) -> Measure:
    got, wanted = _similarities(list(found.engine)), _similarities(list(found.reference))
    if found.labels is not None:
        wanted = np.concatenate(found.labels).reshape(-1)
        if len(wanted) != len(got):
            if not np.array_equal(wanted[0::2], wanted[1::2]) or len(wanted) != 2 * len(got):
                raise InputError("spearman takes embeddings two by two, with one label. Use `pairs: separate`.")
            wanted = wanted[0::2]

    def correlation(rows: Array) -> float:
        with np.errstate(all="ignore"):
            return float(np.corrcoef(_ranks(wanted[rows]), _ranks(got[rows]))[0, 1]) if len(rows) > 1 else np.nan

    return Pooled(correlation, len(got))


_COMPARED: dict[str, Callable[[Comparison], Measure]] = {
    "top1": lambda found: Averaged(found.hits(1), decisions=True),
    "top5": lambda found: Averaged(found.hits(5), decisions=True),
    "agreement": lambda found: Averaged(found.agreements, decisions=True),
    "cosine": lambda found: Averaged(found.cosines),
    "kl": lambda found: Averaged(found.divergences),
    "relative_error": _relative_error,
    "max_abs_error": lambda found: Maximum(found.largest_errors),
    "mask_iou": _mask_iou,
    "spearman": _spearman,
}


def _boxes(evaluation: Evaluation) -> list[detection.Boxes]:
    return detection.decode(evaluation.samples(), evaluation.extras.get(FRAMES))


def _custom(limit: Custom, evaluation: Evaluation) -> Measure:
    sides, labels = (evaluation.samples(), evaluation.of_reference.samples()), evaluation.label_rows()
    function = limit.function.load()

    def call(rows: Array) -> Array:
        outputs, reference = ({name: stacked([a[i] for i in rows]) for name, a in side.items()} for side in sides)
        result = np.asarray(function(outputs, reference, labels and stacked([labels[i] for i in rows])))
        if result.shape not in ((), rows.shape) or result.dtype.kind not in "fiub":
            raise InputError(
                f"{limit.function} returned {result.dtype} of shape {list(result.shape)}. "
                f"Return one number, or one for each of the {len(rows)} samples."
            )
        return result

    whole = call(np.arange(evaluation.count))
    return Averaged(whole, decisions=True) if whole.ndim else Pooled(lambda rows: float(call(rows)), evaluation.count)


def measure(name: str, limit: Limit, evaluation: Evaluation, output: str) -> Measure:
    if isinstance(limit, Custom):
        return _custom(limit, evaluation)
    if isinstance(limit, Matching):
        return detection.agreement(_boxes(evaluation.of_reference), _boxes(evaluation), limit.score, limit.iou)
    if name == "map":
        return detection.average_precision(_boxes(evaluation), list(map(json.loads, evaluation.extras[TRUTH])))
    found = evaluation.comparisons[output]
    if isinstance(limit, Closeness):
        return Averaged(found.needed_atol(limit.rtol) <= limit.atol, decisions=True)
    return _COMPARED[name](found)
