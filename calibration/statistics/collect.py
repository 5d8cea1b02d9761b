"""One streaming pass over the calibration data."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from threadpoolctl import threadpool_limits

from calibration.graphs.graph import DATA_DEPENDENT, Array, Feed, name_of, opset
from calibration.graphs.session import Session
from calibration.statistics import ChannelStats, InputPatches, RequiredStats, Statistics
from calibration.statistics.graph_counters import MIN_OPSET, GraphCounters
from calibration.statistics.histogram import LogHistogram
from calibration.statistics.instrumentation import MIN_POSITIONS, InstrumentedModel, Positions, PositionSampler
from calibration.statistics.moments import Moments
from calibration.statistics.shapes import ShapePredictor, Shapes

# Samples are summed, and dealt to shards, in chunks of about this many.
_CHUNK = 32
_Choices = dict[PositionSampler, Positions]
_Observation = tuple[Feed, dict[PositionSampler, Array | None]]


def collect(
    model: ir.Model,
    needs: RequiredStats,
    batches: Iterable[Feed],
    device: str = "cpu",
    shard: tuple[int, int] = (0, 1),
    *,
    in_graph: bool | None = None,
) -> Statistics:
    """Run `batches` through `model`. Memory depends on the model and the batch size, not on the number of batches.

    A batch's arrays must stay as they are while the next one is read.
    The statistics of all shards, given as (index, count), merge to those of the whole. `in_graph` has the device
    do the counting too, which is the default for a GPU.
    """
    if in_graph is None:
        in_graph = device != "cpu" and opset(model) >= MIN_OPSET
    collector = (_GraphCollector if in_graph else _Collector)(model, _observable(model, needs), device)
    shard_index, shard_count = shard
    pending: list[Future[None]] = []
    # Tensors are counted side by side while the next batch runs. One thread each keeps the sums reproducible.
    with threadpool_limits(1), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        seen, current = 0, 0
        for index, feed in enumerate(_read_ahead(batches)):
            chunk = seen // _CHUNK
            seen += _batch_size(feed)
            if chunk % shard_count != shard_index:
                continue
            results, inside = collector.observe(feed, index)
            for future in pending:
                future.result()
            if chunk != current:
                current = chunk
                list(pool.map(Moments.flush, collector.moments.values()))
            collector.update_extremes(feed, results, index)
            pending = [pool.submit(collector.count, s, results, inside[s]) for s in inside]
        for future in pending:
            future.result()
        list(pool.map(Moments.flush, collector.moments.values()))
    # Sorted, because threads fill them in any order and equal statistics must be equal files.
    return replace(collector.statistics, moments=dict(sorted(collector.finish().items())))


def _read_ahead(batches: Iterable[Feed]) -> Iterator[Feed]:
    """Yield `batches`, reading the next in a thread: reading one takes about as long as a GPU takes to run it."""
    stream = iter(batches)
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, stream, None)
        while (feed := coming.result()) is not None:
            coming = reader.submit(next, stream, None)
            yield feed


def _batch_size(feed: Feed) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _observable(model: ir.Model, needs: RequiredStats) -> RequiredStats:
    """Return `needs` without what follows an operator whose size depends on the data, since that can be empty."""
    hidden: set[str] = set()
    for node in model.graph:
        if node.op_type in DATA_DEPENDENT or any(name_of(value) in hidden for value in node.inputs):
            hidden.update(name_of(value) for value in node.outputs if value.name)
    return RequiredStats(
        needs.ranges - hidden,
        {name: axis for name, axis in needs.histograms.items() if name not in hidden},
        frozenset(patches for patches in needs.moments if patches.tensor not in hidden),
    )


def _padding_mask(feed: Feed) -> Array | None:
    return next((a != 0 for name, a in feed.items() if "mask" in name.lower() and a.ndim == 2), None)


def _indices(chosen: _Choices) -> Feed:
    return {sampler.indices: positions.indices.astype(np.int64, copy=False) for sampler, positions in chosen.items()}


class _Collector:
    # Whether a run changes nothing, so that a batch may be run again.
    may_repeat = True

    def __init__(self, model: ir.Model, needs: RequiredStats, device: str) -> None:
        self.needs = needs
        self.probes = InstrumentedModel(model, needs)
        # On a GPU, optimising thousands of probe nodes takes longer than it saves.
        self.session = Session(self._build_model(), device, lean=True, optimize=device == "cpu")
        self.statistics = Statistics()
        self.moments: dict[str, Moments] = {}
        self._readers: dict[PositionSampler, list[InputPatches]] = {}
        for patches in needs.moments:
            sampler = self.probes.samplers[patches.tensor, patches.axis, patches.window]
            self._readers.setdefault(sampler, []).append(patches)
        self._shapes: dict[str, Shapes] = {}
        self._predictor = ShapePredictor()

    def _build_model(self) -> ir.Model:
        return self.probes.model

    def _run(self, feed: Feed, chosen: _Choices, *, trial: bool) -> Feed:
        return self.session.run(feed | _indices(chosen))

    def _shapes_in(self, results: Feed) -> dict[str, list[int]]:
        return {name: results[output].tolist() for name, output in self.probes.shapes.items()}

    def _sample(self, feed: Feed, index: int, shapes: Shapes) -> _Observation:
        random, mask = np.random.default_rng(index), _padding_mask(feed)
        decodes = any(name.startswith("past_key_values.") for name in feed)
        tokens = int(mask.sum()) if decodes and mask is not None else 0
        chosen: _Choices = {}
        # A tensor with no channels takes many positions, which are slow to draw, so those of one shape share them.
        drawn: dict[object, Positions] = {}
        for each in self.probes.samplers.values():
            kind = tuple(shapes[each.tensor]) if each.axis is None else each
            if kind not in drawn:
                drawn[kind] = each.choose(shapes[each.tensor], mask, random, tokens)
            chosen[each] = drawn[kind]
        return self._run(feed, chosen, trial=False), {sampler: inside for sampler, (_, inside) in chosen.items()}

    def observe(self, feed: Feed, index: int) -> _Observation:
        """Run a batch. Return its outputs and window masks.

        Positions depend on shapes, so a batch runs twice unless those are known, or have been predicted right.
        """
        samplers = self.probes.samplers.values()
        # A small integer input may be a shape itself.
        form = repr([(a.shape, a.tolist() if a.ndim <= 1 and a.dtype.kind == "i" else None) for a in feed.values()])
        if form not in self._shapes:
            if self.may_repeat and (predicted := self._predictor.predict(feed)):
                # Where a tensor is smaller than predicted, a position lies outside it.
                with suppress(InvalidArgument):
                    found = self._sample(feed, index, predicted)
                    if predicted.items() <= self._shapes_in(found[0]).items():
                        return found
            if len(self._shapes) >= 256:
                self._shapes.clear()
            shapes = self._shapes_in(self._run(feed, {s: s.first() for s in samplers}, trial=True))
            self._shapes[form] = {sampler.tensor: shapes[sampler.tensor] for sampler in samplers}
            self._predictor.learn(feed, self._shapes[form])
        return self._sample(feed, index, self._shapes[form])

    def update_extremes(self, feed: Feed, results: Feed, index: int) -> None:
        statistics, shapes = self.statistics, self._shapes_in(results)
        statistics.samples += _batch_size(feed)
        statistics.batches += 1
        statistics.shapes = statistics.shapes or shapes
        for name, outputs in self.probes.extremes.items():
            low, high = (results[output].reshape(-1) for output in outputs)
            before = statistics.ranges.get(name, (np.inf, -np.inf))
            lowest, highest = np.minimum(before[0], low.min()), np.maximum(before[1], high.max())
            statistics.ranges[name] = (float(lowest), float(highest))
            if name in self.needs.histograms:
                if name not in statistics.channels:
                    axis, empty = self.needs.histograms[name], LogHistogram.empty(len(low))
                    statistics.channels[name] = ChannelStats(axis, low, high, empty, even_peak=np.zeros_like(low))
                channels = statistics.channels[name]
                channels.low, channels.high = np.minimum(channels.low, low), np.maximum(channels.high, high)
                if index % 2 == 0:
                    channels.even_peak = np.maximum(channels.fitting_peak, np.maximum(high, -low))
                span = max(float(high.max()), 0) - min(float(low.min()), 0)
                channels.spans += float(np.float32(min(span**2, 1e38)))
                channels.seen += prod(shapes[name]) // len(low)

    def _histogram(self, sampler: PositionSampler) -> LogHistogram | None:
        channels = self.statistics.channels.get(sampler.tensor)
        return channels.histogram if channels and (channels.axis, None) == (sampler.axis, sampler.window) else None

    def count(self, sampler: PositionSampler, results: Feed, inside: Array | None) -> None:
        sample = results[sampler.output]
        if not np.isfinite(sample).all():
            # Rows of padding may hold NaN, which a mask removes later.
            sample = np.where(np.isfinite(sample), sample, np.float32(0))
        if histogram := self._histogram(sampler):
            histogram.add(sample[:, None] if sampler.axis is None else sample)
        if sampler not in self._readers:
            return
        if inside is not None:
            patches = sample.reshape(*sample.shape[:2], *inside.shape) * inside
            rows = patches.transpose(0, 2, 1, 3).reshape(len(sample) * len(inside), -1)
        elif sampler.axis == 1:
            rows = sample[:, :, : 2 * MIN_POSITIONS].transpose(0, 2, 1).reshape(-1, sample.shape[1])
        else:
            rows = sample.copy()
        for reader in self._readers[sampler]:
            if reader.key not in self.moments:
                self.moments[reader.key] = Moments.empty(rows.shape[1], reader.block)
            self.moments[reader.key].add(rows)

    def finish(self) -> dict[str, Moments]:
        return self.moments


class _GraphCollector(_Collector):
    may_repeat = False

    def _build_model(self) -> ir.Model:
        self._counters = GraphCounters(self.probes, self.needs)
        return self.probes.model

    def _run(self, feed: Feed, chosen: _Choices, *, trial: bool) -> Feed:
        feed = feed | _indices(chosen) | self._counters.feed({s: inside for s, (_, inside) in chosen.items()})
        results = self.session.run_carrying(feed, self._counters.carried, keep=not trial)
        if not trial:
            self._counters.accumulate(results)
        return results

    def count(self, sampler: PositionSampler, results: Feed, inside: Array | None) -> None:
        if histogram := self._histogram(sampler):
            histogram.merge(self._counters.histogram(sampler.tensor, results))

    def finish(self) -> dict[str, Moments]:
        return self._counters.moments(self.session.kept())
