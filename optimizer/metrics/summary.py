"""What the manifest says of an evaluation besides its gates: the usual figures, and the samples that changed most."""

from __future__ import annotations

from typing import Any

from optimizer.data.base import NAMES
from optimizer.metrics.evaluation import Evaluation
from optimizer.metrics.verdicts import Gate, finite
from optimizer.system.lazy import np

_CHANGED = 10
_TASK_METRICS = ("map", "box_agreement", "mask_iou", "spearman")


def figures(evaluation: Evaluation, gates: list[Gate]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if comparisons := evaluation.comparisons.values():
        values["cosine"] = np.min([found.cosines.mean() for found in comparisons])
        values["relative_error"] = np.max([found.relative_error for found in comparisons])
    main = evaluation.comparisons.get(evaluation.class_output)
    if main and main.fits_labels() and not main.non_finite:
        values |= {"top1": main.hits(1).mean(), "reference_top1": main.hits(1, of_reference=True).mean()}
        values |= {"agreement": main.agreements.mean()} | ({} if main.discrete else {"kl": main.divergences.mean()})
    for gate in gates:
        if (metric := gate.details.get("metric")) in _TASK_METRICS and "slice" not in gate.details:
            values[metric] = gate.value
            values |= {f"reference_{metric}": before} if (before := gate.details.get("reference")) else {}
    return {name: finite(value) for name, value in values.items()} | {"samples": evaluation.count}


def most_changed(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Those whose prediction changed come first, and then by their error against a typical sample's size."""
    main = evaluation.comparisons.get(evaluation.class_output)
    if main is None or len(main.powers) != evaluation.count:
        return []
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.sqrt(main.powers[:, 0] / (main.powers[:, 1].mean() or 1)), nan=np.inf)
    columns = {"name": evaluation.extras[NAMES]} if NAMES in evaluation.extras else {}
    changed = np.zeros(len(errors), bool)
    if main.labels is not None and main.fits_labels() and main.labels[0].size == main.sizes[0]:
        sides = {"reference": map(main.predictions, main.reference), "engine": map(main.predictions, main.engine)}
        columns |= {
            n: np.concatenate([a.reshape(-1) for a in side]) for n, side in {"label": main.labels, **sides}.items()
        }
        changed = columns["reference"] != columns["engine"]
    return [
        {"index": int(row), "error": finite(errors[row])}
        | {name: column[row].item() for name, column in columns.items()}
        for row in np.lexsort((-errors, ~changed))[:_CHANGED]
        if errors[row]
    ]


def chance(evaluation: Evaluation) -> float:
    """The top-1 that says a model has not understood its input: a little over always naming the commonest label."""
    assert evaluation.labels is not None
    counts = np.unique(np.concatenate([labels.reshape(-1) for labels in evaluation.labels]), return_counts=True)[1]
    commonest = float(counts.max() / counts.sum())
    return min(commonest, 0.55) + 0.1
