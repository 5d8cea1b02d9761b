"""Runs an ONNX file on ONNX Runtime's CUDA provider, with a captured CUDA graph for the shapes that have one.

The provider keeps its cuDNN plans for each thread apart, so one thread of the runner's own makes every call to it. Its
own graphs would be that thread's too, and capturing them would fail any other thread's CUDA calls. Ours do neither.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import onnxruntime as ort

from optimizer.runtime import Feed, InputError
from optimizer.runtime.engines import Engine, Runner, cuda, streams
from optimizer.runtime.engines.dlpack import DeviceArray
from optimizer.runtime.engines.onnxruntime import (
    REFUSALS,
    SessionRunner,
    add_weights,
    session_options,
    start_session,
    with_last_logits,
)
from optimizer.runtime.engines.onnxruntime_cuda_cache import DeviceCache, DeviceDecoder, capture
from optimizer.runtime.engines.onnxruntime_cuda_weights import STEP, DeviceWeights
from optimizer.runtime.generation import cache_inputs
from optimizer.runtime.generation.cache import Cache
from optimizer.runtime.settings import Settings

# Below this, pinned memory saves less than binding takes.
_STAGED_BYTES = 2**20


class CudaSettings(Settings):
    # The options of the CUDA provider.
    provider: dict[str, Any] = field(default_factory=dict)
    # The input shapes to capture a CUDA graph for.
    graphs: list[dict[str, list[int]]] = field(default_factory=list)
    # The source model's nodes that each of the build's own fusions replaced.
    merged: dict[str, list[str]] = field(default_factory=dict)
    # A decoder's attention is fused, and can write its cache in place. It may have a graph of its own for each step.
    in_place: bool = False
    has_step: bool = False


def _run_options(*, waits: bool) -> Any:
    """Return the options of a run that the provider does not capture by itself."""
    options = ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    options.add_run_config_entry("gpu_graph_id", "-1")
    return options


def _on_device(feed: Feed) -> bool:
    return any(isinstance(array, DeviceArray) for array in feed.values())


def _large(feed: Feed) -> Feed:
    return {name: a for name, a in feed.items() if isinstance(a, DeviceArray) or a.nbytes >= _STAGED_BYTES}


def _contiguous(array: Any) -> Any:
    return array if isinstance(array, DeviceArray) else np.asarray(array, order="C")


class _BoundSession:
    """A session with its inputs and outputs at fixed addresses on the device, as graph capture needs."""

    def __init__(self, started: Any, feed: Feed, outputs: Feed, stream: streams.Stream, index: int) -> None:
        self.graph: streams.Graph | None = None
        self._session = started
        self._stream = stream
        self._binding = started.io_binding()
        self._outputs = {name: (array.shape, array.dtype) for name, array in outputs.items()}
        self.buffers = {name: streams.Buffer() for name in (*feed, *outputs)}
        # An input that a node on the CPU reads is copied there as it is bound.
        self.upload(feed)
        stream.wait()
        for bind, arrays in ((self._binding.bind_input, feed), (self._binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cuda", index, array.dtype.type, list(array.shape), self.buffers[name].reserve(array.nbytes))
        self._options = _run_options(waits=False)

    def upload(self, feed: Feed) -> None:
        for name, array in feed.items():
            self._stream.upload(_contiguous(array), self.buffers[name])

    def enqueue(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)

    def download(self) -> Feed:
        arrays = {name: self._stream.download(self.buffers[name], *form) for name, form in self._outputs.items()}
        self._stream.wait()
        return {name: array.copy() for name, array in arrays.items()}

    def duplicate(self) -> dict[str, Any]:
        return {name: self._stream.duplicate(self.buffers[name], *form) for name, form in self._outputs.items()}


class _Queued(Runner):
    """Leaves small inputs to the session's own copies, so that batches follow each other with no Python between."""

    input_errors = REFUSALS

    def __init__(self, run: Callable[[Feed], Feed], run_unbound: Callable[[Feed], Feed]) -> None:
        self._run, self._run_unbound = run, run_unbound

    def run(self, feed: Feed) -> Feed:
        return self._run(feed) if _large(feed) else self._run_unbound(feed)

    def fork(self) -> Runner:
        return self


class CudaRunner(streams.StreamRunner):
    input_errors = REFUSALS

    def __init__(self, path: Path, settings: CudaSettings, index: int) -> None:
        # Each shape that has a CUDA graph gets a session when it first comes, and the files may be gone by then.
        self._model = path.read_bytes() if settings.graphs else b""
        self._weights = {file.name: file.read_bytes() for file in path.parent.glob("*.data") if settings.graphs}
        super().__init__(index)
        self._thread = ThreadPoolExecutor(1, "optimize-onnxruntime", cuda.use, (index,))
        # The runtime prints a warning about plugins whenever a device is named.
        device = {"device_id": index} if index else {}
        self._provider = settings.provider | device | {"user_compute_stream": str(self._stream.address)}
        self._session = self._start(path, settings)
        self._options = _run_options(waits=True)
        self._plain = SessionRunner(self._session, self._options)
        self._graphs, self._buffers_in_use = settings.graphs, Lock()
        self._bound: dict[object, _BoundSession] = {}
        self._staged = {tensor.name: streams.Buffer() for tensor in self._session.get_inputs()}

    def _start(self, path: Path, settings: CudaSettings) -> Any:
        return start_session(path, session_options(1), self._provider)

    def _start_for_shapes(self, shapes: Mapping[str, list[int]]) -> Any:
        """Return a session with its axes fixed, so that the shape arithmetic that would bar capture folds away."""
        options = session_options(1)
        # With fixed shapes this would turn each MatMul into a Gemm, which first copies its bias over the whole result.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "MatMulAddFusion")
        for tensor in self._session.get_inputs():
            for axis, size in zip(tensor.shape, shapes[tensor.name], strict=True):
                if isinstance(axis, str):
                    options.add_free_dimension_override_by_name(axis, size)
        add_weights(options, self._weights)
        # With this option it refuses a model that it would run in part on the CPU.
        return start_session(self._model, options, self._provider | {"enable_cuda_graph": 1})

    def _run_unbound(self, feed: Feed) -> dict[str, Any]:
        """Run at any shapes, with outputs that the session allocates."""
        on_device = _on_device(feed)
        if not (large := _large(feed)):
            return self._plain.run(feed)
        addresses = {name: self._stream.upload(_contiguous(array), self._staged[name]) for name, array in large.items()}
        self._stream.wait()
        binding, names = self._session.io_binding(), [tensor.name for tensor in self._session.get_outputs()]
        # As values, since an optional input cannot be bound as an array.
        small = {
            name: ort.OrtValue.ortvalue_from_numpy(_contiguous(a)) for name, a in feed.items() if name not in large
        }
        for name, array in large.items():
            binding.bind_input(name, "cuda", self._index, array.dtype.type, list(array.shape), addresses[name])
        for name, value in small.items():
            binding.bind_ortvalue_input(name, value)
        for name in names:
            binding.bind_output(name, "cuda" if on_device else "cpu", self._index if on_device else 0)
        self._session.run_with_iobinding(binding, self._options)
        self._stream.wait()
        outputs = zip(names, binding.get_outputs(), strict=True)
        return {name: self._as_device_array(value) if on_device else value.numpy() for name, value in outputs}

    def _as_device_array(self, value: Any) -> DeviceArray:
        name = value.data_type().removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype({"float": "float32", "double": "float64"}.get(name, name))
        owners = (value, self._session)
        return DeviceArray(value.data_ptr(), tuple(value.shape()), dtype, self._index, streams.to_host, owners)

    def _start_bound(self, feed: Feed) -> _BoundSession:
        captures = _shapes(feed) in self._graphs
        started = self._start_for_shapes(_shapes(feed)) if captures else self._session
        bound = _BoundSession(started, feed, self._run_unbound(feed), self._stream, self._index)
        if captures:
            bound.graph = capture(self._stream, bound.enqueue)
        return bound

    def _bind(self, feed: Feed) -> _BoundSession:
        if (key := frozenset((name, array.shape) for name, array in feed.items())) not in self._bound:
            self._bound[key] = self._thread.submit(self._start_bound, feed).result()
        self._bound[key].upload(feed)
        return self._bound[key]

    def _queue(self, feed: Feed) -> Feed:
        return self._thread.submit(self._run_unbound, feed).result()

    def run(self, feed: Feed) -> Feed:
        if _shapes(feed) not in self._graphs:
            return self._queue(feed)
        cuda.use(self._index)
        with self._buffers_in_use:
            bound = self._bind(feed)
            uploaded = self._stream.mark() if _on_device(feed) else None
            if bound.graph:
                bound.graph.launch()
            else:
                self._thread.submit(bound.enqueue).result()
            if not uploaded:
                return bound.download()
            outputs = bound.duplicate()
            # The caller may now change its inputs. The kernels run on, so that the next call is queued behind them.
            uploaded.wait()
        return outputs

    def fork(self) -> Runner:
        return self

    def for_streams(self, streams: int) -> Runner:
        return _Queued(self.run, self._queue)

    def device_timer(self, feed: Feed) -> Callable[[int], list[float]]:
        cuda.use(self._index)
        bound = self._bind(feed)
        enqueue = bound.graph.launch if bound.graph else bound.enqueue
        return lambda count: self._thread.submit(self._stream.time, enqueue, count).result()

    def close(self) -> None:
        cuda.use(self._index)
        # A call that was interrupted may still be running there.
        self._thread.shutdown()
        self._stream.wait()
        for graph in filter(None, (bound.graph for bound in self._bound.values())):
            graph.free()
        buffers = [buffer for bound in self._bound.values() for buffer in bound.buffers.values()]
        self._bound.clear()
        self._plain.close()
        self._session, self._model, self._weights = None, b"", {}
        for buffer in (*buffers, *self._staged.values()):
            buffer.free()


class _DecoderRunner(CudaRunner):
    def __init__(self, engine: Engine, settings: CudaSettings) -> None:
        self._inputs, self._step = engine.inputs, None
        self._shared: DeviceWeights | None = None
        super().__init__(engine.path, settings, engine.gpu_index or 0)
        self._decoder: DeviceDecoder | None = None
        if settings.in_place:
            options = _run_options(waits=False)
            self._decoder = DeviceDecoder(engine, self._session, self._step, options, self._stream, self._thread)

    def _start(self, path: Path, settings: CudaSettings) -> Any:
        if not settings.has_step:
            return super()._start(path, settings)
        self._shared = DeviceWeights(path, self._stream, self._index)
        # With this option, it refuses what a CUDA graph cannot hold.
        with suppress(InputError):
            capturing = self._provider | {"enable_cuda_graph": 1}
            self._step = start_session(path.with_name(STEP), self._shared.session_options(), capturing)
        return start_session(path, self._shared.session_options(), self._provider)

    def open_cache(self, fixed: Feed, capacity: int) -> Cache:
        if self._decoder:
            return DeviceCache(self, self._decoder, fixed, capacity)
        return Cache(self, self._inputs, with_last_logits(self._session, fixed))

    def close(self) -> None:
        super().close()
        if self._decoder:
            self._decoder.close()
        self._step = None
        if self._shared:
            self._shared.free()


def _shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in feed.items()}


def load(engine: Engine) -> Runner:
    settings = engine.read_settings(CudaSettings)
    if cache_inputs(engine.inputs):
        return _DecoderRunner(engine, settings)
    return CudaRunner(engine.path, settings, engine.gpu_index or 0)
