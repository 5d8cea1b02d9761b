"""Runs an ONNX file in an ONNX Runtime session."""

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as state

from optimizer.runtime import Array, Feed, InputError, SetupError, np
from optimizer.runtime.cpu import cores
from optimizer.runtime.engines import SHARED_WEIGHTS, Engine, Runner
from optimizer.runtime.generation import LOGITS_START, cache_inputs
from optimizer.runtime.generation.cache import Cache
from optimizer.runtime.settings import Settings

REFUSALS = (state.Fail, state.InvalidGraph, state.InvalidArgument, state.NotImplemented, state.RuntimeException)
LAST_LOGITS = np.array([-1], np.int64)


class CpuSettings(Settings):
    threads: int | None = None
    # Q/DQ is computed as it is written, since the integer kernels that it would be fused into take no FP8.
    simulate: bool = False
    # A decoder's attention is fused, and can write its cache in place.
    in_place: bool = False
    # The source model's nodes that each of the build's own fusions replaced.
    merged: dict[str, list[str]] = field(default_factory=dict)


def session_options(threads: int | None, *, simulate: bool = False, decodes: bool = False) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or 0
    # Idle threads that spin would take the cores from preprocessing, and from other engines. But a decoder's next
    # step follows at once, and waking them for it takes a twentieth of its time.
    options.add_session_config_entry("session.force_spinning_stop", str(int(not decodes)))
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    return options


def add_weights(options: Any, files: Mapping[str, Array | bytes]) -> None:
    """Hand over the contents of a model's weight files, by their names. They must outlive the session's start."""
    if contents := list(files.values()):
        options.add_external_initializers_from_files_in_memory(list(files), contents, list(map(len, contents)))


def _withheld_weights(model: Path) -> dict[str, Array]:
    """Return the files that the runtime must not open itself.

    It cannot follow a decrypted engine's links. And it would map shared weights, and so read their file again.
    """
    files = model.parent.rglob("*.data" if model.is_symlink() else SHARED_WEIGHTS)
    return {file.relative_to(model.parent).as_posix(): np.memmap(file, mode="r") for file in files}


def start_session(model: Path | bytes, options: Any, cuda: dict[str, Any] | None = None) -> Any:
    """Return a session on the CPU, or on the GPU given provider options. It never falls back from one to the other."""
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda is not None:
        ort.preload_dlls()
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    weights = _withheld_weights(model) if isinstance(model, Path) else {}
    add_weights(options, weights)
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

    def __init__(self, session: Any, run_options: Any = None) -> None:
        self._session, self._run_options = session, run_options
        self._outputs = [output.name for output in session.get_outputs()]

    def run(self, feed: Feed) -> Feed:
        return dict(zip(self._outputs, self._session.run(None, feed, self._run_options), strict=True))

    def fork(self) -> Runner:
        return self

    def close(self) -> None:
        self._session = None


def with_last_logits(session: Any, fixed: Feed) -> Feed:
    """Return a cache's fixed inputs, with the one that spares all logits but the last, if the graph has it."""
    optional = [tensor.name for tensor in session.get_overridable_initializers()]
    return fixed | {LOGITS_START: LAST_LOGITS} if LOGITS_START in optional else fixed


class CpuRunner(SessionRunner):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = settings = engine.read_settings(CpuSettings)
        options = session_options(
            settings.threads, simulate=settings.simulate, decodes=bool(cache_inputs(engine.inputs))
        )
        super().__init__(start_session(engine.path, options))
        # A session's threads are fixed, so streams need a second one, and the file may be gone by then.
        divides = engine.job and engine.job.streams > 1 and not settings.threads
        self._model = engine.path.read_bytes() if divides and not any(engine.folder.rglob("*.data")) else None

    def for_streams(self, streams: int) -> Runner | None:
        if self._model is None:
            return None
        # Each caller works too, beside the session's threads, which they share.
        options = session_options(max(cores() - streams + 1, 1), simulate=self._settings.simulate)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return SessionRunner(start_session(self._model, options))

    def open_cache(self, fixed: Feed, capacity: int) -> Cache:
        fixed = with_last_logits(self._session, fixed)
        if self._settings.in_place:
            from optimizer.runtime.engines.onnxruntime_cache import InPlaceCache

            return InPlaceCache(self, self._engine, self._session, fixed, capacity)
        return Cache(self, self._engine.inputs, fixed)

    def close(self) -> None:
        super().close()
        self._model = None
