"""Loads and runs a TensorRT plan, choosing the optimisation profile for each batch."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from optimizer.runtime import EngineError, Feed, InputError, SetupError
from optimizer.runtime.engines import Engine, Runner, cuda, streams
from optimizer.runtime.engines.dlpack import DeviceArray
from optimizer.runtime.engines.tensorrt_library import TensorRtLibrary, TensorRtSettings, import_tensorrt
from optimizer.runtime.profiles import Profile, nearest, outside

_DTYPES = {"FLOAT": "float32", "HALF": "float16"}
# Capturing costs a few runs, so it waits for shapes that repeat. TensorRT also needs one plain run after a change.
_RUNS_BEFORE_CAPTURE = 3


@cache
def _runtime(found: TensorRtLibrary) -> tuple[Any, Any]:
    """Return TensorRT's runtime and logger, which are kept for good since they must outlive every engine."""
    logger = found.trt.Logger(found.trt.Logger.WARNING)
    found.trt.init_libnvinfer_plugins(logger, "")
    return found.trt.Runtime(logger), logger


def load_plugins(paths: Sequence[Path]) -> None:
    for path in paths:
        try:
            ctypes.CDLL(str(path.absolute()), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"the plugin library {path.name} does not load: {error}") from error


def deserialize(path: Path, found: TensorRtLibrary, *, host_code: bool = False, content: bytes = b"") -> Any:
    """Return the plan at `path`, or in `content` if that has been read already."""
    runtime, _ = _runtime(found)
    runtime.engine_host_code_allowed = host_code
    plan = runtime.deserialize_cuda_engine(content or path.read_bytes())
    if plan is None:
        raise SetupError(f"{found.name} cannot load {path.name} on this GPU. Build it with this TensorRT, on this GPU.")
    return plan


@dataclass(frozen=True)
class PlanFile:
    """A plan, with what running it takes."""

    path: Path
    found: TensorRtLibrary
    device: int
    settings: TensorRtSettings
    profiles: Sequence[Profile]
    # The model's type of each output, by name.
    outputs: Mapping[str, str]
    content: bytes = b""

    @classmethod
    def of(cls, engine: Engine) -> Self:
        settings, outputs = engine.read_settings(TensorRtSettings), {t.name: t.dtype for t in engine.outputs}
        found = import_tensorrt(engine.backend)
        load_plugins([engine.folder / name for name in settings.plugins])
        return cls(engine.path, found, engine.gpu_index or 0, settings, engine.profiles, outputs)

    def open(self) -> Any:
        cuda.use(self.device)
        return deserialize(self.path, self.found, host_code=self.settings.version_compatible, content=self.content)


def inspector_json(plan: Any, found: TensorRtLibrary) -> str:
    return str(plan.create_engine_inspector().get_engine_information(found.trt.LayerInformationFormat.JSON))


def _allocator(trt: Any, buffers: dict[str, streams.Buffer], shapes: dict[str, tuple[int, ...]]) -> Any:
    """Return an allocator of outputs sized by the data. TensorRT 8.6 calls its first method, and 10 its second."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            return buffers[name].reserve(size)

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
            return buffers[name].reserve(size)

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    return Allocator()


class PlanRunner(streams.StreamRunner):
    def __init__(self, file: PlanFile, opened: Any = None) -> None:
        self._file, self._plan = file, opened or file.open()
        self._trt, self._profiles, self._outputs = file.found.trt, file.profiles, file.outputs
        super().__init__(file.device)
        self._context = self._plan.create_execution_context()
        if self._context is None:
            raise SetupError(f"{file.found.name} cannot run this engine on {cuda.gpus()[file.device]}.")
        names = [self._plan.get_tensor_name(index) for index in range(self._plan.num_io_tensors)]
        self._buffers = {name: streams.Buffer() for name in names}
        # These may differ from the model's: TensorRT 8.6 has no int64.
        stored = {name: self._plan.get_tensor_dtype(name).name for name in names}
        self._dtypes = {name: np.dtype(_DTYPES.get(dtype, dtype.lower())) for name, dtype in stored.items()}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._allocator = _allocator(self._trt, self._buffers, self._shapes)
        self._on_host: Feed = {}
        self._captures = file.settings.capture
        self._graph: streams.Graph | None = None
        self._bound: dict[str, tuple[int, ...]] | None = None
        self._runs = 0
        self._sized_by_data = False

    def _select_profile(self, feed: Feed) -> None:
        if not self._profiles:
            return
        best = nearest(self._profiles, feed)
        if best is None:
            raise InputError(f"{outside(feed, self._profiles)}.")
        self.use_profile(best)

    def use_profile(self, index: int) -> None:
        if index != self._context.active_optimization_profile:
            self._context.set_optimization_profile_async(index, self._stream.address)

    def _in_plan_type(self, name: str, array: Any) -> Any:
        if isinstance(array, DeviceArray) and array.dtype == self._dtypes[name]:
            return array
        return np.asarray(array, self._dtypes[name], order="C")

    def _bind(self, feed: Feed) -> None:
        cuda.use(self._index)
        arrays = {name: self._in_plan_type(name, feed[name]) for name in feed.keys() & self._buffers.keys()}
        shapes = {name: array.shape for name, array in arrays.items()}
        if self._captures and not self._on_host and shapes == self._bound:
            for name, array in arrays.items():
                self._stream.upload(array, self._buffers[name])
            return
        self._unbind()
        self._sized_by_data = False
        self._select_profile(feed)
        for name, array in arrays.items():
            if not self._context.set_input_shape(name, array.shape):
                raise InputError(f"TensorRT refuses the shape {list(array.shape)} for `{name}`.")
            if self._plan.get_tensor_location(name) == self._trt.TensorLocation.HOST:
                self._on_host[name] = np.asarray(array)
                self._context.set_tensor_address(name, self._on_host[name].ctypes.data)
            else:
                self._context.set_tensor_address(name, self._stream.upload(array, self._buffers[name]))
        for name in self._outputs:
            shape = self._shapes[name] = tuple(self._context.get_tensor_shape(name))
            if any(size < 0 for size in shape):
                self._sized_by_data = True
                self._context.set_output_allocator(name, self._allocator)
            else:
                size = int(np.prod(shape)) * self._dtypes[name].itemsize
                self._context.set_tensor_address(name, self._buffers[name].reserve(size))
        self._bound = shapes

    def _unbind(self) -> None:
        self._stream.wait()
        if self._graph:
            self._graph.free()
        self._graph = self._bound = None
        self._runs = 0

    def _enqueue(self) -> None:
        if self._captures and not self._on_host and self._runs == _RUNS_BEFORE_CAPTURE:
            try:
                self._graph = self._stream.capture(self._execute)
            except (SetupError, EngineError):
                # Some layers wait for the device midway. The same kernels then start one by one.
                self._captures = False
        self._runs += 1
        if self._graph:
            self._graph.launch()
        else:
            self._execute()

    def _execute(self) -> None:
        if not self._context.execute_async_v3(self._stream.address):
            raise EngineError("TensorRT could not run the engine. Its reason is in the log.")

    def run(self, feed: Feed) -> dict[str, Any]:
        self._bind(feed)
        uploaded = self._stream.mark() if any(isinstance(array, DeviceArray) for array in feed.values()) else None
        self._enqueue()
        if self._sized_by_data:
            self._stream.wait()
        fetch = self._stream.duplicate if uploaded else self._stream.download
        arrays: dict[str, Any] = {n: fetch(self._buffers[n], self._shapes[n], self._dtypes[n]) for n in self._outputs}
        if uploaded:
            # The caller may now change its inputs. The kernels run on, so that its next call is queued behind them.
            uploaded.wait()
            return arrays
        self._stream.wait()
        return {name: array.astype(self._outputs[name]) for name, array in arrays.items()}

    def layer_times(self, feed: Feed, runs: int) -> dict[str, list[float]]:
        """Return each layer's milliseconds in each run."""
        times = defaultdict(list)

        class Profiler(self._trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                times[name].append(milliseconds)

        self._captures = False
        self.run(feed)
        self._context.profiler = self._profiler = Profiler()
        for _ in range(runs):
            self.run(feed)
        return times

    def fork(self) -> Runner:
        # In TensorRT 8.6 a profile serves one context at a time.
        return PlanRunner(self._file, self._plan if self._file.found.strongly_typed else None)

    def device_timer(self, feed: Feed) -> Callable[[int], list[float]]:
        self._bind(feed)
        return partial(self._stream.time, self._enqueue)

    def close(self) -> None:
        cuda.use(self._index)
        self._unbind()
        self._context = self._plan = None
        for buffer in self._buffers.values():
            buffer.free()


def load(engine: Engine) -> Runner:
    file = PlanFile.of(engine)
    # Each thread gets its own copy of a weakly typed plan, and the file may be gone by then.
    return PlanRunner(file if file.found.strongly_typed else replace(file, content=file.path.read_bytes()))
