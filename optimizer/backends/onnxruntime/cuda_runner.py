"""Runs an ONNX file on ONNX Runtime's CUDA provider, with a captured CUDA graph for the shapes that have one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from calibration.graphs import session
from optimizer.backends.onnxruntime import cpu_runner
from optimizer.backends.onnxruntime.cuda_settings import CudaSettings
from optimizer.system import cuda
from optimizer.tensors.arrays import Feed


class _Bound:
    """A session with its inputs and outputs at fixed addresses on the device, as graph capture needs."""

    def __init__(self, started: Any, feed: Feed, outputs: Feed, stream: cuda.Stream, index: int) -> None:
        self._session = started
        self._stream = stream
        self._binding = started.io_binding()
        self._outputs = {name: (array.shape, array.dtype) for name, array in outputs.items()}
        self.buffers = {name: cuda.Buffer() for name in (*feed, *outputs)}
        # An input that a node on the CPU reads is copied there as it is bound.
        self.upload(feed)
        stream.wait()
        for bind, arrays in ((self._binding.bind_input, feed), (self._binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cuda", index, array.dtype.type, list(array.shape), self.buffers[name].reserve(array.nbytes))
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def upload(self, feed: Feed) -> None:
        for name, array in feed.items():
            self._stream.upload(np.asarray(array, order="C"), self.buffers[name])

    def enqueue(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)

    def download(self) -> Feed:
        return {
            name: self._stream.download(self.buffers[name], np.empty(*form)) for name, form in self._outputs.items()
        }


class Runner:
    def __init__(self, path: Path, settings: CudaSettings, index: int) -> None:
        cuda.use(index)
        self._path = path
        self._index = index
        self._stream = cuda.Stream()
        self._provider = {**settings.provider, "device_id": index, "user_compute_stream": str(self._stream.address)}
        self._session = cpu_runner.start(path, session.session_options(1), self._provider)
        self._plain = cpu_runner.Runner(self._session)
        self._graphs = settings.graphs
        self._bound: dict[str, _Bound] = {}

    def _specialized(self, shapes: Mapping[str, list[int]]) -> Any:
        """With its dynamic axes fixed, the shape arithmetic that would run on the CPU, and bar capture, folds away."""
        options = session.session_options(1)
        # With fixed shapes this would turn each MatMul into a Gemm, which first copies its bias over the whole result.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "MatMulAddFusion")
        for tensor in self._session.get_inputs():
            for axis, size in zip(tensor.shape, shapes[tensor.name], strict=True):
                if isinstance(axis, str):
                    options.add_free_dimension_override_by_name(axis, size)
        return cpu_runner.start(self._path, options, self._provider | {"enable_cuda_graph": 1})

    def _bind(self, feed: Feed) -> _Bound:
        shapes = _shapes(feed)
        if (key := repr(sorted(shapes.items()))) not in self._bound:
            started = self._specialized(shapes) if shapes in self._graphs else self._session
            self._bound[key] = _Bound(started, feed, self._plain.run(feed), self._stream, self._index)
        self._bound[key].upload(feed)
        return self._bound[key]

    def run(self, feed: Feed) -> Feed:
        cuda.use(self._index)
        if _shapes(feed) not in self._graphs:
            return self._plain.run(feed)
        bound = self._bind(feed)
        bound.enqueue()
        return bound.download()

    def resident(self, feed: Feed) -> Callable[[int], list[float]]:
        cuda.use(self._index)
        return partial(self._stream.time, self._bind(feed).enqueue)

    def close(self) -> None:
        self._stream.wait()
        buffers = [buffer for bound in self._bound.values() for buffer in bound.buffers.values()]
        self._bound.clear()
        self._plain.close()
        self._session = None
        for buffer in buffers:
            buffer.free()


def _shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in feed.items()}
