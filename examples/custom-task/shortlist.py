"""shortlist: the fewest classes whose probabilities add up to `mass`, for a person to choose among."""

from dataclasses import replace

import numpy as np

from optimizer.runtime import InputError
from optimizer.runtime.activations import softmax
from optimizer.runtime.tasks import Metric, ModelInfo, Sample, Share, Task


def has_label(task: "Shortlist", result: list[int], label: np.ndarray) -> bool:
    return int(label) in result


def overlap(task: "Shortlist", result: list[int], reference: list[int]) -> float:
    return len(set(result) & set(reference)) / len(set(result) | set(reference))


class Shortlist(Task):
    name = "shortlist"
    metrics = (
        Metric(
            "coverage",
            "The share of samples whose label is on the list.",
            has_label,
            default=lambda stats, allowed: {"max_drop": allowed.drop},
            against="labels",
        ),
        Metric(
            "list_overlap",
            "The mean overlap of each list with the reference's.",
            overlap,
            default=lambda stats, allowed: {"min": allowed.overlap},
        ),
    )

    mass: Share = 0.9
    """The probability that a list must reach."""
    output: str | None = None
    """The output that holds the logits. The default is the first."""

    def resolve_defaults(self, model: ModelInfo) -> "Shortlist":
        rows = [tensor.name for tensor in model.outputs if len(model.shape(tensor.name)) == 2]
        if (output := self.output or model.outputs[0].name) not in rows:
            raise InputError(f"`{output}` is not a row of logits for each sample. Name another with `output`.")
        return replace(self, output=output)

    def decode(self, sample: Sample) -> list[int]:
        probabilities = softmax(sample.output(self.output))
        ranked = np.argsort(-probabilities)
        return ranked[: np.searchsorted(probabilities[ranked].cumsum(), self.mass) + 1].tolist()
