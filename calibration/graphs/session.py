"""ONNX Runtime sessions for looking at a model: references, statistics and trials."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime as ort

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.graphs.graph import Feed


class DeviceError(RuntimeError):
    """The CUDA provider was asked for and did not start."""


def session_options(threads: int | None = None, *, packed: bool = True, simulate: bool = False) -> Any:
    """Return session options. Unless `packed`, weights get no second copy, which pays only over many runs."""
    options = ort.SessionOptions()
    # An error is raised too, and a trial may expect it.
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    # Idle threads that spin would take the cores from NumPy, or from the session whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", str(int(not packed)))
    # Q/DQ is then computed in float. The CPU's integer kernels would saturate on another target's weights.
    options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
    return options


def start(path: Path, options: Any, cuda: dict[str, Any] | None = None) -> Any:
    """Return a session on the CPU, or on the GPU given `cuda` options. It never falls back from one to the other."""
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
        options = session_options(packed=packed, simulate=simulate)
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
            from calibration.graphs.graph import save

            self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            path = Path(self._folder.name, "model.onnx")
            save(model, path)
        self._session = start(path, options, cuda)
        self.path, self._device = path, device
        # Starts a session of another model, with these settings.
        self.of = partial(Session, device=device, lean=lean, optimize=optimize, simulate=simulate, packed=packed)
        self._kept: dict[str, Any] = {}
        self.inputs: list[str] = [item.name for item in self._session.get_inputs()]
        self.outputs: list[str] = [item.name for item in self._session.get_outputs()]

    def run(self, feed: Feed) -> Feed:
        results = self._session.run(None, {name: feed[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))

    def run_carrying(self, feed: Feed, carried: Mapping[str, str], *, keep: bool = True) -> Feed:
        """Run with the outputs in `carried` left on the device. With `keep`, each feeds its input in the next run."""
        binding, staying = self._session.io_binding(), set(carried.values())
        for name in self.inputs:
            if carried.get(name) in self._kept:
                binding.bind_ortvalue_input(name, self._kept[carried[name]])
            else:
                binding.bind_cpu_input(name, feed[name])
        for name in self.outputs:
            binding.bind_output(name, self._device if name in staying else "cpu")
        self._session.run_with_iobinding(binding)
        values = dict(zip(self.outputs, binding.get_outputs(), strict=True))
        if keep:
            self._kept = {name: values[name] for name in staying}
        return {name: value.numpy() for name, value in values.items() if name not in staying}

    def kept(self) -> Feed:
        return {name: value.numpy() for name, value in self._kept.items()}
