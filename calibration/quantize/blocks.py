"""Weight-only quantisation: 4 bits, or 8, with a scale for each block of a layer's inputs. It reads no data."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from calibration import half
from calibration.graphs import graph
from calibration.graphs.cost import macs
from calibration.graphs.graph import Array, Editor, deduplicate, matches, name_of, operand, raise_opset, tidy
from calibration.graphs.layers import WeightedLayer, find_layers, layers_sharing_weights
from calibration.graphs.precision import data_type
from calibration.graphs.session import Session
from calibration.precisions import FP16, FP32, INT4, INT8, UINT4, Precision
from calibration.quantize import embeddings
from calibration.quantize.equalize import fold_scales, readers_of
from calibration.quantize.scales import round_scale
from calibration.quantize.schemes import Scheme
from calibration.quantize.weights import round_compensating, uncompensated_power
from calibration.rewrites import packed
from calibration.statistics import InputPatches, Statistics
from calibration.statistics.moments import Moments

# Blocked DequantizeLinear starts here.
OPSET = 21
# In 8 bits, blocks smaller than the second gain nothing.
_MIN_BLOCK, _WIDE_BLOCK = 32, 64
# An input channel is divided by its magnitude to one of these powers, judged on so many of each layer's outputs.
_POWERS, _SAMPLED_OUTPUTS = (0.0, 0.15, 0.3, 0.45, 0.6), 96
# The shares of a block's range that its grid may cover.
_RANGES = np.linspace(1.08, 0.66, 15, dtype=np.float32)
# It limits how far compensation moves a weight. Blocks of 4 bits do better with more of it than INT8 has.
_DAMPING = 0.1


@dataclass(frozen=True)
class BlockSettings:
    block: int = 64
    scale: bool = True
    compensate: bool = True
    exclude: tuple[str, ...] = ()


@dataclass(frozen=True)
class BlockWeights:
    """A layer's quantised weights: `[outputs, inputs]` of integers, and `[outputs, blocks]` of the rest."""

    integers: Array
    scales: Array
    stored: Precision
    zeros: Array | None = None


def _limits(stored: Precision) -> tuple[float, float]:
    return (-stored.largest - (stored == INT4) if stored.signed else 0), stored.largest


def _minmax_grid(blocks: Array, stored: Precision) -> tuple[Array, Array]:
    """Return the scale and the zero point that cover each block. A signed format's zero point is 0."""
    least, most = np.minimum(blocks.min(axis=-1, keepdims=True), 0), np.maximum(blocks.max(axis=-1, keepdims=True), 0)
    low, high = _limits(stored)
    scales = np.maximum(np.maximum(most / high, least / low) if stored.signed else (most - least) / high, 1e-12)
    return scales, np.zeros_like(scales) if stored.signed else np.rint(-least / scales)


def _block_errors(blocks: Array, scales: Array, zeros: Array, power: Array, stored: Precision) -> Array:
    """Return, for each block, what nearest rounding adds to the output's power."""
    low, high = _limits(stored)
    lost = np.rint(blocks / scales)
    np.minimum(np.maximum(lost, low - zeros, out=lost), high - zeros, out=lost)
    lost *= scales
    lost -= blocks
    lost *= lost
    return np.asarray(np.einsum("obi,bi->ob", lost, power.reshape(blocks.shape[1:])))


def _best_grid(blocks: Array, power: Array, stored: Precision) -> tuple[Array, Array]:
    covering, zeros = _minmax_grid(blocks, stored)
    errors = np.stack([_block_errors(blocks, covering * share, zeros, power, stored) for share in _RANGES])
    return covering[..., 0] * _RANGES[errors.argmin(axis=0)], zeros[..., 0]


class BlockQuantizer:
    """Rounds each layer once, so that `emit` is cheap enough to search with."""

    def __init__(self, model: ir.Model, statistics: Statistics, scheme: Scheme, settings: BlockSettings) -> None:
        self.model = raise_opset(model, OPSET).clone()
        self.statistics, self.scheme, self.settings = statistics, scheme, settings
        self._narrow = UINT4 if scheme.block_zero_points else INT4
        self.layers = find_layers(self.model)
        self.costs = macs(self.model, statistics.shapes)
        excluded = {name_of(node) for node in self.model.graph if matches(node, settings.exclude)}
        self.tables = embeddings.large_tables(self.model, excluded)
        heads = {head.name for table in self.tables for head in table.heads}
        reasons = {name: "excluded by the recipe" if name in excluded else self._why_float(name) for name in self.costs}
        self.kept_in_float = {name: reason for name, reason in reasons.items() if reason and name not in heads}
        self.chosen = [name for name, reason in reasons.items() if not reason]
        sharing = layers_sharing_weights(self.layers)
        # Weights that several layers read are stored once, so they are fitted to none of them.
        self._unshared = {name: layer for name, layer in self.layers.items() if name not in sharing}
        self._readers = readers_of(self._unshared, self.chosen, statistics)
        self._divisors: dict[str, Array] = {}
        self._moments_lock = Lock()
        # One BLAS thread for each layer makes the result the same on any number of cores.
        with threadpool_limits(1), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            if settings.scale:
                self._divisors, _ = fold_scales(
                    self.model, self._unshared, self._readers, statistics, self._best_divisors
                )
            self._int4_weights = dict(zip(self.chosen, pool.map(self._round_to_int4, self.chosen), strict=True))

    def _why_float(self, name: str) -> str | None:
        layer = self.layers.get(name)
        if layer is None or layer.is_conv:
            return "only products by a matrix of weights have kernels for blocks"
        if layer.input_channels % _MIN_BLOCK:
            return f"its {layer.input_channels} inputs make no whole blocks of {_MIN_BLOCK}"
        channels = self.statistics.channels.get(name_of(layer.input))
        return None if channels and np.isfinite(channels.peak).all() else "there are no finite statistics for its input"

    def _blocks(self, layer: WeightedLayer, size: int, rows: slice = slice(None)) -> Array:
        while layer.input_channels % size:
            size //= 2
        return np.ascontiguousarray(layer.matrix()[0, rows, :, 0]).reshape(-1, layer.input_channels // size, size)

    def _power(self, tensor: str) -> Array:
        power = self.statistics.channels[tensor].mean_squares()
        return np.asarray((power + 1e-3 * np.median(power) + 1e-20) / self._divisors.get(tensor, 1) ** 2, np.float32)

    def _moments(self, layer: WeightedLayer) -> Moments | None:
        """Return the moments by which the layer's rounding errors are compensated, if they are."""
        patches = InputPatches.of(layer)
        if not (patches and layer.name in self._unshared and self.settings.compensate):
            return None
        with self._moments_lock:
            return self.statistics.moments.get(patches.key)

    def _harm(self, tensor: str) -> Array:
        """Return how much a rounding error in each input's weights adds to the output's power, once compensated."""
        if (moments := self._moments(self._readers[tensor][0])) is not None:
            with suppress(np.linalg.LinAlgError):
                return uncompensated_power(moments, _DAMPING)
        return self._power(tensor)

    def _best_divisors(self, tensors: list[str]) -> Array | None:
        """Return AWQ's divisors: strong inputs get larger weights, which a block's grid then holds more exactly."""
        layers = [layer for tensor in tensors for layer in self._readers[tensor]]
        power = np.sum([self._harm(tensor) for tensor in tensors], axis=0)
        relative = np.clip(power / np.median(power), 1e-2, 1e3)
        strides = [(layer, max(layer.output_channels // _SAMPLED_OUTPUTS, 1)) for layer in layers]
        samples = [self._blocks(layer, self.settings.block, slice(None, None, stride)) for layer, stride in strides]

        def error(exponent: float) -> float:
            divisors = relative ** (exponent / 2)
            scaled = (blocks * divisors.reshape(blocks.shape[1:]) for blocks in samples)
            importance = power / divisors**2
            stored = self._narrow
            return sum(float(_block_errors(s, *_minmax_grid(s, stored), importance, stored).sum()) for s in scaled)

        best = min(_POWERS, key=error)
        return np.asarray(relative ** (best / 2), np.float32) if best else None

    def _round_to_int4(self, name: str) -> BlockWeights:
        layer, stored = self.layers[name], self._narrow
        blocks, tensor, own = self._blocks(layer, self.settings.block), name_of(layer.input), name in self._unshared
        ones = np.ones(layer.input_channels, np.float32)
        scales, zeros = _best_grid(blocks, self._power(tensor) if own else ones, stored)
        scales = round_scale(scales, FP16)
        exact = blocks.reshape(1, len(blocks), -1)
        steps, offsets = (each.repeat(blocks.shape[2], axis=1)[None] for each in (scales, zeros))
        low, high = _limits(stored)
        if (moments := self._moments(layer)) is None:
            integers = (np.rint(exact / steps) + offsets).clip(low, high)
        else:
            shrink = (1 / self._divisors.get(tensor, ones)).reshape(moments.total.shape)
            second = moments.second(centred=False) * shrink[:, :, None] * shrink[:, None, :]
            integers = offsets + round_compensating(
                exact, second, moments.rows, 0, (low - offsets, high - offsets), steps, damping=_DAMPING
            )
        return BlockWeights(
            integers[0].astype(np.int8), scales, stored, None if stored.signed else zeros.astype(np.int8)
        )

    def _round_to_int8(self, name: str) -> BlockWeights:
        blocks = self._blocks(self.layers[name], max(self.settings.block, _WIDE_BLOCK))
        scales = round_scale(_minmax_grid(blocks, INT8)[0], FP16)
        return BlockWeights(np.rint(blocks / scales).reshape(len(blocks), -1).astype(np.int8), scales[..., 0], INT8)

    def emit(self, chosen: Collection[str], part: ir.Model | None = None) -> ir.Model:
        """Return a copy with the `chosen` layers in 4 bits. The others are in 8, or in float in a `part`."""
        model = (part or self.model).clone()
        editor = Editor(model)
        for name, layer in find_layers(model).items():
            if name in chosen or (part is None and name in self._int4_weights):
                _write_blocks(editor, layer, self._int4_weights[name] if name in chosen else self._round_to_int8(name))
        if part is None:
            embeddings.quantize(model, [table.name for table in self.tables], self.statistics, self.scheme)
        return tidy(model) if len(self._unshared) == len(self.layers) else deduplicate(model)

    def session(self, chosen: Collection[str], device: str, part: ir.Model | None = None) -> Session:
        return Session(packed.rewrite(self.emit(chosen, part), gpu=device != "cpu"), device)

    def finish(self, chosen: Collection[str]) -> half.Converted:
        """Return the model of `emit`, with the remainder in the scheme's float format."""
        model = self.emit(chosen)
        if self.scheme.float_format == FP32:
            return half.Converted(model, {})
        return half.convert(model, self.scheme.float_format.name, peaks=self.statistics.peaks(self._divisors))


def _write_blocks(editor: Editor, layer: WeightedLayer, blocks: BlockWeights) -> None:
    """Rewrite `layer` as a MatMul by `[inputs, outputs]`, the form that ONNX Runtime, OpenVINO and TensorRT know."""
    node, name = layer.node, f"{layer.name}/weight"
    dtype = data_type(blocks.stored).numpy()
    integers = editor.constant(f"{name}/quantized", blocks.integers.T.astype(dtype))
    size = blocks.integers.shape[1] // blocks.scales.shape[1]
    scales = editor.constant(f"{name}/scale", blocks.scales.T)
    zeros = [] if blocks.zeros is None else [editor.constant(f"{name}/zero", blocks.zeros.T.astype(dtype))]
    weight = editor.add("DequantizeLinear", [integers, scales, *zeros], name, axis=0, block_size=size)
    weight.shape = integers.shape
    if node.op_type == "Gemm":
        if (bias := operand(node, 2)) is not None:
            editor.redirect_uses(node.outputs[0], editor.add("Add", [node.outputs[0], bias], f"{layer.name}/biased"))
        graph.set_operator(node, "MatMul", inputs=2)
    node.replace_input_with(1, weight)
