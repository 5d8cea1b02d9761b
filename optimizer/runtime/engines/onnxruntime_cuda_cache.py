"""A fused decoder's cache on the GPU: one buffer that is written in place, and one CUDA graph for every step."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any, TypeVar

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
RUNS_BEFORE_CAPTURE = 2
_CHOSEN, _SEEDS = "chosen", "seeds"

T = TypeVar("T")


def _round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


class _Batch:
    """The memory of so many texts of up to so many tokens, bound to the session. Only the runner's thread uses it."""

    def __init__(self, decoder: "DeviceDecoder", rows: int, capacity: int) -> None:
        self._decoder, self._stream, self.rows, self.capacity = decoder, decoder.stream, rows, capacity
        self.binding = decoder.session.io_binding()
        self._graph: streams.Graph | None = None
        self._tried_capture = False
        pasts = cache_inputs(decoder.engine.inputs)
        _, heads, _, size = pasts[0].shape or ()
        shape, dtype = [rows, int(heads), capacity, int(size)], np.dtype(pasts[0].dtype)
        self._layers, self._row_bytes = len(pasts), prod(shape[1:]) * dtype.itemsize
        sizes = dict.fromkeys((*decoder.token_inputs, _CHOSEN, _SEEDS), 8 * rows * capacity)
        sizes |= {LOGITS: 4 * rows * decoder.vocabulary, "cache": self._layers * rows * self._row_bytes}
        self._buffers = {name: streams.Buffer() for name in sizes}
        self._at = {name: self._buffers[name].reserve(size) for name, size in sizes.items()}
        # Attention gives no weight to what lies past a text's end, which must still be a number.
        streams.check(driver.cuMemsetD8Async(self._at["cache"], 0, sizes["cache"], self._stream.address))
        for layer, past in enumerate(pasts):
            place = "cuda", decoder.index, dtype.type, shape, self._at["cache"] + layer * rows * self._row_bytes
            self.binding.bind_input(past.name, *place)
            self.binding.bind_output(present(past.name), *place)
        logits = [rows, 1, decoder.vocabulary]
        self.binding.bind_output(LOGITS, "cuda", decoder.index, np.float32, logits, self._at[LOGITS])
        self.binding.bind_ortvalue_input(LOGITS_START, ort.OrtValue.ortvalue_from_numpy(LAST_LOGITS))

    def _upload(self, name: str, array: Array) -> Array:
        """Copy it to its buffer, with its last row repeated in the batch's spare ones."""
        filled = np.ascontiguousarray(array[np.arange(self.rows).clip(max=len(array) - 1)])
        self._stream.copy_to(self._at[name], filled)
        return filled

    def load(self, feed: Feed) -> Callable[[], None]:
        """Put new tokens on the device, and return a function that starts the kernels that read them."""
        decoder = self._decoder
        if single := decoder.static and feed[IDS].shape[1] == 1:
            feed = feed | {MASK: np.pad(feed[MASK], ((0, 0), (self.capacity - feed[MASK].shape[1], 0)))}
        arrays = {name: self._upload(name, feed[name].astype(np.int64, copy=False)) for name in decoder.token_inputs}
        if not (single and self._graph):
            # An input that a node on the CPU reads is copied there as it is bound.
            self._stream.wait()
            for name in arrays.keys() & {tensor.name for tensor in decoder.engine.inputs}:
                self.binding.bind_input(name, "cuda", decoder.index, np.int64, arrays[name].shape, self._at[name])
        if single and not self._tried_capture:
            self._graph, self._tried_capture = self._capture(), True
        return self._graph.launch if single and self._graph else self._enqueue

    def _enqueue(self) -> None:
        self._decoder.session.run_with_iobinding(self.binding, self._decoder.run_options)

    def _capture(self) -> streams.Graph | None:
        """Record a step. The runs before that write the same token to the same place, and so do no harm."""
        for _ in range(RUNS_BEFORE_CAPTURE):
            self._enqueue()
        self._stream.wait()
        with suppress(SetupError, RuntimeError, *REFUSALS):
            return self._stream.capture(self._enqueue)
        return None

    def download(self, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        view = self._stream.download(self._buffers[name], shape, np.dtype(dtype))
        self._stream.wait()
        return view.copy()

    def run_ahead(self, feed: Feed, count: int, sampler: Sampler | None, step: int) -> Array:
        launch, chooser, own = self.load(feed), self._decoder.chooser, sampler or Sampler(0)
        if sampler:
            self._upload(_SEEDS, np.array(sampler.seeds, np.uint32))
        pointers = [self._at[name] for name in (LOGITS, _SEEDS, IDS, POSITIONS, MASK)]
        settings = min(own.top_k, self._decoder.vocabulary), float(own.temperature), float(own.top_p)
        for ahead in range(count):
            launch()
            chosen = self._at[_CHOSEN] + 8 * self.rows * ahead
            numbers = self._decoder.vocabulary, self.capacity, step + ahead, *settings
            chooser.launch(self._stream, (1, self.rows), [*pointers, chosen], numbers)
        return self.download(_CHOSEN, (count, self.rows), np.int64).T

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

    def free(self) -> None:
        self._stream.wait()
        if self._graph:
            self._graph.free()
        for buffer in self._buffers.values():
            buffer.free()
        self.binding = None


class DeviceDecoder:
    """A session's batches, those under way and a few idle ones. If it is `static`, one graph serves every step."""

    def __init__(
        self,
        engine: Engine,
        session: Any,
        run_options: Any,
        stream: streams.Stream,
        thread: ThreadPoolExecutor,
        *,
        static: bool,
    ) -> None:
        self.engine, self.session, self.run_options, self.stream, self.static = (
            engine,
            session,
            run_options,
            stream,
            static,
        )
        self.thread, self.index, self.vocabulary = thread, engine.gpu_index or 0, vocabulary_size(engine.outputs)
        encoded = any(tensor.name == DECODER_IDS for tensor in engine.inputs)
        self.token_inputs = (DECODER_IDS, DECODER_MASK) if encoded else (IDS, MASK, POSITIONS)
        self._busy, self._idle = list[_Batch](), list[_Batch]()

    @cached_property
    def chooser(self) -> kernels.Kernel:
        macros = {"THREADS": next_token.THREADS}
        return kernels.Kernel(next_token.SOURCE, next_token.NAME, macros, self.index, next_token.THREADS)

    def take(self, rows: int, capacity: int) -> _Batch:
        if self.static and self.engine.generation:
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
        self.session, self._busy, self._idle = None, [], []


class DeviceCache(Cache):
    def __init__(self, runner: Runner, decoder: DeviceDecoder, fixed: Feed, capacity: int) -> None:
        super().__init__(runner, decoder.engine.inputs, fixed)
        self._decoder, self._capacity, self.shrinks, self.chooses = decoder, capacity, False, decoder.static
        self._fixed = {name: runner.to_device(array) for name, array in self._fixed.items()}
        self._batch = self._in_turn(self._take_batch)

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Do it in the runner's thread. A graph's kernels use the session's scratch memory, so no call may overlap."""
        return self._decoder.thread.submit(work).result()

    def _take_batch(self) -> _Batch:
        batch = self._decoder.take(len(self._origins), self._capacity)
        array: Any
        for name, array in self._fixed.items():
            array.wait(None)
            batch.binding.bind_input(name, "cuda", array.device, array.dtype.type, array.shape, array.address)
        return batch

    def step(self, feed: Feed) -> Array:
        def read() -> Array:
            self._batch.load(feed)()
            return self._batch.download(LOGITS, (len(self._origins), self._decoder.vocabulary), np.float32)

        return self._in_turn(read)

    def run_ahead(self, feed: Feed, count: int, sampler: Sampler | None, step: int) -> Array:
        return self._in_turn(lambda: self._batch.run_ahead(feed, count, sampler, step))[: len(self._origins)]

    def keep(self, rows: Array) -> None:
        def move() -> None:
            source, self._batch = self._batch, self._take_batch()
            self._batch.copy_rows(source, rows)
            self._decoder.give_back(source)

        self._keep_fixed(rows)
        self._in_turn(move)

    def close(self) -> None:
        super().close()
        # A runner that is closed has no thread, and has freed the batch.
        with suppress(RuntimeError):
            self._decoder.thread.submit(lambda: self._decoder.give_back(self._batch))
