"""Runs an ONNX file in an ONNX Runtime session."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnxruntime.capi import onnxruntime_pybind11_state as state

from calibration.graphs import session
from optimizer import backends
from optimizer.errors import InputError
from optimizer.tensors.arrays import Feed

REFUSALS = (state.Fail, state.InvalidGraph, state.InvalidArgument, state.NotImplemented, state.RuntimeException)


def start(path: Path, options: Any, cuda: dict[str, Any] | None = None) -> Any:
    try:
        return session.start(path, options, cuda)
    except REFUSALS as error:
        raise InputError(
            f"ONNX Runtime cannot load the model on the {'CPU' if cuda is None else 'GPU'}: {error}"
        ) from error


class Runner(backends.Runner):
    def __init__(self, started: Any) -> None:
        self._session = started
        self._outputs = [output.name for output in started.get_outputs()]

    def run(self, feed: Feed) -> Feed:
        return dict(zip(self._outputs, self._session.run(None, feed), strict=True))

    def fork(self) -> Runner:
        return self

    def close(self) -> None:
        self._session = None
