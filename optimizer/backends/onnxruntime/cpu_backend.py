"""ONNX Runtime on the CPU. The engine is the ONNX file, which the runtime optimises for each host as it loads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

from calibration.graphs import session
from optimizer.backends import Built, Engine, Request, Survey
from optimizer.errors import InputError
from optimizer.tensors.arrays import Feed

FILE = "model.onnx"
REFUSALS = (state.Fail, state.InvalidGraph, state.InvalidArgument, state.NotImplemented, state.RuntimeException)


def start(path: Path, options: Any, cuda: dict[str, Any] | None = None) -> Any:
    try:
        return session.start(path, options, cuda)
    except REFUSALS as error:
        raise InputError(
            f"ONNX Runtime cannot load the model on the {'CPU' if cuda is None else 'GPU'}: {error}"
        ) from error


class Runner:
    def __init__(self, started: Any) -> None:
        self._session = started
        self._outputs = [output.name for output in started.get_outputs()]

    def run(self, feed: Feed) -> Feed:
        return dict(zip(self._outputs, self._session.run(None, feed), strict=True))

    def resident(self, feed: Feed) -> None:
        return None

    def close(self) -> None:
        self._session = None


def build(request: Request) -> Built:
    from calibration.graphs import graph, precision
    from optimizer.backends.onnxruntime import cpu_kernels

    if "bf16" in precision.asked(request.model).values():
        raise InputError("ONNX Runtime has no BF16 kernels for the CPU. Use `dtype: fp16`, or a GPU target.")
    graph.save(cpu_kernels.rewrite(request.model), request.folder / FILE, single_file=True)
    start(request.folder / FILE, session.session_options(packed=False))
    return Built(FILE, f"onnxruntime {ort.__version__}", {"threads": request.options.threads})


def load(engine: Engine) -> Runner:
    return Runner(start(engine.path, session.session_options(engine.settings.get("threads"))))


def survey(engine: Engine) -> Survey:
    from optimizer.backends.onnxruntime import optimized_graph

    return optimized_graph.survey(engine.path, None, {})
