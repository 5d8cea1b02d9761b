"""OpenVINO on the CPU. The engine is its IR, converted from the same ONNX graph as every other target's."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from optimizer.arrays import Feed
from optimizer.backends import Built, Engine, Request, Survey
from optimizer.errors import InputError

# It reports home unless this is set before it is imported.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

FILE = "model.xml"
_TYPES = {"u8": "int8", "i8": "int8", "f32": "fp32", "f16": "fp16", "bf16": "bf16"}
_COMPUTES = frozenset({"Convolution", "Deconvolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell"})
_CONVERSIONS = {"FakeQuantize": "quantize", "Reorder": "reformat", "Convert": "reformat"}


def build(request: Request) -> Built:
    import openvino as ov

    from calibration import graph, precision

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        graph.save(request.model, Path(folder, "model.onnx"))
        try:
            model = ov.Core().read_model(Path(folder, "model.onnx"))
        except Exception as error:
            lines = [line for line in str(error).split("\n") if line.strip() and "src/" not in line]
            raise InputError(f"OpenVINO cannot convert the model: {' '.join(lines)[:1000]}") from error
        for port, value in zip(model.outputs, request.model.graph.outputs, strict=True):
            port.get_tensor().set_names({value.name})
        ov.save_model(model, request.folder / FILE, compress_to_fp16=False)
    config = {
        "PERFORMANCE_HINT": request.options.hint.upper(),
        # Left alone, it computes FP32 layers in BF16 wherever the CPU can, and quantises others as it runs.
        "INFERENCE_PRECISION_HINT": "bf16" if "bf16" in precision.asked(request.model).values() else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    }
    config |= {"INFERENCE_NUM_THREADS": str(request.options.threads)} if request.options.threads else {}
    return Built(FILE, f"openvino {ov.__version__.partition('-')[0]}", {"config": config})


def _compiled(engine: Engine) -> Any:
    import openvino as ov

    try:
        return ov.Core().compile_model(engine.path, "CPU", dict(engine.settings["config"]))
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot compile the model for this CPU: {' '.join(str(error).split())}") from error


class Runner:
    def __init__(self, compiled: Any, outputs: list[str]) -> None:
        self._request, self._outputs = compiled.create_infer_request(), outputs

    def run(self, feed: Feed) -> Feed:
        return dict(zip(self._outputs, self._request.infer(feed).to_tuple(), strict=True))

    def resident(self, feed: Feed) -> None:
        return None

    def close(self) -> None:
        self._request = None


def load(engine: Engine) -> Runner:
    return Runner(_compiled(engine), [output["name"] for output in engine.meta["outputs"]])


def survey(engine: Engine) -> Survey:
    """A compiled layer lists the IR's layers that it stands for, which are named after the ONNX nodes."""
    precisions: dict[str, str] = {}
    conversions = []
    for layer in _compiled(engine).get_runtime_model().get_ordered_ops():
        kind, built, names = (
            layer.get_rt_info()[key].astype(str) for key in ("layerType", "runtimePrecision", "originalLayersNames")
        )
        if kind in _CONVERSIONS:
            conversions.append({"name": layer.get_friendly_name(), "kind": _CONVERSIONS[kind]})
        elif kind in _COMPUTES or kind in ("ScaledDotProductAttention", "Subgraph"):
            # The inputs of a fused subgraph say nothing of what is inside it, unless all is float.
            known = _TYPES.get(built, "unknown") if kind != "Subgraph" or engine.meta["asked"] != "int8" else "unknown"
            for name in names.split(","):
                stems = [name[:end] for end, letter in enumerate(f"{name}/") if letter == "/"]
                precisions.update(
                    dict.fromkeys(stems, known) if kind in _COMPUTES else dict.fromkeys(stems, known) | precisions
                )
    return Survey(precisions, conversions, [], engine.meta["asked"] == "fp16" and "fp16" not in precisions.values())
