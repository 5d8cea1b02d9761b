"""The gates of a recipe that names no metrics: each metric's default limit, where it has one."""

from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.limits import GatedMetric, Limit
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.output_metrics import OUTPUT_METRICS
from optimizer.runtime.metrics import Thresholds, Tolerance


def default_metrics(allowed: Tolerance, evaluation: Evaluation) -> Metrics:
    """Return the limits on each output, but for those that the task's metrics stand in for, and then the task's."""
    reference, by_convention = evaluation.of_reference(), bool(evaluation.scored and evaluation.scored.by_convention)
    own: list[tuple[str, Limit]] = []
    skipped: set[str] = set()
    for name, metric in evaluation.task_metrics.items():
        if (stats := reference.stats(metric)) is None:
            continue
        if metric.skip_tensor_gates and not by_convention:
            skipped.update(metric.skip_tensor_gates(stats))
        thresholds = metric.default and metric.reduce(stats) and metric.default(stats, allowed)
        if thresholds and not by_convention:
            own.append((name, metric.limit_type(**thresholds)))
        elif thresholds and metric.against != "reference":
            # A task that is not the model's adds only its scores against the labels.
            own.append((name, metric.limit_type.model_validate({"max_drop": allowed.drop})))
    outputs = [output for output in evaluation.outputs if output not in skipped]
    limits = ((m, output, _default_limit(m, output, evaluation, allowed)) for m in OUTPUT_METRICS for output in outputs)
    usual = [(metric.name, metric.limit_type(output=output, **found)) for metric, output, found in limits if found]
    return Metrics.of([*usual, *own])


def _default_limit(metric: GatedMetric, output: str, evaluation: Evaluation, allowed: Tolerance) -> Thresholds | None:
    if metric.default and output in evaluation.odd:
        # Any limit on an output that cannot be compared fails, as the gate `shapes`.
        return {"max": 0} if metric.lower_is_better else {"min": 1}
    return metric.default and metric.default(evaluation.stats(metric, output), allowed)


def label_metrics(allowed: Tolerance, evaluation: Evaluation) -> Metrics | None:
    """Return the default gates that are on a score against the data's labels. None if there are none."""
    limits = default_metrics(allowed, evaluation).each()
    compared = ((name, limit) for name, limit in limits if limit.output not in evaluation.odd)
    scores = [(name, limit) for name, limit in compared if evaluation.metric(name).against != "reference"]
    return Metrics.of(scores) if scores else None
