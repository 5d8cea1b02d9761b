"""Post-training pruning: weights are removed, and the rest are solved again from the inputs' second moments."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibration.graphs.cost import macs
from calibration.graphs.graph import Array, Editor, tidy
from calibration.graphs.layers import WeightedLayer, find_layers
from calibration.graphs.session import Session
from calibration.statistics import InputPatches, Statistics

# An output that has lost more than this would only have its noise amplified.
_MAX_GAIN = 2


@dataclass(frozen=True)
class InputMoments:
    """A layer's inputs in blocks: `[blocks, size]` of means, and `[blocks, size, size]` of damped second moments."""

    mean: Array
    second: Array


@dataclass(frozen=True)
class PrunedWeights:
    """A layer's weights as `Layer.matrix` has them, with zeros for those that are removed."""

    matrix: Array
    bias: Array


def to_blocks(layer: WeightedLayer, inputs: InputMoments) -> Array:
    """Return the layer's weights as `[blocks, outputs, size]`."""
    return np.ascontiguousarray(layer.matrix().reshape(layer.output_channels, *inputs.mean.shape).transpose(1, 0, 2))


def from_blocks(layer: WeightedLayer, inputs: InputMoments, blocks: Array) -> PrunedWeights:
    """Undo `to_blocks`, and choose the bias that keeps each output's mean."""
    lost = np.einsum("bos,bs->o", to_blocks(layer, inputs) - blocks, inputs.mean)
    return PrunedWeights(blocks.transpose(1, 0, 2).reshape(layer.matrix().shape), layer.bias + lost)


def _variances(blocks: Array, inputs: InputMoments) -> Array:
    return np.asarray(((blocks @ inputs.second) * blocks).sum(axis=(0, 2)))


def restore_variance(layer: WeightedLayer, inputs: InputMoments, blocks: Array) -> Array:
    """Scale `blocks` so that each output varies as much as before. Least squares shrinks it, layer after layer."""
    before, after = _variances(to_blocks(layer, inputs), inputs), _variances(blocks, inputs)
    gains = np.sqrt(np.divide(before, after, out=np.ones_like(after), where=after > 0))
    return np.asarray(blocks * np.minimum(gains, _MAX_GAIN)[:, None])


class Pruner:
    """A subclass fills in `chosen` and their `pruned_weights`. Each is a set of layers, named after one of them."""

    def __init__(self, model: ir.Model, statistics: Statistics) -> None:
        self.model, self.statistics = model, statistics
        self.layers = find_layers(model)
        self.costs = macs(model, statistics.shapes)
        self.pruned_weights: dict[str, dict[str, PrunedWeights]] = {}
        self.chosen: list[str] = []
        # Why each layer that is left whole is.
        self.kept_dense: dict[str, str] = {}

    def is_observed(self, layer: WeightedLayer) -> bool:
        patches = InputPatches.of(layer)
        return patches is not None and patches.key in set(self.statistics.moments)

    def inputs_of(self, layer: WeightedLayer) -> InputMoments:
        patches = InputPatches.of(layer)
        assert patches is not None
        moments = self.statistics.moments[patches.key]
        second = moments.second(centred=layer.bias_slot is not None)
        diagonal = np.arange(second.shape[1])
        variance = np.maximum(second[:, diagonal, diagonal], 0)
        # The fewer rows for each input, the less of the correlation is real.
        damping = 0.003 + 0.1 * len(diagonal) / max(moments.rows, 1)
        second[:, diagonal, diagonal] = variance * (1 + damping) + 1e-5 * variance.mean() + 1e-20
        return InputMoments(moments.mean, second)

    def apply_zeros(self, chosen: Collection[str], part: ir.Model | None = None) -> ir.Model:
        """Return a copy that computes what the pruned model does, with every shape as it was."""
        model = (part or self.model).clone()
        editor, layers = Editor(model), find_layers(model)
        for name, refit in (item for each in chosen for item in self.pruned_weights[each].items()):
            if name in layers:
                layers[name].set_matrix(editor, refit.matrix)
                layers[name].set_bias(editor, refit.bias)
        return tidy(model)

    def session(self, chosen: Collection[str], device: str, part: ir.Model | None = None) -> Session:
        return Session(self.apply_zeros(chosen, part), device)

    def finish(self, chosen: Collection[str]) -> ir.Model:
        return self.apply_zeros(chosen)
