"""A fused decoder's cache on the GPU: one buffer that is written in place, and one CUDA graph for every step."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any, Self, TypeVar

import numpy as np
import onnxruntime as ort
from cuda.bindings import driver

from optimizer.runtime import Array, Feed, SetupError
from optimizer.runtime.engines import Engine, Runner, kernels, next_token, streams
from optimizer.runtime.engines.onnxruntime import LAST_LOGITS, REFUSALS
from optimizer.runtime.generation import (
    DECODER_IDS,
    DECODER_MASK,
    IDS,
    LOGITS,
    LOGITS_START,
    MASK,
    POSITIONS,
    cache_inputs,
    present,
    vocabulary_size,
)
from optimizer.runtime.generation.cache import Cache
from optimizer.runtime.generation.sampling import Sampler

# Batches are padded to powers of two, and their capacity to those from this on, so that few need a graph of their own.
_LEAST_CAPACITY = 256
# Beams move between two batches at every step.
_IDLE_BATCHES = 2
_RUNS_BEFORE_CAPTURE = 2
# The host gets tokens so many steps at a time, while as many more are under way.
_AHEAD = 4
_CHOSEN, _SEEDS = "chosen", "seeds"

T = TypeVar("T")


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


def capture(stream: streams.Stream, enqueue: Callable[[], None]) -> streams.Graph | None:
    """Record a session's kernels, once they have all their memory. If that fails, they must start one by one."""
    for _ in range(_RUNS_BEFORE_CAPTURE):
        enqueue()
    stream.wait()
    with suppress(SetupError, RuntimeError, *REFUSALS):
        return stream.capture(enqueue)
    return None


class _Batch:
    """The memory of so many texts of up to so many tokens, bound to the sessions. Only the runner's thread uses it."""

    def __init__(self, decoder: "DeviceDecoder", rows: int, capacity: int) -> None:
        self._decoder, self._stream, self.rows, self.capacity = decoder, decoder.stream, rows, capacity
        self._bindings = {session: session.io_binding() for session in (decoder.session, decoder.step) if session}
        self._graph: streams.Graph | None = None
        self._tried_capture = False
        pasts = cache_inputs(decoder.engine.inputs)
        _, heads, _, size = pasts[0].shape or ()
        shape, dtype = [rows, int(heads), capacity, int(size)], np.dtype(pasts[0].dtype)
        self._layers, self._heads, self._row_bytes = len(pasts), int(heads), prod(shape[1:]) * dtype.itemsize
        sizes = dict.fromkeys((*decoder.token_inputs, _SEEDS), 8 * rows * capacity)
        sizes |= {LOGITS: 4 * rows * decoder.vocabulary, "cache": self._layers * rows * self._row_bytes}
        self._buffers = {name: streams.Buffer() for name in (*sizes, _CHOSEN)}
        self._at = {name: self._buffers[name].reserve(size) for name, size in sizes.items()}
        # The kernel writes its tokens straight into the host's pinned memory.
        self._chosen = self._buffers[_CHOSEN].staging(8 * rows * capacity).view(np.int64).reshape(capacity, rows)
        # Attention gives no weight to what lies past a text's end, which must still be a number.
        streams.check(driver.cuMemsetD8Async(self._at["cache"], 0, sizes["cache"], self._stream.address))
        for binding in self._bindings.values():
            for layer, past in enumerate(pasts):
                place = "cuda", decoder.index, dtype.type, shape, self._at["cache"] + layer * rows * self._row_bytes
                binding.bind_input(past.name, *place)
                binding.bind_output(present(past.name), *place)
            logits = [rows, 1, decoder.vocabulary]
            binding.bind_output(LOGITS, "cuda", decoder.index, np.float32, logits, self._at[LOGITS])
        self._bindings[decoder.session].bind_ortvalue_input(LOGITS_START, ort.OrtValue.ortvalue_from_numpy(LAST_LOGITS))

    def bind_fixed(self, name: str, array: Any) -> None:
        array.wait(None)
        for binding in self._bindings.values():
            binding.bind_input(name, "cuda", array.device, array.dtype.type, array.shape, array.address)

    def _upload(self, name: str, array: Array) -> Array:
        """Copy it to its buffer, with its last row repeated in the batch's spare ones."""
        filled = np.ascontiguousarray(array[np.arange(self.rows).clip(max=len(array) - 1)])
        self._stream.copy_to(self._at[name], filled)
        return filled

    def _load(self, feed: Feed) -> Callable[[], None]:
        """Put new tokens on the device, and return a function that starts the kernels that read them."""
        decoder = self._decoder
        if single := decoder.step and feed[IDS].shape[1] == 1:
            feed = feed | {MASK: np.pad(feed[MASK], ((0, 0), (self.capacity - feed[MASK].shape[1], 0)))}
        arrays = {name: self._upload(name, feed[name].astype(np.int64, copy=False)) for name in decoder.token_inputs}
        if single and self._graph:
            return self._graph.launch
        session = decoder.step if single else decoder.session
        binding = self._bindings[session]
        # An input that a node on the CPU reads is copied there as it is bound.
        self._stream.wait()
        for name in arrays.keys() & {tensor.name for tensor in decoder.engine.inputs}:
            binding.bind_input(name, "cuda", decoder.index, np.int64, arrays[name].shape, self._at[name])
        enqueue = partial(session.run_with_iobinding, binding, decoder.run_options)
        if single and not self._tried_capture:
            # The runs before the capture write the same token to the same place, and so do no harm.
            self._graph, self._tried_capture = capture(self._stream, enqueue), True
        return self._graph.launch if single and self._graph else enqueue

    def step(self, feed: Feed, rows: int) -> Array:
        self._load(feed)()
        logits = self._stream.download(self._buffers[LOGITS], (rows, self._decoder.vocabulary), np.dtype(np.float32))
        self._stream.wait()
        return logits.copy()

    def run_ahead(self, feed: Feed, count: int, sampler: Sampler | None, step: int) -> Iterator[Array]:
        launch, vocabulary, own = self._load(feed), self._decoder.vocabulary, sampler or Sampler(0)
        if sampler:
            self._upload(_SEEDS, np.array(sampler.seeds, np.uint32))
        pointers = [self._at[name] for name in (LOGITS, _SEEDS, IDS, POSITIONS, MASK)]
        settings = min(own.top_k, vocabulary), float(own.temperature), float(own.top_p)

        def queue(first: int) -> streams.Event:
            for ahead in range(first, min(first + _AHEAD, count)):
                launch()
                numbers, chosen = (vocabulary, self.capacity, step + ahead, *settings), self._chosen[ahead].ctypes.data
                self._decoder.chooser.launch(self._stream, (1, self.rows), [*pointers, chosen], numbers)
            return self._stream.mark()

        done = queue(0)
        for first in range(0, count, _AHEAD):
            following = queue(first + _AHEAD)
            done.wait()
            yield self._chosen[first : min(first + _AHEAD, count)].T.copy()
            done = following

    def copy_rows(self, source: "_Batch", rows: Array) -> None:
        """Fill its rows with these of another batch, in every layer."""
        copy = driver.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcPitch, copy.dstPitch = source.rows * self._row_bytes, self.rows * self._row_bytes
        copy.WidthInBytes, copy.Height = self._row_bytes, self._layers
        for row, origin in enumerate(rows.tolist()):
            copy.srcDevice = source._at["cache"] + origin * self._row_bytes
            copy.dstDevice = self._at["cache"] + row * self._row_bytes
            streams.check(driver.cuMemcpy2DAsync(copy, self._stream.address))

    def copy_texts(self, source: "_Batch", count: int, first: int) -> None:
        """Fill its rows from `first` on with so many of another batch, whose capacity may differ."""
        copy = driver.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        copy.srcPitch, copy.dstPitch = source._row_bytes // self._heads, self._row_bytes // self._heads
        copy.WidthInBytes, copy.Height = min(copy.srcPitch, copy.dstPitch), count * self._heads
        for layer in range(self._layers):
            copy.srcDevice = source._at["cache"] + layer * source.rows * source._row_bytes
            copy.dstDevice = self._at["cache"] + (layer * self.rows + first) * self._row_bytes
            streams.check(driver.cuMemcpy2DAsync(copy, self._stream.address))

    def free(self) -> None:
        self._stream.wait()
        if self._graph:
            self._graph.free()
        for buffer in self._buffers.values():
            buffer.free()
        self._bindings = {}


@dataclass
class DeviceDecoder:
    """An engine's batches, those under way and a few idle ones."""

    engine: Engine
    session: Any
    # The session for single tokens, if there is one. It takes the same shapes at every step.
    step: Any
    run_options: Any
    stream: streams.Stream
    thread: ThreadPoolExecutor
    _busy: list[_Batch] = field(default_factory=list)
    _idle: list[_Batch] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.index, self.vocabulary = self.engine.gpu_index or 0, vocabulary_size(self.engine.outputs)
        encoded = any(tensor.name == DECODER_IDS for tensor in self.engine.inputs)
        self.token_inputs = (DECODER_IDS, DECODER_MASK) if encoded else (IDS, MASK, POSITIONS)

    @cached_property
    def chooser(self) -> kernels.Kernel:
        macros = {"THREADS": next_token.THREADS}
        return kernels.Kernel(next_token.SOURCE, next_token.NAME, macros, self.index, next_token.THREADS)

    def take(self, rows: int, capacity: int) -> _Batch:
        if self.step and self.engine.generation:
            rows = _round_up(rows)
            capacity = min(max(_round_up(capacity), _LEAST_CAPACITY), self.engine.generation.context)
        batch = next((each for each in self._idle if (each.rows, each.capacity) == (rows, capacity)), None)
        self._idle = [each for each in self._idle if each is not batch]
        self._busy.append(batch or _Batch(self, rows, capacity))
        return self._busy[-1]

    def give_back(self, batch: _Batch) -> None:
        self._busy.remove(batch)
        self._idle.append(batch)
        if len(self._idle) > _IDLE_BATCHES:
            self._idle.pop(0).free()

    def close(self) -> None:
        """Its thread must have ended."""
        for batch in (*self._busy, *self._idle):
            batch.free()
        self.session = self.step = None
        self._busy, self._idle = [], []


class DeviceCache(Cache):
    def __init__(self, runner: Runner, decoder: DeviceDecoder, fixed: Feed, capacity: int) -> None:
        super().__init__(runner, decoder.engine.inputs, fixed)
        self._decoder, self._capacity = decoder, capacity
        self.shrinks, self.chooses, self.appends = False, bool(decoder.step), True
        self._fixed = {name: runner.to_device(array) for name, array in self._fixed.items()}
        self._batch = self._in_turn(self._take_batch)

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Do it in the runner's thread. A graph's kernels use the session's scratch memory, so no call may overlap."""
        return self._decoder.thread.submit(work).result()

    def _take_batch(self) -> _Batch:
        batch = self._decoder.take(len(self._origins), self._capacity)
        for name, array in self._fixed.items():
            batch.bind_fixed(name, array)
        return batch

    def step(self, feed: Feed) -> Array:
        return self._in_turn(lambda: self._batch.step(feed, len(self._origins)))

    def run_ahead(self, feed: Feed, count: int, sampler: Sampler | None, step: int) -> Iterator[Array]:
        pieces = self._batch.run_ahead(feed, count, sampler, step)
        while (tokens := self._in_turn(lambda: next(pieces, None))) is not None:
            yield tokens[: len(self._origins)]

    def keep(self, rows: Array) -> None:
        def move() -> None:
            source, self._batch = self._batch, self._take_batch()
            self._batch.copy_rows(source, rows)
            self._decoder.give_back(source)

        self._keep_fixed(rows)
        self._in_turn(move)

    def _append_past(self, other: Self, length: int, capacity: int) -> None:
        def move() -> None:
            source, self._batch, own = self._batch, self._take_batch(), len(self._origins) - len(other._origins)
            self._batch.copy_texts(source, own, 0)
            self._batch.copy_texts(other._batch, len(other._origins), own)
            self._decoder.give_back(source)

        self._capacity = capacity
        self._in_turn(move)

    def close(self) -> None:
        super().close()
        # A runner that is closed has no thread, and has freed the batch.
        with suppress(RuntimeError):
            self._decoder.thread.submit(lambda: self._decoder.give_back(self._batch))
