"""Judges arrays as `parity` judges an engine's outputs, with no model."""

import numpy as np

from optimizer.evaluation import defaults, gates, tolerances
from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.reference import Expected
from optimizer.evaluation.request import EvaluationRequest


def evaluated(reference, engine, labels=None, metrics=None, *, size=None, sequences=(), **extras):
    """`reference` and `engine` are arrays, or dicts of them. They are read in batches of `size`."""
    reference, engine = (side if isinstance(side, dict) else {"y": side} for side in (reference, engine))
    count = len(next(iter(reference.values())))
    parts = [slice(start, min(start + (size or count), count)) for start in range(0, count, size or count)]

    def cut(arrays, part):
        return {name: array[part] for name, array in arrays.items()}

    batches = [
        Expected(cut(reference, p), p.stop - p.start, None if labels is None else np.asarray(labels)[p], cut(extras, p))
        for p in parts
    ]
    return Evaluator(lambda: batches, EvaluationRequest(metrics), sequences=sequences).evaluate(
        cut(engine, p) for p in parts
    )


def judged(metrics, reference, engine, labels=None, **options):
    metrics = Metrics(**metrics) if isinstance(metrics, dict) else metrics
    return gates.judge(metrics, evaluated(reference, engine, labels, metrics, **options))


def failures(reference, engine, labels=None, *, precision="int8", size=16, **options):
    """The default gates that fail, by metric, after the evaluation has been through its file."""
    found = evaluated(reference, engine, labels, size=size, **options)
    found = Evaluation.model_validate_json(found.model_dump_json())
    metrics = defaults.default_metrics(tolerances.TOLERANCES[precision], found)
    return {gate.details["metric"]: gate for gate in gates.judge(metrics, found) if not gate.passed}
