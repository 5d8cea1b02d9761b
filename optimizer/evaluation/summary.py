"""What the manifest says of an evaluation besides its gates: the usual figures, and the samples that changed most."""

from collections.abc import Mapping
from typing import Any

from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.scoring import MOST_CHANGED
from optimizer.evaluation.verdicts import Gate, finite
from optimizer.runtime import np
from optimizer.runtime.generation import GENERATED
from optimizer.runtime.preprocess import NAMES


def figures(evaluation: Evaluation, gates: list[Gate]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    # What is kept of a model that generates are tokens and their ranks, whose distances mean nothing.
    if GENERATED not in evaluation.outputs and (comparisons := evaluation.comparisons.values()):
        values["cosine"] = np.min([found.cosines.mean() for found in comparisons])
        values["relative_error"] = np.max([found.relative_error for found in comparisons])
        values["scaled_error"] = np.max([found.scaled_error for found in comparisons])
    classified = evaluation.has_classes or any(gate.details.get("metric") == "top1" for gate in gates)
    main = evaluation.comparisons.get(evaluation.class_output) if classified else None
    if main and main.engine.top1 is not None and main.reference.top1 is not None and not main.non_finite:
        counted = ~np.isnan(main.engine.top1)
        if counted.any():
            values["top1"] = main.engine.top1[counted].mean()
            values["reference_top1"] = main.reference.top1[counted].mean()
        values["agreement"] = main.agreements.mean()
        if not main.discrete:
            values["kl"] = main.divergences.mean()
    for gate in gates:
        metric = gate.details.get("metric", "")
        if "slice" in gate.details:
            continue
        if metric and metric not in values and evaluation.metric(metric).reported:
            values[metric] = gate.value
            if (before := gate.details.get("reference")) is not None:
                values[f"reference_{metric}"] = before
    return {name: finite(value) for name, value in values.items()} | {"samples": evaluation.count}


def most_changed(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Return the samples that changed most. Those whose prediction changed come first."""
    if evaluation.scored and evaluation.scored.changed:
        return [
            {"index": found.index, "error": found.change}
            | ({"name": found.name} if found.name else {})
            | {"views": {"reference": found.reference.to_json(), "engine": found.engine.to_json()}}
            for found in evaluation.scored.changed
        ]
    main = evaluation.comparisons.get(evaluation.class_output)
    if main is None or len(main.powers) != evaluation.count:
        return []
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(np.sqrt(main.squared_errors / (main.powers.mean() or 1)), nan=np.inf)
    columns = {"name": evaluation.extras[NAMES]} if NAMES in evaluation.extras else {}
    changed = np.zeros(len(errors), bool)
    before, after = main.reference.predictions, main.engine.predictions
    if main.fits_labels and evaluation.labels is not None and before is not None and after is not None:
        columns |= {"label": evaluation.labels, "reference": before, "engine": after}
        changed = before != after
    return [
        {"index": int(row), "error": finite(errors[row])} | {n: column[row].item() for n, column in columns.items()}
        for row in np.lexsort((-errors, -main.sample_errors, ~changed))[:MOST_CHANGED]
        if errors[row]
    ]


def near_chance(evaluation: Evaluation, figures: Mapping[str, Any]) -> float | None:
    """Return the reference's top-1, if that is little more than always naming the commonest label would score."""
    chance, accuracy = 0.0, figures.get("reference_top1")
    if evaluation.labels is not None:
        counts = np.unique(evaluation.labels, return_counts=True)[1]
        chance = min(float(counts.max() / counts.sum()), 0.55)
    return accuracy if accuracy is not None and accuracy <= chance + 0.1 else None
