"""Evens out the channels of a tensor that gets one scale, and moves the difference into the weights that read it.

Across convolutions this is activation-aware channel equalisation, and before a MatMul it is SmoothQuant. Both
leave the float model's outputs as they were.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import networkx as nx
import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Array, Editor, activations, constant, is_constant, name_of, operand, producer_of
from calibration.graphs.layers import InputSlot, WeightedLayer
from calibration.precisions import UINT8
from calibration.quantize.scales import step_size
from calibration.quantize.schemes import PerTensor, Scheme
from calibration.statistics import ChannelStats, Statistics

_Slot = WeightedLayer | InputSlot
# f(x / s) = f(x) / s for a positive s in each channel.
_POINTWISE = frozenset({"Relu", "LeakyRelu", "Identity"})
_SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
# A channel is divided by its peak to the first power, over the weights that read it to the second.
_POWERS = (
    (0.15, 0.15),
    (0.3, 0.3),
    (0.3, 0.7),
    (0.5, 0.2),
    (0.5, 0.5),
    (0.65, 0.35),
    (0.8, 0.2),
    (0.9, 0.1),
    (1.0, 0.0),
)
# And the channels above this quantile of the peaks may be brought down to it.
_CAP_QUANTILE = 0.99
# The weights' noise is estimated from this many of a layer's outputs.
_SAMPLED_OUTPUTS = 64
# Scaling that cannot be folded away costs a Mul at run time, so it must cut the noise by this factor.
_MIN_GAIN_FOR_MUL = 1.5
# Between convolutions it also takes the tensor out of integers, so there the noise must be this share of the power.
_MIN_NOISE_SHARE = 5e-3


@dataclass
class Equalization:
    # What each changed tensor's channels have been divided by.
    folded: dict[str, Array] = field(default_factory=dict)
    # What a tensor is still to be divided by, on its way into the INT8 layers that read it.
    explicit: dict[str, Array] = field(default_factory=dict)
    # What an integer convolution divides its output by, and that output is multiplied by again once it is a float.
    restored: dict[str, Array] = field(default_factory=dict)

    def divisors(self, tensor: str) -> Array | None:
        """Return what the tensor's channels have been divided by when it reaches its Q node."""
        return next((kind[tensor] for kind in (self.folded, self.explicit, self.restored) if tensor in kind), None)


def _scaled_inputs(node: ir.Node, axis: int, shapes: Mapping[str, list[int]]) -> list[ir.Value]:
    """Return the inputs whose channel scaling `node` passes on to its output."""
    inputs = activations(node)
    if node.domain or len(node.outputs) != 1 or not inputs:
        return []
    before, after = (shapes.get(name_of(v), []) for v in (inputs[0], node.outputs[0]))
    if node.op_type in _POINTWISE or (node.op_type in _SPATIAL and axis == 1):
        return inputs
    if node.op_type == "Mul" and axis == -1 and len(inputs) == 2:
        # A gated feed-forward layer: the operand that comes straight from a product carries the scaling.
        return [value for value in inputs if producer_of(value, "MatMul") and len(value.consumers()) == 1][:1]
    if node.op_type in ("Add", "Sub") and len(inputs) == 2:
        return inputs if len({len(v.shape or ()) for v in inputs}) == 1 else []
    if axis == 1 and node.op_type in ("Flatten", "Reshape", "Squeeze", "ReduceMean", "Resize"):
        axes = graph.reduction_axes(node)
        if node.op_type == "ReduceMean" and (axes is None or not before or min(a % len(before) for a in axes) < 2):
            return []
        return inputs[:1] if len(before) > 2 and before[:2] == after[:2] else []
    return []


def _is_channel_vector(value: ir.Value | None, count: int, trailing: int) -> bool:
    array = constant(value)
    return array is not None and array.size == count and array.shape[-1 - trailing :] == (count, *[1] * trailing)


class _ScalingGroup:
    """Tensors that must be scaled together, with the nodes that write into the group and read out of it."""

    def __init__(self, values: list[ir.Value], inner: Collection[ir.Node], axis: int) -> None:
        self.values, self.axis = values, axis
        self.writers = [v for v in values if v.producer() not in inner]
        self.readers = [u for v in values for u in v.uses() if u.node not in inner and u.node.op_type != "Shape"]

    def _same_axis(self, layer: WeightedLayer, value: ir.Value) -> bool:
        return layer.channel_axis == self.axis or len(value.shape or ()) == 2

    def reading_layers(self, layers: Mapping[str, WeightedLayer], count: int) -> list[WeightedLayer] | None:
        found = [layers.get(name_of(node)) if index == 0 else None for node, index in self.readers]
        usable = [x for x in found if x and self._same_axis(x, x.input) and x.input_channels == count]
        return usable if len(usable) == len(found) and not any(v.is_graph_output() for v in self.values) else None

    def writing_slots(self, by_output: Mapping[str, WeightedLayer], count: int) -> list[_Slot] | None:
        """Return the layers and constants that can absorb a division of the channels. None if a writer has none."""
        slots: list[_Slot] = []
        for value in self.writers:
            node, layer = value.producer(), by_output.get(name_of(value))
            trailing = 0 if self.axis == -1 else max(len(value.shape or ()) - 2, 0)
            if layer is not None and self._same_axis(layer, value) and layer.output_channels == count:
                slots.append(layer)
            elif node is None:
                return None
            elif (node.op_type, self.axis) in (("LayerNormalization", -1), ("BatchNormalization", 1)):
                affine = [InputSlot(node, i) for i in (1, 2) if operand(node, i) is not None]
                if not all(_is_channel_vector(node.inputs[i], count, 0) for _, i in affine):
                    return None
                slots += affine
            elif node.op_type == "Mul" and any(_is_channel_vector(v, count, trailing) for v in node.inputs):
                slots.append(InputSlot(node, int(is_constant(node.inputs[1]))))
            else:
                return None
        return slots


def _find_groups(model: ir.Model, axis: int, statistics: Statistics, seeds: Collection[str]) -> Iterator[_ScalingGroup]:
    links, inner = nx.Graph(), set()
    values = {name_of(v): v for v in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs))}
    links.add_nodes_from(seeds)
    for node in model.graph:
        for value in _scaled_inputs(node, axis, statistics.shapes):
            links.add_edge(name_of(value), name_of(node.outputs[0]))
            inner.add(node)
    order = {name: index for index, name in enumerate(values)}
    components = [sorted(c, key=order.__getitem__) for c in nx.connected_components(links) if not c.isdisjoint(seeds)]
    for names in sorted(components, key=lambda names: order[names[0]]):
        yield _ScalingGroup([values[name] for name in names], inner, axis)


@dataclass(frozen=True)
class _NoiseModel:
    """Estimates the quantisation noise in one layer's output."""

    channels: ChannelStats
    power: Array  # (inputs,) the input's mean square
    gain: Array  # (inputs,) the sum of the squared weights that read each
    largest: Array  # (groups, some outputs, inputs) the largest weight over the taps
    weights: float  # how many weights each of those stands for

    @classmethod
    def of(cls, layer: WeightedLayer, channels: ChannelStats) -> Self:
        matrix = layer.matrix()
        some = matrix[:, :: max(matrix.shape[1] // _SAMPLED_OUTPUTS, 1)]
        weight = matrix.shape[3] * matrix.shape[1] / some.shape[1]
        return cls(channels, channels.mean_squares(), input_gain(matrix), _max_over_taps(some), weight)

    def noise(self, divisors: Array, scheme: Scheme) -> float:
        """Return the output's noise over its power, from rounding the input and the weights."""
        low, high = min((self.channels.low / divisors).min(), 0), max((self.channels.high / divisors).max(), 0)
        step = step_size(low, high, scheme.activations.format)
        from_input = (self.gain * np.minimum(step**2 / 12 * divisors**2, self.power)).sum()
        grouped = divisors.reshape(len(self.largest), 1, -1).astype(np.float32)
        steps = (self.largest * grouped).max(axis=2).astype(np.float64) / scheme.weights.limit
        if isinstance(scheme.weights.granularity, PerTensor):
            steps = np.full_like(steps, steps.max())
        power = (self.power / divisors**2).reshape(len(self.largest), -1).sum(axis=1)
        # Error-compensating rounding takes out most of the weights' share.
        from_weights = 0.3 * self.weights * ((steps**2).sum(axis=1) * power).sum() / 12
        return float((from_input + from_weights) / ((self.gain * self.power).sum() or 1))


def _max_over_taps(matrix: Array) -> Array:
    result = np.abs(matrix[..., 0])
    for tap in range(1, matrix.shape[3]):
        np.maximum(result, np.abs(matrix[..., tap]), out=result)
    return np.asarray(result)


def input_gain(matrix: Array) -> Array:
    return np.asarray(np.einsum("goit,goit->gi", matrix, matrix).reshape(-1), np.float64)


def _apply_floor(values: Array) -> Array:
    """Raise the smallest values: a channel that was nearly silent in calibration must not be scaled to full range."""
    live = values[values > 0]
    return np.maximum(values, np.median(live) / 8) if len(live) else np.ones_like(values)


def _merge_peaks(peaks: list[Array]) -> Array:
    return _apply_floor(np.max([peak / (peak.max() or 1) for peak in peaks], axis=0))


def _best_divisors(readers: list[_NoiseModel], scheme: Scheme, worth: float, harm: float = 0) -> Array | None:
    """Return divisors fitted to half the data, if they help on all of it: a rarely active channel's peak is chance."""
    half, whole = [r.channels.fitting_peak for r in readers], [r.channels.peak for r in readers]
    peaks, weights = _merge_peaks(half), _apply_floor(np.sqrt(sum(r.gain / (r.gain.sum() or 1) for r in readers)))

    def noise(divisors: Array) -> float:
        return sum(reader.noise(divisors, scheme) for reader in readers)

    def capped(start: Array, seen: list[Array]) -> Array:
        left = _merge_peaks([peak / start for peak in seen])
        return np.asarray(start * np.maximum(left / np.quantile(left, _CAP_QUANTILE), 1), np.float32)

    powers = (peaks**first / weights**second for first, second in _POWERS)
    ones = np.ones_like(peaks)
    evened = min(((c / np.exp(np.log(c).mean())).astype(np.float32) for c in powers), key=noise)
    # A cap only ever shrinks a channel, so one that has proved itself is then set from all of the data.
    scored = [(noise(capped(start, half)), capped(start, whole)) for start in (ones, evened)]
    least, best = min([(noise(evened), evened), *scored], key=lambda pair: pair[0])
    return best if least * worth < noise(ones) > harm * len(readers) else None


def scale_inputs(matrix: Array, divisors: Array) -> Array:
    return np.asarray(matrix * divisors.reshape(len(matrix), 1, -1, 1))


def readers_of(
    layers: Mapping[str, WeightedLayer], chosen: Collection[str], statistics: Statistics
) -> dict[str, list[WeightedLayer]]:
    """Return the chosen layers, by the tensor that they read."""
    readers: dict[str, list[WeightedLayer]] = {}
    for layer in layers.values():
        if layer.name in chosen and statistics.channels[name_of(layer.input)].axis == layer.channel_axis:
            readers.setdefault(name_of(layer.input), []).append(layer)
    return readers


def fold_scales(
    model: ir.Model,
    layers: Mapping[str, WeightedLayer],
    readers: Mapping[str, list[WeightedLayer]],
    statistics: Statistics,
    divisors_for: Callable[[list[str]], Array | None],
) -> tuple[dict[str, Array], set[str]]:
    """Divide each group of tensors whose writers can absorb that, in place.

    `divisors_for` gets those of the group that `readers` read. Returns each changed tensor's divisors, and all the
    tensors that could have been changed.
    """
    editor = Editor(model)
    folded: dict[str, Array] = {}
    by_output = {name_of(layer.output): layer for layer in layers.values()}
    foldable: set[str] = set()
    for axis in (1, -1):
        seeds = {name for name in readers if statistics.channels[name].axis == axis} - foldable
        # Last group first: a layer's rows are then already scaled by how much each of its outputs matters.
        for group in reversed(list(_find_groups(model, axis, statistics, seeds))):
            names = list(map(name_of, group.values))
            tensors = [name for name in names if name in readers]
            count = len(statistics.channels[tensors[0]].low)
            reading, slots = group.reading_layers(layers, count), group.writing_slots(by_output, count)
            if reading is None or slots is None or foldable.intersection(names):
                continue
            foldable.update(names)
            if (divisors := divisors_for(tensors)) is not None:
                _fold(editor, reading, slots, divisors)
                folded |= dict.fromkeys(names, divisors)
                folded |= {name_of(s.node.outputs[0]): divisors for s in slots if isinstance(s, WeightedLayer)}
    return folded, foldable


def equalize(
    model: ir.Model,
    layers: Mapping[str, WeightedLayer],
    chosen: Collection[str],
    statistics: Statistics,
    scheme: Scheme,
) -> Equalization:
    """Rescale `model` in place for the sake of the `chosen` layers."""
    readers = readers_of(layers, chosen, statistics)

    def divisors_for(tensors: list[str], worth: float = 1.0, harm: float = 0) -> Array | None:
        found = [_NoiseModel.of(layer, statistics.channels[name]) for name in tensors for layer in readers[name]]
        return _best_divisors(found, scheme, worth, harm)

    folded, foldable = fold_scales(model, layers, readers, statistics, divisors_for)
    result = Equalization(folded)
    for name in [name for name in readers if name not in foldable]:
        costly = statistics.channels[name].axis == 1 and not scheme.fuses_activations
        if (divisors := divisors_for([name], _MIN_GAIN_FOR_MUL, _MIN_NOISE_SHARE if costly else 0)) is not None:
            result.explicit[name] = divisors
    return result


def output_divisors(channels: ChannelStats, floor: float, importance: Array) -> Array | None:
    """Return each channel's peak, if one scale would harm this convolution output, which only an activation reads."""
    low, high = np.clip(channels.low, floor, 0), np.maximum(channels.high, 0)
    peaks = _apply_floor(np.maximum(high, -low))

    def noise(divisors: Array) -> float:
        step = ((high / divisors).max() - (low / divisors).min()) / UINT8.largest
        return float(importance @ (step * divisors) ** 2 / 12)

    channel, values, counts = channels.histogram.points()
    power = (importance[channel] * counts) @ np.maximum(values, 0) ** 2 / channels.histogram.sampled
    harmful = noise(np.ones_like(peaks)) > max(_MIN_GAIN_FOR_MUL * noise(peaks), _MIN_NOISE_SHARE * power)
    return (peaks / peaks.max()).astype(np.float32) if harmful else None


def _fold(editor: Editor, readers: list[WeightedLayer], slots: list[_Slot], divisors: Array) -> None:
    """Divide what `slots` write by `divisors`, and multiply the weights of `readers` to match, in place."""
    for layer in readers:
        layer.set_matrix(editor, scale_inputs(layer.matrix(), divisors))
    for slot in slots:
        if isinstance(slot, WeightedLayer):
            slot.set_matrix(editor, slot.matrix() / divisors.reshape(slot.groups, -1, 1, 1))
            slot.set_bias(editor, slot.bias / divisors)
        else:
            node, index = slot
            array = constant(node.inputs[index])
            assert array is not None
            editor.set_input(node, index, array / divisors.reshape(array.shape), name_of(node.inputs[index]))
    # Dropped as they fall out of use, or a large model would be held several times over.
    weights = editor.model.graph.initializers
    for name in [name for name, value in weights.items() if not value.uses() and not value.is_graph_output()]:
        del weights[name]
