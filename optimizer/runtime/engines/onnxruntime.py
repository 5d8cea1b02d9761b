"""Runs an ONNX file in an ONNX Runtime session."""

from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

from optimizer.runtime import Feed, InputError, SetupError
from optimizer.runtime.cpu import cores
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.settings import Settings

REFUSALS = (state.Fail, state.InvalidGraph, state.InvalidArgument, state.NotImplemented, state.RuntimeException)


class CpuSettings(Settings):
    threads: int | None = None
    # Q/DQ is computed as it is written, since the integer kernels that it would be fused into take no FP8.
    simulate: bool = False


def session_options(threads: int | None, *, simulate: bool = False) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or 0
    # Idle threads that spin would take the cores from preprocessing, and from other engines.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    return options


def start_session(model: Path | bytes, options: Any, cuda: dict[str, Any] | None = None) -> Any:
    """Return a session on the CPU, or on the GPU given provider options. It never falls back from one to the other."""
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda is not None:
        ort.preload_dlls()
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    try:
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    except REFUSALS as error:
        device = "CPU" if cuda is None else "GPU"
        raise InputError(f"ONNX Runtime cannot load the model on the {device}: {error}") from error
    if cuda is not None and "CUDAExecutionProvider" not in session.get_providers():
        raise SetupError("ONNX Runtime's CUDA provider did not load. `optimize doctor` says which library is missing.")
    return session


class SessionRunner(Runner):
    input_errors = REFUSALS

    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, feed: Feed) -> Feed:
        return dict(zip(self._outputs, self._session.run(None, feed), strict=True))

    def fork(self) -> Runner:
        return self

    def close(self) -> None:
        self._session = None


class CpuRunner(SessionRunner):
    def __init__(self, engine: Engine) -> None:
        self._settings = settings = engine.read_settings(CpuSettings)
        super().__init__(start_session(engine.path, session_options(settings.threads, simulate=settings.simulate)))
        # A session's threads are fixed, so streams need a second one, and the file may be gone by then.
        divides = engine.job and engine.job.streams > 1 and not settings.threads
        self._model = engine.path.read_bytes() if divides and not any(engine.folder.glob("*.data")) else None

    def for_streams(self, streams: int) -> Runner | None:
        if self._model is None:
            return None
        # Each caller works too, beside the session's threads, which they share.
        options = session_options(max(cores() - streams + 1, 1), simulate=self._settings.simulate)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return SessionRunner(start_session(self._model, options))

    def close(self) -> None:
        super().close()
        self._model = None
