"""2:4 sparsity: of each four neighbouring input channels, every output reads two, as NVIDIA's sparse kernels need."""

from collections.abc import Iterable
from itertools import combinations

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, matches
from calibration.graphs.layers import WeightedLayer, layers_sharing_weights
from calibration.pruning import PrunedWeights, Pruner, from_blocks, restore_variance, to_blocks
from calibration.statistics import InputPatches, Statistics

# The zeros grow in number over the first rounds, and the weights then settle around them.
_GROWING_ROUNDS, _ROUNDS = 15, 30
# The last layer, whose error nothing averages out, stays dense if it is no more than this share of the compute.
_NEGLIGIBLE = 0.01


def _mask(weights: Array, taps: int, share: float) -> Array:
    """Return which weights stay. Of the two smaller weights in each four, this `share` goes, the smallest first."""
    sizes = np.abs(weights).reshape(*weights.shape[:2], -1, 4, taps)
    ranks = np.zeros(sizes.shape, np.int8)
    for first, second in combinations(range(4), 2):
        larger = sizes[..., first, :] > sizes[..., second, :]
        ranks[..., first, :] += larger
        ranks[..., second, :] += ~larger
    smaller = ranks < 2
    if share < 1:
        smaller &= sizes <= np.quantile(sizes[smaller][::7], share)
    return np.asarray(~smaller.reshape(weights.shape))


def _solve_admm(weights: Array, second: Array, taps: int) -> Array:
    """Return the sparse weights whose outputs are nearest, by the alternating direction method of multipliers."""
    spread = np.sqrt(np.einsum("bii->bi", second))[:, None]
    correlation, wanted = second / spread / spread.transpose(0, 2, 1), weights * spread
    inverse = np.linalg.inv(correlation + np.eye(second.shape[1], dtype=np.float32))
    pull, dense, owed = wanted @ correlation, wanted, np.zeros_like(wanted)
    for step in range(1, _ROUNDS + 1):
        if step <= _GROWING_ROUNDS:
            mask = _mask(dense + owed, taps, (step / _GROWING_ROUNDS) ** 3)
        sparse = (dense + owed) * mask
        owed += dense - sparse
        dense = (pull + sparse - owed) @ inverse
    return np.asarray((dense + owed) * mask / spread)


class SparsePruner(Pruner):
    def __init__(self, model: ir.Model, statistics: Statistics, exclude: Iterable[str], *, compensate: bool) -> None:
        super().__init__(model, statistics)
        self._sharing = layers_sharing_weights(self.layers)
        for name, layer in self.layers.items():
            if reason := "excluded by the recipe" if matches(layer.node, exclude) else self._why_dense(layer):
                self.kept_dense[name] = reason
            else:
                self.pruned_weights[name] = {name: self._prune(layer, compensate=compensate)}
                self.chosen.append(name)

    def _why_dense(self, layer: WeightedLayer) -> str | None:
        patches, taps = InputPatches.of(layer), layer.matrix().shape[3]
        if patches is None or layer.groups > 1 or patches.block % (4 * taps):
            return "sparse kernels need input channels in fours, and no groups"
        if layer.name in self._sharing:
            return "its weights are shared"
        if layer.name == list(self.layers)[-1] and self.costs[layer.name] <= _NEGLIGIBLE * sum(self.costs.values()):
            return "it is the last layer, and next to none of the compute"
        return None if self.is_observed(layer) else "there are no statistics for its input"

    def _prune(self, layer: WeightedLayer, *, compensate: bool) -> PrunedWeights:
        inputs, taps = self.inputs_of(layer), layer.matrix().shape[3]
        weights = to_blocks(layer, inputs)
        if not compensate:
            return PrunedWeights(from_blocks(layer, inputs, weights * _mask(weights, taps, 1)).matrix, layer.bias)
        return from_blocks(layer, inputs, restore_variance(layer, inputs, _solve_admm(weights, inputs.second, taps)))
