"""Removes the channels that the others can best stand in for."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, Editor, matches, tidy
from calibration.graphs.layers import WeightedLayer, find_layers
from calibration.pruning import InputMoments, PrunedWeights, Pruner, from_blocks, restore_variance, to_blocks
from calibration.pruning.groups import ChannelGroup, find_groups, remove_channels
from calibration.statistics import Statistics

# Channels go a few at a time, since two that stand in for each other cannot both go.
_ROUNDS = 8
# Kernels work on so many channels at once, so a width in between saves nothing.
_MULTIPLES = (16, 8)


class _ChannelReader:
    """A layer that reads the group, with its weights solved again as channels go."""

    def __init__(self, layer: WeightedLayer, inputs: InputMoments) -> None:
        self.layer, self.inputs, self._taps = layer, inputs, layer.matrix().shape[3]
        self.weights = to_blocks(layer, inputs).astype(np.float64)
        self._inverse = np.linalg.inv(inputs.second.astype(np.float64))
        self._power = float(((self.weights @ inputs.second) * self.weights).sum()) or 1.0

    def losses(self, kept: Array) -> Array:
        """Return the share of the outputs' variance that removing each of the `kept` channels alone would cost."""
        blocks, outputs, size = self.weights.shape
        block, place = np.divmod(kept, size // self._taps)
        own = self._inverse.reshape(blocks, -1, self._taps, size // self._taps, self._taps)[block, place, :, place]
        weights = self.weights.reshape(blocks, outputs, -1, self._taps)[block, :, place]
        return np.asarray(((weights @ np.linalg.inv(own)) * weights).sum(axis=(1, 2)) / self._power)

    def remove(self, channels: Array) -> None:
        """Zero these channels' weights and update the others to make up for them, as Optimal Brain Surgeon does."""
        columns = (channels[:, None] * self._taps + np.arange(self._taps)).ravel()
        block, place = np.divmod(columns, self.weights.shape[2])
        for index in np.unique(block):
            gone, inverse = place[block == index], self._inverse[index]
            standing_in = np.linalg.solve(inverse[np.ix_(gone, gone)], inverse[gone])
            self.weights[index] -= self.weights[index][:, gone] @ standing_in
            inverse -= inverse[:, gone] @ standing_in
            self.weights[index][:, gone] = 0

    def result(self) -> PrunedWeights:
        return from_blocks(self.layer, self.inputs, restore_variance(self.layer, self.inputs, self.weights))


def _pruned_width(width: int, share: float) -> int:
    wanted = width * (1 - share)
    multiple = next((size for size in _MULTIPLES if width - wanted >= size <= wanted), 1)
    return max(round(wanted / multiple) * multiple, 1)


class ChannelPruner(Pruner):
    def __init__(
        self, model: ir.Model, statistics: Statistics, exclude: Iterable[str], share: float, *, compensate: bool
    ) -> None:
        super().__init__(model, statistics)
        # Each group's first writer, and the channels that stay.
        self._kept: dict[str, tuple[str, Array]] = {}
        costs = dict(self.costs)
        for group in find_groups(self.layers):
            width = _pruned_width(group.width, share)
            if any(matches(layer.node, exclude) for layer in group.writers):
                group.obstacle = "excluded by the recipe"
            elif not all(map(self.is_observed, group.readers)) or not group.readers:
                group.obstacle = group.obstacle or "there are no statistics for them"
            if group.obstacle or width >= group.width:
                why = f"its channels stay: {group.obstacle or 'there are too few'}"
                self.kept_dense |= {layer.name: why for layer in group.writers}
                continue
            name = group.readers[0].name
            prune = self._prune_and_refit if compensate else _prune_by_magnitude
            kept, self.pruned_weights[name] = prune(group, width)
            self.chosen.append(name)
            self._kept[name] = group.writers[0].name, kept
            self.costs[name] = sum(costs[layer.name] for layer in (*group.writers, *group.readers))

    def _prune_and_refit(self, group: ChannelGroup, width: int) -> tuple[Array, dict[str, PrunedWeights]]:
        readers = [_ChannelReader(layer, self.inputs_of(layer)) for layer in group.readers]
        kept = np.arange(group.width)
        for left in np.linspace(group.width, width, _ROUNDS + 1).round().astype(int)[1:]:
            order = kept[np.argsort(-sum(reader.losses(kept) for reader in readers), kind="stable")]
            kept = np.sort(order[:left])
            for reader in readers:
                reader.remove(order[left:])
        return kept, {reader.layer.name: reader.result() for reader in readers}

    def finish(self, chosen: Collection[str]) -> ir.Model:
        model = self.apply_zeros(chosen)
        editor, kept = Editor(model), dict(self._kept[name] for name in chosen)
        for group in find_groups(find_layers(model)):
            for layer in (layer for layer in group.writers if layer.name in kept):
                remove_channels(editor, group, kept[layer.name])
        return tidy(model)


def _prune_by_magnitude(group: ChannelGroup, width: int) -> tuple[Array, dict[str, PrunedWeights]]:
    """Keep the channels with the largest weights into and out of them, and change no other weight."""
    written = sum((layer.matrix() ** 2).sum(axis=(0, 2, 3)) for layer in group.writers)
    read = sum((layer.matrix() ** 2).sum(axis=(0, 1, 3)) for layer in group.readers)
    kept = np.sort(np.argsort(-np.multiply(written, read), kind="stable")[:width])
    mask = np.isin(np.arange(group.width), kept)[:, None]
    return kept, {layer.name: PrunedWeights(layer.matrix() * mask, layer.bias) for layer in group.readers}
