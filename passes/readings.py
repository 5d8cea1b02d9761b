"""For `task`: which way to read a model's outputs, where several make sense. The labels decide, or else the user."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from optimizer.api import Context
from optimizer.data import DataSet
from optimizer.evaluation.label_score import LabelScore, can_score, run_samples, score_labels
from optimizer.runtime import Feed, InputError, Signature
from optimizer.runtime.recognition import ModelInfo, Reading
from optimizer.runtime.recognition.box_layouts import decode_advice, may_detect
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tasks.none import NoTask
from passes.preprocessing import Settler

_SAMPLES = 48
# How much better than an earlier reading one must score: if the outputs themselves favour it, and if not.
_LEAD, _UNLIKELY_LEAD = 0.02, 0.1


def _task_line(name: str, settings: dict[str, Any]) -> str:
    keys = (f"{key}: {value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items())
    return f"task: {{{', '.join([f'name: {name}', *keys])}}}"


def _best_on_labels(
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


def of_task(task: Task, named: Task | None, model: ModelInfo) -> list[tuple[Reading, Task]]:
    """Return each reading that the recipe's task leaves open, with the task under it."""
    stated = named or type(task)()
    found = stated.readings(model) if type(stated) is type(task) else ()
    return [(reading, replace(stated, **reading.settings).resolve_defaults(model)) for reading in found]


def advice_on(task: Task, model: ModelInfo, named: Task | None) -> str | None:
    """Return how to decode a head that may be a detector's, if its layout is unknown or only a guess."""
    guessed = type(task) is Detection and not (task.has_code or model.architecture or "task" in model.metadata)
    return decode_advice(model) if guessed or (task.name == NoTask.name and not named and may_detect(model)) else None


def settle(settler: Settler, tasks: Sequence[Task]) -> tuple[Settler, dict[str, Any]]:
    """Return the preprocessing's defaults. Labels can choose it only under the right one of these `tasks`."""
    for task in tasks:
        defaults = (settler := replace(settler, task=task)).defaults()
        if settler.given.with_defaults(defaults).is_settled(settler.model.inputs):
            break
    return settler, defaults


def choose(
    readings: Sequence[tuple[Reading, Task]], data: DataSet | None, settler: Settler, context: Context[Any]
) -> Task:
    """Return the task under the reading that `data`'s labels choose, or the only likely one. Otherwise, ask."""
    likely = [reading.settings for reading, _ in readings if reading.likely]
    place, score = (data and _best_on_labels(readings, data, settler.model.inputs, settler.run)) or (0, None)
    reading, task = readings[place if score and score.above_chance else 0]
    if score and score.above_chance and likely != [reading.settings]:
        line = context.notes["reading"] = _task_line(task.name, reading.settings)
        evidence = f"{score.metric} is {score.value:.3g} on {score.count} samples"
        context.warnings.append(f"the labels chose how the outputs are read ({evidence}). Write `{line}`")
    if score or len(likely) == 1 or (data is None and settler.data.annotated):
        return task
    lines = [_task_line(task.name, each) for each in likely or [reading.settings for reading, _ in readings]]
    question = "\n  ".join(
        ["its outputs can be read in several ways. Give true boxes, or write the right one:", *lines]
    )
    if context.facts.task:
        raise InputError(question)
    context.notes["readings"] = lines
    context.warnings.append(f"its tensors alone are judged, since {question}")
    return NoTask().resolve_defaults(settler.model)
