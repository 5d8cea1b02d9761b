"""Adds nodes to a model that reduce and sample its tensors where they are computed, so little leaves the device."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import MOVEMENT, Array, Editor, name_of, opset
from calibration.graphs.layers import ConvWindow
from calibration.statistics import RequiredStats

# For each sample and tensor: about this many values are counted, from at least this many positions.
SAMPLED_VALUES = 24576
MIN_POSITIONS = 32
# Padding tokens rarely reach an output that anyone reads, yet can be most of a batch.
_PADDING_WEIGHT = 0.05
# A decoder's batches are sorted by length, so longer texts give more positions: this share, up to so many times more.
_TOKEN_SHARE, _MAX_GROWTH = 0.5, 4
# The extremes of no values, which the CUDA provider refuses to compute.
_EMPTY = {"ReduceMin": np.inf, "ReduceMax": -np.inf}


class Positions(NamedTuple):
    indices: Array
    # For a window: which of them lie inside the image.
    inside: Array | None = None


@dataclass(frozen=True)
class PositionSampler:
    """A Gather of some positions of a tensor. `indices` is a graph input and `output` a graph output."""

    tensor: str
    axis: int | None
    window: ConvWindow | None
    indices: str
    output: str

    def choose(self, shape: list[int], mask: Array | None, random: np.random.Generator, tokens: int = 0) -> Positions:
        """Return random positions to gather from a tensor of this shape. `tokens` counts those of a decoder's batch."""
        if self.window is not None:
            return _window_positions(self.window, shape[2:], random)
        if self.axis == 1:
            total, count = prod(shape[2:]), max(MIN_POSITIONS, SAMPLED_VALUES // shape[1])
        elif self.axis == -1:
            total, count = prod(shape[:-1]), shape[0] * max(MIN_POSITIONS, SAMPLED_VALUES // shape[-1])
            count = int(np.clip(_TOKEN_SHARE * tokens, count, _MAX_GROWTH * count))
        else:
            total, count = prod(shape), prod(shape[:1]) * SAMPLED_VALUES
        if self.axis == -1 and mask is not None and mask.size == total and not mask.all():
            keep = np.flatnonzero(random.random(total) < np.where(mask.reshape(-1), 1, _PADDING_WEIGHT))
            if len(keep):
                return Positions(random.permutation(keep)[:count])
        return Positions(random.choice(total, min(count, total), replace=False))

    def first(self) -> Positions:
        """Return positions that are valid for any shape."""
        if self.window is None:
            return Positions(np.zeros(1, np.int64))
        taps = prod(self.window.kernel)
        return Positions(np.zeros(taps, np.int64), np.ones((1, taps), bool))


def _window_positions(window: ConvWindow, size: list[int], random: np.random.Generator) -> Positions:
    kernel, strides, dilations, pads, extent = map(np.array, (*vars(window).values(), size))
    rank = len(size)
    grid = np.maximum((extent + pads[:rank] + pads[rank:] - (kernel - 1) * dilations - 1) // strides + 1, 1)
    chosen = random.choice(prod(grid), min(MIN_POSITIONS, prod(grid)), replace=False)
    corners = np.stack(np.unravel_index(chosen, grid), axis=-1) * strides - pads[:rank]
    taps = np.indices(window.kernel).reshape(rank, -1).T * dilations
    places = corners[:, None] + taps
    inside = ((places >= 0) & (places < extent)).all(axis=-1)
    return Positions(np.ravel_multi_index(tuple(places.reshape(-1, rank).T), size, mode="clip"), inside)


def _may_be_empty(value: ir.Value) -> bool:
    """Whether it is an input with a free axis besides the batch, such as a decoder's cache, or is one rearranged."""
    if (node := value.producer()) is None:
        return value.is_graph_input() and not all(isinstance(size, int) for size in list(value.shape or "??")[1:])
    source = node.inputs[0] if node.op_type in (MOVEMENT - {"Concat"}) | {"Cast"} else None
    return source is not None and _may_be_empty(source)


class InstrumentedModel:
    """A copy of a model with an output for each of `needs`."""

    def __init__(self, model: ir.Model, needs: RequiredStats) -> None:
        self.model = model.clone()
        self.extremes: dict[str, tuple[str, str]] = {}
        self.shapes: dict[str, str] = {}
        self.samplers: dict[tuple[str, int | None, ConvWindow | None], PositionSampler] = {}
        self.editor = Editor(self.model)
        self._lists: dict[tuple[int, ...], ir.Value] = {}
        windows: dict[str, list[tuple[int | None, ConvWindow | None]]] = {}
        for patches in sorted(needs.moments, key=lambda p: p.key):
            windows.setdefault(patches.tensor, []).append((patches.axis, patches.window))
        graph = self.model.graph
        nodes = list(graph)
        # Rebuilt in order, with each tensor's probes straight after the node that computes it.
        graph.remove(nodes)
        for node in [None, *nodes]:
            if node is not None:
                graph.append(node)
            for value in list(graph.inputs) if node is None else node.outputs:
                name = name_of(value)
                if name in needs.ranges or name in needs.histograms or name in windows:
                    self._probe(value, needs, windows.get(name, []))

    def add_output(self, value: ir.Value) -> str:
        self.model.graph.outputs.append(value)
        return name_of(value)

    def int_list(self, *numbers: int) -> ir.Value:
        if numbers not in self._lists:
            self._lists[numbers] = self.editor.constant("probe/list", np.array(numbers, np.int64))
        return self._lists[numbers]

    def _flatten(self, value: ir.Value, axis: int | None) -> ir.Value:
        if axis == -1:
            return self.editor.add("Flatten", [value], f"{value.name}/rows", axis=-1)
        shape = self.int_list(0, 0, -1) if axis == 1 else self.int_list(-1)
        return self.editor.add("Reshape", [value, shape], f"{value.name}/flat")

    def reduce(self, op_type: str, value: ir.Value, axes: list[int]) -> ir.Value:
        name = f"{value.name}/{op_type}"
        if opset(self.model) < 18:
            return self.editor.add(op_type, [value], name, axes=axes, keepdims=0)
        return self.editor.add(op_type, [value, self.int_list(*axes)], name, keepdims=0)

    def _extreme(self, op_type: str, value: ir.Value, flat: ir.Value, axis: int | None) -> ir.Value:
        if axis is None and _may_be_empty(value):
            neutral = self.editor.constant("probe/neutral", np.array([_EMPTY[op_type]], np.float32))
            flat = self.editor.add("Concat", [flat, neutral], f"{value.name}/padded", axis=0)
        # One axis at a time: ONNX Runtime's fast reductions are those over the first or the last.
        return self.reduce(op_type, self.reduce(op_type, flat, [2]) if axis == 1 else flat, [0])

    def _probe(
        self, value: ir.Value, needs: RequiredStats, windows: list[tuple[int | None, ConvWindow | None]]
    ) -> None:
        name, axis = name_of(value), needs.histograms.get(name_of(value))
        self.shapes[name] = self.add_output(self.editor.add("Shape", [value], f"{name}/shape", ir.DataType.INT64))
        flat = self._flatten(value, axis)
        low, high = (self.add_output(self._extreme(op, value, flat, axis)) for op in _EMPTY)
        self.extremes[name] = (low, high)
        if name in needs.histograms:
            windows = [(axis, None), *windows]
        for along, window in dict.fromkeys(windows):
            indices = ir.val(self.editor.fresh(f"{name}/positions"), ir.DataType.INT64, [None])
            self.model.graph.inputs.append(indices)
            source = flat if along == axis else self._flatten(value, along)
            sample = self.editor.add("Gather", [source, indices], f"{name}/sample", axis=2 if along == 1 else 0)
            output = self.add_output(sample)
            self.samplers[name, along, window] = PositionSampler(name, along, window, name_of(indices), output)
