"""The quantiser: a float model and its statistics in, a Q/DQ model out. It reads no data."""

import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calibration import GraphError, half
from calibration.graphs.activations import activation_of
from calibration.graphs.cost import macs
from calibration.graphs.embedding_tables import find_tables
from calibration.graphs.graph import Array, activations, deduplicate, matches, name_of, raise_opset, sole_consumer, tidy
from calibration.graphs.layers import WeightedLayer, find_layers, layers_sharing_weights
from calibration.graphs.session import Session
from calibration.precisions import FP32
from calibration.quantize import embeddings
from calibration.quantize.equalize import Equalization, equalize, input_gain, output_divisors, scale_inputs
from calibration.quantize.placement import (
    QdqPlacement,
    after_fused_relu,
    in_attention,
    kernel_output,
    multiplies_activations,
    place,
    unprofitable_layers,
    why_unsupported,
)
from calibration.quantize.qdq import QdqWriter, check_writable, shield_float_layers
from calibration.quantize.scales import Distribution, QuantGrid, choose_range
from calibration.quantize.schemes import SCHEMES, Scheme
from calibration.quantize.weights import QuantizedWeights, quantize_weights
from calibration.rewrites import packed
from calibration.statistics import InputPatches, RequiredStats, Statistics

# An error in a channel of their input is one in the same channel of their output.
_CHANNELWISE = frozenset({"Relu", "Clip", "Add", "MaxPool", "HardSwish", "Gelu", "Mul"})
# Dynamic quantisation is slower, so it must halve the noise power.
_MIN_DYNAMIC_GAIN = 1.41
# One row is seldom as lopsided as a whole tensor, so its range leans to one side by no more than this.
_MAX_LEAN = 4


@dataclass(frozen=True)
class Int8Settings:
    method: str = "mse"
    percentile: float = 99.99
    equalize: bool = True
    correct_bias: bool = True
    compensate: bool = True
    # Whether MatMul and Gemm find each input row's range at run time: "static", "dynamic", or "auto" for each input.
    mode: str = "auto"
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    # Largest magnitudes from elsewhere, by tensor, which replace the measured ranges.
    ranges: Mapping[str, float] = field(default_factory=dict)


def needs(model: ir.Model) -> RequiredStats:
    """Ask for all that any scheme, method or choice of layers can need to know about `model`."""
    layers = find_layers(model)
    everything = layers.keys() | {name_of(node) for node in model.graph if multiplies_activations(node)}
    result = RequiredStats(moments=frozenset(filter(None, map(InputPatches.of, layers.values()))))
    result |= embeddings.needs(model)
    for scheme in SCHEMES.values():
        result |= RequiredStats(histograms=place(model, scheme, everything).axes)
    # Leaving a layer in float can change which operand of an Add is the skip.
    adds = [node for node in model.graph if node.op_type == "Add" and len(activations(node)) == 2]
    spatial = [n for n in adds if any(result.histograms.get(name_of(v)) == 1 for v in n.inputs)]
    return result | RequiredStats(histograms={name_of(v): 1 for node in spatial for v in node.inputs})


class Quantizer:
    """Does the work that all choices of layers share once, so that `emit` is cheap enough to search with."""

    def __init__(self, model: ir.Model, statistics: Statistics, scheme: Scheme, settings: Int8Settings) -> None:
        check_writable(scheme)
        self.model = model.clone()
        self.statistics = statistics
        self.scheme = scheme
        self.settings = settings
        self.layers = find_layers(self.model)
        self.costs = macs(self.model, statistics.shapes)
        self._excluded = {name_of(node) for node in self.model.graph if matches(node, settings.exclude)}
        self.tables = embeddings.large_tables(self.model, self._excluded) if scheme.tables else []
        # Why each compute node that stays in float does.
        self.kept_in_float = self._reasons_for_float()
        self.chosen = [name for name in self.costs if name not in self.kept_in_float]
        for head in (head for table in self.tables for head in table.heads):
            del self.kept_in_float[name_of(head)]
        self.equalization = Equalization()
        products = [name for name in self.chosen if name in self.layers and not self.layers[name].is_conv]
        self.dynamic = set(products) if scheme.dynamic and settings.mode == "dynamic" else set()
        self._values = ir.convenience.create_value_mapping(self.model.graph)
        unobserved = {name_of(n) for n in self.model.graph if not self._is_observed(kernel_output(n, scheme))}
        # The nodes that are not to be integer kernels between layers.
        self._float_nodes = self._excluded | unobserved
        # Weights that several layers read are stored once, so they are fitted to none of them.
        self._sharing = layers_sharing_weights(self.layers)
        if settings.equalize:
            self._equalize()
        self._importance = self._weigh_channels()
        if settings.equalize and scheme.integers_only:
            self._equalize_outputs()
        self._grids: dict[tuple[tuple[str, ...], tuple[bool, ...]], QuantGrid] = {}
        self._moments_lock = Lock()
        # Dynamic layers too have a grid here, which says how coarse their input is.
        grids = self._choose_grids(place(self.model, scheme, self.chosen, self._float_nodes))
        if scheme.dynamic and settings.mode == "auto" and not settings.ranges:
            self.dynamic = {name for name in products if self._prefers_dynamic(name_of(self.layers[name].input), grids)}
        layers = [self.layers[name] for name in self.chosen if name in self.layers]
        offset = [x.name for x in layers if x.node.op_type == "ConvTranspose" and grids[name_of(x.input)].zero_point]
        self.leave_in_float(dict.fromkeys(offset, "the target has no INT8 ConvTranspose for inputs below zero"))
        # One BLAS thread for each layer makes the result the same on any number of cores.
        with threadpool_limits(1), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            rounded = pool.map(lambda layer: self._round(layer, grids[name_of(layer.input)]), layers)
            self._weights = {layer.name: weights for layer, weights in zip(layers, rounded, strict=True)}

    def _is_observed(self, value: ir.Value) -> bool:
        channels = self.statistics.channels.get(name_of(value))
        return channels is not None and bool(np.isfinite(channels.peak).all())

    def _equalize(self) -> None:
        own = {name: layer for name, layer in self.layers.items() if name not in self._sharing}
        self.equalization = equalize(self.model, own, self.chosen, self.statistics, self.scheme)
        explicit = self.equalization.explicit
        # A tensor that a skip, attention or a shared layer reads too has its one scale for every reader.
        for (node, _), tensor in self._place(self.chosen).edges.items():
            if node not in own:
                explicit.pop(tensor, None)
        self._float_nodes |= {name_of(self._values[name].producer()) for name in explicit}
        for name in self._place(self.chosen).outputs:
            explicit.pop(name, None)

    def _equalize_outputs(self) -> None:
        for name in self.chosen:
            layer = self.layers.get(name)
            found = activation_of(layer.output) if layer and layer.is_conv and name not in self._sharing else None
            if found is None or after_fused_relu(found.input) is not found.input:
                continue
            tensor, channels = name_of(found.input), self.statistics.channels[name_of(found.input)]
            importance = self._importance_of(tensor)
            if (divisors := output_divisors(channels, found.flat_below, importance)) is not None:
                self.equalization.restored[tensor] = divisors
                self._importance[tensor] = importance * divisors**2
                self._float_nodes.add(name_of(found.nodes[-1]))

    def _reasons_for_float(self) -> dict[str, str]:
        disfavoured = unprofitable_layers(self.layers, self.scheme, self.costs)
        reasons: dict[str, str | None] = {}
        tied = {head for table in find_tables(self.model) for head in table.heads}
        for node in self.model.graph.all_nodes():
            name = name_of(node)
            if name not in self.costs:
                continue
            layer, forced = self.layers.get(name), matches(node, self.settings.include)
            if name in self._excluded:
                reasons[name] = "excluded by the recipe"
            elif node.graph is not self.model.graph:
                reasons[name] = "inside an If, Loop or Scan"
            elif node in tied:
                reasons[name] = "its weights are an embedding table's"
            elif layer is None and not multiplies_activations(node):
                reasons[name] = f"this form of {node.op_type} has no {self.scheme.weights.format.name.upper()} kernel"
            elif layer is None and not (forced or (self.scheme.attention and in_attention(node))):
                reasons[name] = "a product of two activations"
            else:
                reason = why_unsupported(layer, self.scheme) if layer else None
                reasons[name] = reason or (None if forced else disfavoured.get(name)) or self._why_unobserved(node)
        return {name: reason for name, reason in reasons.items() if reason}

    def _why_unobserved(self, node: ir.Node) -> str | None:
        writes = self.scheme.integers_only and node.op_type == "Conv"
        for value in activations(node) + ([after_fused_relu(node.outputs[0])] if writes else []):
            if value.name not in self.statistics.channels:
                return f"there are no statistics for {value.name}"
            if not self._is_observed(value):
                return f"{value.name} was not finite during calibration"
        return None

    def _prefers_dynamic(self, tensor: str, grids: Mapping[str, QuantGrid]) -> bool:
        """Whether a typical batch spans so much less than the fixed range that finding each row's is worth the time."""
        channels, divisors = self.statistics.channels[tensor], self._divisors(tensor)
        before, after = (max((channels.high / d).max(), 0) - min((channels.low / d).min(), 0) for d in (1, divisors))
        typical = np.sqrt(channels.spans / max(self.statistics.batches, 1)) * after / (before or 1)
        return bool(0 < typical * _MIN_DYNAMIC_GAIN < (grids[tensor].format.levels - 1) * grids[tensor].scale)

    def _depth(self, tensor: str) -> float:
        """Return how far below zero a row's range reaches, as a multiple of how far above. 0 if none is negative."""
        channels, divisors = self.statistics.channels[tensor], self._divisors(tensor)
        low, high = float((channels.low / divisors).min()), float((channels.high / divisors).max())
        return float(np.clip(-low / max(high, 1e-30), 1 / _MAX_LEAN, _MAX_LEAN)) if low < 0 else 0.0

    def _place(self, chosen: Collection[str]) -> QdqPlacement:
        return place(self.model, self.scheme, {n for n in chosen if n not in self.dynamic}, self._float_nodes)

    def _divisors(self, name: str) -> Array:
        """Return what the tensor's channels have been divided by when it reaches its Q node."""
        count = len(self.statistics.channels[name].low)
        divisors = self.equalization.divisors(name)
        return np.ones(count, np.float32) if divisors is None or len(divisors) != count else divisors

    def _matrix(self, layer: WeightedLayer) -> Array:
        explicit = self.equalization.explicit.get(name_of(layer.input))
        return layer.matrix() if explicit is None else scale_inputs(layer.matrix(), explicit)

    def _weigh_channels(self) -> dict[str, Array]:
        """Return how strongly the layers downstream read each channel of each tensor."""
        importance: dict[str, Array] = {}
        for node in reversed(self.model.graph):
            layer = self.layers.get(name_of(node))
            if layer is not None:
                gain = input_gain(self._matrix(layer))
                gain /= gain.mean() or 1
            elif node.op_type in _CHANNELWISE and node.outputs[0].name in importance:
                gain = importance[name_of(node.outputs[0])]
                if (divisors := self.equalization.explicit.get(name_of(node.outputs[0]))) is not None:
                    gain = gain / divisors**2
            else:
                continue
            for name in map(name_of, activations(node)):
                before = importance.get(name)
                importance[name] = gain + before if before is not None and before.shape == gain.shape else gain
        return importance

    def _floor(self, name: str, placement: QdqPlacement) -> Array | None:
        """Return each channel's value below which the only reader of the quantised tensor gives the same result."""
        value, channels = self._values[name], self.statistics.channels
        readers = [n for n, i in value.uses() if name in placement.outputs or (name_of(n), i) in placement.edges]
        if name in placement.outputs and (found := activation_of(value)):
            return np.full(len(channels[name].low), found.flat_below)
        if len(readers) != 1 or value.is_graph_output():
            return None
        node = readers[0]
        if node.op_type == "Add" and sole_consumer(node.outputs[0], "Relu"):
            other = channels.get(name_of(node.inputs[1 - node.inputs.index(value)]))
            if other is not None and other.high.shape == channels[name].high.shape:
                return np.asarray(-np.maximum(other.high, 0))
        return None

    def _importance_of(self, name: str) -> Array:
        importance, count = self._importance.get(name), len(self.statistics.channels[name].low)
        return importance if importance is not None and len(importance) == count else np.ones(count)

    def _distribution(self, name: str, floor: Array | None) -> Distribution:
        return Distribution.of(self.statistics.channels[name], self._divisors(name), self._importance_of(name), floor)

    def _choose_grids(self, placement: QdqPlacement) -> dict[str, QuantGrid]:
        settings = self.settings
        result = {}
        for group in placement.scale_groups():
            if missing := [name for name in group if name not in self.statistics.channels]:
                raise GraphError(f"there are no statistics for {missing[0]}. Calibrate the model that is quantised.")
            floors = [self._floor(name, placement) for name in group]
            key = (group, tuple(floor is None for floor in floors))
            if key not in self._grids:
                if given := [settings.ranges[name] for name in group if name in settings.ranges]:
                    high = max(given)
                    low = -high if any(self.statistics.channels[name].low.min() < 0 for name in group) else 0.0
                else:
                    data = Distribution.concatenate(list(map(self._distribution, group, floors)))
                    low, high = choose_range(data, settings.method, self.scheme.activations.format, settings.percentile)
                self._grids[key] = QuantGrid.covering(low, high, self.scheme)
            result.update(dict.fromkeys(group, self._grids[key]))
        return result

    def _round(self, layer: WeightedLayer, grid: QuantGrid) -> QuantizedWeights:
        patches, name = InputPatches.of(layer), name_of(layer.input)
        with self._moments_lock:
            moments = self.statistics.moments.get(patches.key) if patches else None
        divisors = self.equalization.divisors(name)
        return quantize_weights(
            self._matrix(layer),
            layer.bias if layer.bias_slot else None,
            self.scheme,
            input_scale=grid.scale,
            moments=moments,
            divisors=np.ones(layer.input_channels, np.float32) if divisors is None else divisors,
            compensate=self.settings.compensate and layer.name not in self._sharing,
            correct_bias=self.settings.correct_bias,
        )

    def leave_in_float(self, reasons: Mapping[str, str]) -> None:
        """Take these layers out of `chosen`."""
        self.kept_in_float |= reasons
        self.chosen = [name for name in self.chosen if name not in reasons]

    def histograms(self, chosen: Collection[str]) -> Iterator[dict[str, Any]]:
        """Yield a summary of each quantised tensor, as its Q node sees it."""
        placement = self._place(chosen)
        for name, grid in self._choose_grids(placement).items():
            yield {"tensor": name} | self._distribution(name, self._floor(name, placement)).summary(grid)

    def emit(self, chosen: Collection[str], part: ir.Model | None = None) -> ir.Model:
        """Return a copy of the model, or of a `part` of it, with the `chosen` nodes in INT8 and the rest in FP32."""
        model = (part or self.model).clone()
        placement = self._place(chosen)
        grids = self._choose_grids(placement)
        writer = QdqWriter(model, self.scheme, self.equalization)
        layers = [layer for name, layer in find_layers(model).items() if name in chosen]
        inputs = {layer.name: name_of(layer.input) for layer in layers}
        writer.write_activations(placement, grids)
        for layer in layers:
            if layer.name in self.dynamic:
                writer.write_dynamic(layer, self._weights[layer.name], self._depth(inputs[layer.name]))
            else:
                scale = grids[inputs[layer.name]].scale if self.scheme.integers_only else None
                writer.write_weights(layer, self._weights[layer.name], scale)
        if part is None:
            embeddings.quantize(model, [table.name for table in self.tables], self.statistics, self.scheme)
        return deduplicate(model) if self._sharing else tidy(model)

    def session(self, chosen: Collection[str], device: str, part: ir.Model | None = None) -> Session:
        """Return a session of `emit`'s model: with real integer kernels if they are the target's, else simulated."""
        model = shield_float_layers(packed.rewrite(self.emit(chosen, part)))
        return Session(model, device, simulate=not self.scheme.integers_only)

    def finish(self, chosen: Collection[str]) -> half.Converted:
        """Return the model of `emit`, with the remainder in the scheme's float format."""
        model = self.emit(chosen)
        if self.scheme.float_format == FP32:
            return half.Converted(model, {})
        peaks = self.statistics.peaks(self.equalization.folded)
        # Q/DQ takes FP16 from opset 19.
        return half.convert(raise_opset(model, 19), self.scheme.float_format.name, peaks=peaks)
