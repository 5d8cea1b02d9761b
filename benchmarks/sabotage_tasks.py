"""What the sabotage benchmark works on, and each task's own metric. None of these metrics uses the gates' code."""

import io
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from optimizer.runtime.tasks import Task as ProductTask
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tensors import Array, Feed


@dataclass(frozen=True)
class Classes:
    """For a model with classes, of which one may be silenced."""

    # The class of each result.
    listed: Callable[[Feed], Array]
    # The product's task, given the output's name. Only the gate on lost classes gets it.
    task: Callable[[str], ProductTask]


def _top_classes(outputs: Feed) -> Array:
    return only(outputs).argmax(axis=-1) if only(outputs).ndim > 1 else only(outputs)


TOP_CLASS = Classes(_top_classes, lambda name: Classification(output=name, multi_label=False))


@dataclass(frozen=True)
class Task:
    """One form in which a network's outputs are shipped, and so one model for the gates."""

    kind: str
    metric: str
    # Higher is better, and 0.01 is a point. Of several scores, the one that falls most counts.
    score: Callable[[Feed], float | Sequence[float]]
    # The model's last step, such as a softmax. Tasks that differ only in this share the runs of one network.
    head: Callable[[Feed], Feed] = dict
    classes: Classes | None = None


@dataclass(frozen=True)
class Network:
    model: Path
    calibration: Feed
    validation: Feed
    tasks: Sequence[Task]
    batch: int = 8
    # Damage to outputs goes to those whose names start so, and to their channels from `first` on along `axis`.
    damaged: str = ""
    axis: int = -1
    first: int = 0
    # Counted from `first`: the commonest class that is no background. The default is the one that is most often on top.
    commonest: int | None = None


def only(outputs: Feed) -> Array:
    (array,) = outputs.values()
    return array


def sigmoid(values: Array) -> Array:
    return 1 / (1 + np.exp(-values.clip(min=-80)))


def softmax(values: Array) -> Array:
    powers = np.exp(values - values.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def top1(scores: Array, labels: Array) -> float:
    return float((scores.argmax(axis=-1) == labels).mean())


def classifier(labels: Array) -> list[Task]:
    forms = [
        Task("class logits", "top-1", lambda y: top1(only(y), labels)),
        Task("probabilities", "top-1", lambda y: top1(only(y), labels), lambda y: {"y": softmax(only(y))}),
        Task("class numbers", "top-1", lambda y: (only(y) == labels).mean(), lambda y: {"y": only(y).argmax(axis=-1)}),
    ]
    return [replace(form, classes=TOP_CLASS) for form in forms]


def r_squared(values: Array, targets: Array) -> float:
    """Of the worst column. `targets` has a first axis of draws."""
    return float((1 - ((values - targets) ** 2).mean(axis=(0, 1)) / targets.var(axis=(0, 1))).min())


def log_likelihood(logits: Array, tokens: Array) -> float:
    """Minus the logarithm of perplexity, so that a point is 1% of perplexity."""
    chances = np.take_along_axis(softmax(logits), tokens[..., None], axis=-1)
    return float(np.log(np.maximum(chances, 1e-30)).mean())


def iou(found: Array, truth: Array) -> float:
    """The mean over the classes but the background."""
    classes = np.setdiff1d(truth, [0])
    return float(np.mean([((found == k) & (truth == k)).sum() / ((found == k) | (truth == k)).sum() for k in classes]))


def neighbours(vectors: Array) -> float:
    """The mean reciprocal rank of each odd row among the odd rows, as a neighbour of the row before it."""
    similarities = unit(vectors[0::2]) @ unit(vectors[1::2]).T
    return float((1 / (similarities >= similarities.diagonal()[:, None]).sum(axis=1)).mean())


def spearman(vectors: Array, ratings: Array) -> float:
    """Of the similarity of each two rows against their rating."""
    similarities = (unit(vectors[0::2]) * unit(vectors[1::2])).sum(axis=1)
    ranks = [np.sign(values[:, None] - values).sum(axis=1) for values in (similarities, ratings)]
    return float(np.corrcoef(*ranks)[0, 1])


def transcripts(frames: Array) -> list[list[int]]:
    """Greedy CTC decoding of each frame's class, with 0 as the blank."""
    return [row[(row != 0) & (np.diff(row, prepend=-1) != 0)].tolist() for row in frames]


def word_accuracy(heard: list[list[int]], spoken: list[list[int]]) -> float:
    """One less the word error rate."""
    edits = 0
    for got, wanted in zip(heard, spoken, strict=True):
        costs = list(range(len(wanted) + 1))
        for row, word in enumerate(got, 1):
            above, costs = costs, [row]
            for column, other in enumerate(wanted):
                costs.append(min(above[column] + (word != other), above[column + 1] + 1, costs[-1] + 1))
        edits += costs[-1]
    return 1 - edits / sum(map(len, spoken))


def detections(boxes: Array, scores: Array, classes: Array, threshold: float) -> Array:
    """Rows of x, y, width, height, score and class, after non-maximum suppression. `boxes` start with their centres."""
    order = np.argsort(-scores)[: min((scores >= threshold).sum(), 300)]
    rows = np.column_stack([boxes[order, :2] - boxes[order, 2:] / 2, boxes[order, 2:], scores[order], classes[order]])
    kept = []
    while len(rows):
        best, rows = rows[0], rows[1:]
        kept.append(best)
        sides = np.minimum(best[:2] + best[2:4], rows[:, :2] + rows[:, 2:4]) - np.maximum(best[:2], rows[:, :2])
        shared = sides.clip(0).prod(axis=1)
        rows = rows[(shared < 0.45 * (best[2:4].prod() + rows[:, 2:4].prod(axis=1) - shared)) | (rows[:, 5] != best[5])]
    return np.reshape(kept, (-1, 6))


def average_precision(found: list[Array], truth: list[Array], *, loose: bool = False) -> float:
    """COCO's mAP of each image's `detections`, or with `loose`, that at an IoU of 0.5 alone."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def indexed(images: list[Array]) -> COCO:
        boxes = [
            {"image_id": image, "bbox": row[:4], "score": row[4], "category_id": int(row[5]), "area": 1, "iscrowd": 0}
            for image, rows in enumerate(images)
            for row in rows.tolist()
        ]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": int(number)} for number in np.unique(np.concatenate(truth)[:, 5])],
            "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(indexed(truth), indexed(found), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = [[0, 1e10]], [100]
        scorer.evaluate()
        scorer.accumulate()
    precision = scorer.eval["precision"][: 1 if loose else None]
    return float(precision[precision > -1].mean())
