"""ONNX Runtime sessions for looking at a model: references, statistics and trials."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.graph import Feed


class DeviceError(RuntimeError):
    """The CUDA provider was asked for and did not start."""


def session_options(threads: int | None = None, *, packed: bool = True) -> Any:
    """Unless `packed`, the session keeps no second copy of its weights, which only pays over many runs."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads or 0
    # Idle threads that spin would take the cores from NumPy, or from the session whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(not packed)))
    return options


def start(path: Path, options: Any, cuda: dict[str, Any] | None = None) -> Any:
    """A session on the CPU, or on the GPU given provider options. It never falls back from one to the other."""
    providers: list[Any] = ["CPUExecutionProvider"]
    if cuda is not None:
        if "CUDAExecutionProvider" not in ort.get_available_providers():
            raise DeviceError("this ONNX Runtime has no CUDA provider")
        ort.preload_dlls()
        providers.insert(0, ("CUDAExecutionProvider", cuda))
    session = ort.InferenceSession(str(path), options, providers=providers, enable_fallback=False)
    if cuda is not None and "CUDAExecutionProvider" not in session.get_providers():
        raise DeviceError("ONNX Runtime's CUDA provider did not load, and the session fell back to the CPU")
    return session


class Session:
    """Runs a model from name-to-array dicts to the same. On the GPU, TF32 is off."""

    def __init__(
        self,
        model: ir.Model | Path,
        device: str = "cpu",
        *,
        lean: bool = False,
        optimize: bool = True,
        simulate: bool = False,
        packed: bool = True,
    ) -> None:
        options = session_options(packed=packed)
        if simulate:
            # Q/DQ is computed in float. The CPU's integer kernels would saturate on another target's weights.
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if lean:
            # Run a tensor's readers as soon as it exists, so that it can be freed.
            options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
            options.enable_mem_pattern = False
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        cuda = {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"} if device == "cuda" else None
        if isinstance(model, Path):
            path = model
        else:
            from calibration.graph import save

            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = Path(self._folder.name, "model.onnx")
            save(model, path)
        self._session = start(path, options, cuda)
        self.inputs: list[str] = [item.name for item in self._session.get_inputs()]
        self.outputs: list[str] = [item.name for item in self._session.get_outputs()]

    def run(self, feed: Feed) -> Feed:
        results = self._session.run(None, {name: feed[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))
