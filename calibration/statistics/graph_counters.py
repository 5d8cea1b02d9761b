"""Counts the probes' samples inside the graph, for a GPU: histograms leave it as counts, and moments stay till the end.

On a CPU, NumPy does the same work faster, in `LogHistogram.add` and `Moments.add`.
"""

from collections.abc import Mapping
from math import log, prod
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, Feed, name_of
from calibration.statistics import InputPatches, RequiredStats
from calibration.statistics.histogram import BINS, STEPS, LogHistogram
from calibration.statistics.instrumentation import MIN_POSITIONS, InstrumentedModel, PositionSampler
from calibration.statistics.moments import Moments

# ScatterElements adds from this opset on.
MIN_OPSET = 16
_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


class _MomentOutputs(NamedTuple):
    products_so_far: str
    batch_total: str
    rows_shape: str


class GraphCounters:
    """Replaces each sample among the outputs of `probes.model` with what is counted from it, in place."""

    def __init__(self, probes: InstrumentedModel, needs: RequiredStats) -> None:
        self._probes = probes
        self._numbers: dict[float, ir.Value] = {}
        self._histograms: dict[str, tuple[str, str]] = {}
        self._insides: dict[PositionSampler, ir.Value] = {}
        self._moments: dict[InputPatches, _MomentOutputs] = {}
        # Each input that is fed the last run's output of this name.
        self.carried: dict[str, str] = {}
        self._totals: dict[InputPatches, tuple[Array, int]] = {}
        outputs = probes.model.graph.outputs
        samples = {name_of(value): value for value in outputs}
        for sampler in probes.samplers.values():
            outputs.remove(samples[sampler.output])
        for tensor, axis in sorted(needs.histograms.items()):
            if counted := probes.samplers.get((tensor, axis, None)):
                self._histograms[tensor] = self._count(self._by_channel(samples[counted.output], axis))
        for patches in sorted(needs.moments, key=lambda p: p.key):
            sampler = probes.samplers[patches.tensor, patches.axis, patches.window]
            self._moments[patches] = self._sum(self._rows(samples[sampler.output], sampler), patches.block)

    def _op(self, op_type: str, *inputs: ir.Value | float, dtype: ir.DataType = _FLOAT, **attributes: Any) -> ir.Value:
        editor = self._probes.editor
        for number in inputs:
            if not isinstance(number, ir.Value) and number not in self._numbers:
                self._numbers[number] = editor.constant("tally/number", np.float32(number))
        values = [item if isinstance(item, ir.Value) else self._numbers[item] for item in inputs]
        return editor.add(op_type, values, "tally", attributes.get("to", dtype), **attributes)

    def _input(self, dtype: ir.DataType, rank: int) -> ir.Value:
        value = ir.val(self._probes.editor.fresh("tally/given"), dtype, [None] * rank)
        self._probes.model.graph.inputs.append(value)
        return value

    def _by_channel(self, sample: ir.Value, axis: int | None) -> ir.Value:
        if axis is None:
            return self._op("Flatten", sample, axis=0)
        return self._op("Flatten", self._op("Transpose", sample, perm=[1, 0, 2] if axis == 1 else [1, 0]), axis=1)

    def _count(self, values: ir.Value) -> tuple[str, str]:
        """Add nodes that count `values`, a row for each channel. Return the outputs for the counts and the top bin."""
        op, probes, limits = self._op, self._probes, np.finfo(np.float32)
        size = op("Clip", op("Abs", values), float(limits.tiny), float(limits.max) / 2)
        # Where the logarithm rounds across a power of two, the step within the octave makes up for it.
        octave = op("Floor", op("Mul", op("Log", size), 1 / log(2)))
        step = op("Floor", op("Mul", op("Div", size, op("Pow", 2, octave)), STEPS))
        code = op("Add", op("Mul", octave, STEPS), op("Add", step, STEPS * (limits.maxexp - 2)))
        top = op("Max", probes.reduce("ReduceMax", probes.reduce("ReduceMax", code, [1]), [0]), BINS - 1)
        place = op("Sub", code, op("Sub", top, BINS - 1))
        # A NaN is not greater, so it too goes to bin 0 and never out of bounds.
        place = op("Where", op("Greater", place, 0, dtype=ir.DataType.BOOL), op("Min", place, BINS - 1), 0)
        negative = op("Cast", op("Less", values, 0, dtype=ir.DataType.BOOL), to=_FLOAT)
        slots = op("Cast", op("Add", place, op("Mul", negative, BINS)), to=_INT64)
        shape = op("Shape", values, dtype=_INT64)
        table = op("Concat", op("Shape", values, end=1, dtype=_INT64), probes.int_list(2 * BINS), axis=0, dtype=_INT64)
        counts = op("ScatterElements", op("Expand", 0, table), slots, op("Expand", 1, shape), axis=1, reduction="add")
        return probes.add_output(counts), probes.add_output(top)

    def _rows(self, sample: ir.Value, sampler: PositionSampler) -> ir.Value:
        op, int_list = self._op, self._probes.int_list
        if sampler.window is not None:
            if sampler not in self._insides:
                self._insides[sampler] = self._input(_FLOAT, 2)
            patches = op("Reshape", sample, int_list(0, 0, -1, prod(sampler.window.kernel)))
            return op("Flatten", op("Transpose", op("Mul", patches, self._insides[sampler]), perm=[0, 2, 1, 3]), axis=2)
        if sampler.axis == 1:
            some = op("Slice", sample, int_list(0), int_list(2 * MIN_POSITIONS), int_list(2))
            return op("Flatten", op("Transpose", some, perm=[0, 2, 1]), axis=2)
        return sample

    def _sum(self, rows: ir.Value, block: int) -> _MomentOutputs:
        op, probes = self._op, self._probes
        blocks = op("Reshape", rows, probes.int_list(0, -1, block))
        product = op("MatMul", op("Transpose", blocks, perm=[1, 2, 0]), op("Transpose", blocks, perm=[1, 0, 2]))
        before = self._input(_DOUBLE, 3)
        after = probes.add_output(op("Add", before, op("Cast", product, to=_DOUBLE), dtype=_DOUBLE))
        self.carried[name_of(before)] = after
        total = probes.add_output(op("ReduceSum", rows, probes.int_list(0), keepdims=0))
        return _MomentOutputs(after, total, probes.add_output(op("Shape", rows, dtype=_INT64)))

    def feed(self, inside: Mapping[PositionSampler, Array | None]) -> Feed:
        """Return the extra inputs: which of each window's positions lie inside the image, and sums that start at 0."""
        masks = {name_of(value): np.asarray(inside[sampler], np.float32) for sampler, value in self._insides.items()}
        return masks | {name: np.zeros((1, 1, 1)) for name in self.carried}

    def histogram(self, tensor: str, results: Feed) -> LogHistogram:
        counts, top = (results[name] for name in self._histograms[tensor])
        return LogHistogram(counts.astype(np.uint32).reshape(-1, 2, BINS), int(np.nan_to_num(top, nan=BINS - 1)))

    def accumulate(self, results: Feed) -> None:
        for patches, outputs in self._moments.items():
            before, rows = self._totals.get(patches, (np.zeros(1), 0))
            self._totals[patches] = (before + results[outputs.batch_total], rows + int(results[outputs.rows_shape][0]))

    def moments(self, sums: Feed) -> dict[str, Moments]:
        """Return the moments by key. `sums` are the carried outputs after the last run."""
        return {
            patches.key: Moments(total.reshape(-1, patches.block), sums[self._moments[patches].products_so_far], rows)
            for patches, (total, rows) in self._totals.items()
        }
