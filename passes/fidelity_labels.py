"""For `fidelity`, where no library can judge the results: the FP32 model against the data's labels."""

from collections.abc import Callable, Collection
from typing import Any

from optimizer.api import Gate
from optimizer.data import DataSet
from optimizer.evaluation.label_score import LabelScore, can_score, decode_samples, score_labels
from optimizer.runtime import Feed, InputError, Signature
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.detection import Detection

# It stops at the first of these numbers of samples if the model is this much of the way from chance to perfect.
_ROUNDS, _CLEAR_GAIN = (32, 128), 0.2
_RANGE_SAMPLES, _ROUNDING = 8, 1e-3
# In the image's pixels.
_SPECK = 3


def _check_range(task: Task, result: Any) -> None:
    scores = result.scores if isinstance(task, Detection) else result
    if scores.size and (scores.min() < -_ROUNDING or scores.max() > 1 + _ROUNDING):
        if task.has_code:
            raise InputError(
                f"`decode` gives scores from {scores.min():.3g} to {scores.max():.3g}. Return them from 0 to 1."
            )
        raise InputError(
            f"the FP32 model gives scores from {scores.min():.3g} to {scores.max():.3g}, outside 0 to 1, so its "
            f"outputs are misread as {task.name}: they may be logits or key points. "
            "State the task's settings, or write `task: none`."
        )


def check_results(
    data: DataSet, inputs: Signature, run: Callable[[Feed], Feed], task: Task, stated: Collection[str]
) -> list[Gate]:
    """Return a failed gate for a detector that finds nothing. Raises InputError for scores that are none."""
    if isinstance(task, Classification) and task.activation == "none" and "activation" not in stated:
        for result, _ in decode_samples(data, inputs, run, task, _RANGE_SAMPLES):
            _check_range(task, result)
    if not isinstance(task, Detection):
        return []
    best = widest = 0.0
    for count, (boxes, _) in enumerate(decode_samples(data, inputs, run, task), 1):
        _check_range(task, boxes)
        best = float(boxes.scores.max(initial=best))
        widest = float((boxes.corners[:, 2:] - boxes.corners[:, :2]).max(initial=widest))
        if count >= _RANGE_SAMPLES and (best >= task.threshold or not data.raw):
            break
    if task.has_code and data.raw and best and widest < _SPECK:
        raise InputError("`decode` gives only specks of boxes. Return the input's pixels, or write `normalized: true`.")
    failure = (
        f"the FP32 model finds nothing in the images: its best score is {best:.2g}, and `score` is {task.threshold:g}. "
        "Check the preprocessing and the task's `layout`, give images that hold its objects, or lower `score`."
    )
    return [Gate("fp32_best_score", best, "min", task.threshold, failure)] if data.raw and best < task.threshold else []


def score_on_labels(data: DataSet, inputs: Signature, run: Callable[[Feed], Feed], task: Task) -> LabelScore | None:
    """Return the score on as many samples as it takes to tell the model from chance."""
    score = None
    for count in _ROUNDS if can_score(data, task) else ():
        score = score_labels(task, samples := list(decode_samples(data, inputs, run, task, count)))
        if len(samples) < count or (score and score.above_chance and score.gain > _CLEAR_GAIN):
            break
    return score


def chance_gate(name: str, score: LabelScore, feed: Feed) -> Gate:
    """Return the gate that a score at chance fails. `feed` is a batch, whose range may show the cause."""
    floats = [(name, array) for name, array in feed.items() if array.dtype.kind == "f" and array.size]
    span = "".join(f" (`{name}` runs from {array.min():.3g} to {array.max():.3g})" for name, array in floats[:1])
    failure = (
        f"the FP32 model is no better than chance: its {score.metric} is {score.value:.3g} on {score.count} samples, "
        f"and {score.chance:.3g} with their labels shuffled. Check the order of the classes, and the "
        f"preprocessing{span}. Give an untrained model no labels."
    )
    return Gate(name, score.gain, "min", score.needed_gain + 1e-6, failure)
