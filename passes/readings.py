"""For `task`: which way to read a model's outputs, where several make sense. The labels decide, or else the user."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from optimizer.data import DataSet
from optimizer.evaluation.label_score import LabelScore, can_score, run_samples, score_labels
from optimizer.runtime import Feed, InputError, Signature
from optimizer.runtime.recognition import Reading
from optimizer.runtime.tasks import Task

_SAMPLES = 48
# How much better than an earlier reading one must score: if the outputs themselves favour it, and if not.
_LEAD, _UNLIKELY_LEAD = 0.02, 0.1


def task_line(name: str, settings: dict[str, Any]) -> str:
    keys = (f"{key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items())
    return f"task: {{{', '.join([f'name: {name}', *keys])}}}"


def best_on_labels(
    readings: Sequence[tuple[Reading, Task]], data: DataSet, inputs: Signature, run: Callable[[Feed], Feed]
) -> tuple[int, LabelScore] | None:
    """Return the place of the reading that scores best, and its score. None if the labels cannot say."""
    if not can_score(data, readings[0][1]):
        return None
    try:
        samples = list(run_samples(data, inputs, run, _SAMPLES))
    except InputError:
        # The checks before the long steps report it.
        return None
    best = None
    for place, (reading, task) in enumerate(readings):
        score = score_labels(task, [(task.decode(sample), task.read_label(sample)) for sample in samples])
        lead = _LEAD if reading.likely or not readings[0][0].likely else _UNLIKELY_LEAD
        if score and (best is None or score.gain > best[1].gain + lead):
            best = place, score
    return best
