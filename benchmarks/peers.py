"""Quantise one ONNX model with another tool, at that tool's defaults.

    python benchmarks/peers.py PEER MODEL.onnx CALIBRATION.npz OUT.onnx

It imports nothing from this project, because ModelOpt needs an environment of its own.
The last line printed is the seconds taken.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

Arrays = dict[str, Any]
BATCH = 8
BUDGET = 0.015


def batches(arrays: Arrays, size: int = BATCH) -> list[Arrays]:
    count = len(next(iter(arrays.values())))
    return [{name: array[i : i + size] for name, array in arrays.items()} for i in range(0, count, size)]


def _nncf_options(model: onnx.ModelProto) -> dict[str, Any]:
    import nncf

    transformer = any(node.op_type == "LayerNormalization" for node in model.graph.node)
    return {"model_type": nncf.ModelType.TRANSFORMER} if transformer else {}


def nncf_default(source: str, arrays: Arrays, out: str) -> None:
    import nncf

    model = onnx.load(source)
    onnx.save(nncf.quantize(model, nncf.Dataset(batches(arrays, 1)), **_nncf_options(model)), out)


def nncf_budget(source: str, arrays: Arrays, out: str) -> None:
    """NNCF's accuracy control, asked for 98.5% agreement on the calibration samples."""
    import nncf
    import onnxruntime

    model, samples = onnx.load(source), batches(arrays, 1)
    reference = onnxruntime.InferenceSession(source)
    labelled = [(sample, reference.run(None, sample)[0].argmax()) for sample in samples]

    def agreement(candidate: onnx.ModelProto, items: Any) -> tuple[float, list[float]]:
        session = onnxruntime.InferenceSession(candidate.SerializeToString())
        hits = [float(session.run(None, sample)[0].argmax() == top) for sample, top in items]
        return float(np.mean(hits)), hits

    data = nncf.Dataset(labelled, lambda item: item[0])
    tuned = nncf.quantize_with_accuracy_control(model, data, data, agreement, max_drop=BUDGET, **_nncf_options(model))
    onnx.save(tuned, out)


def modelopt(source: str, arrays: Arrays, out: str) -> None:
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{name}:{'x'.join(map(str, (BATCH, *a.shape[1:])))}" for name, a in arrays.items())
    # FP32 for the float remainder, so that a CPU can score the result and TensorRT 8.6 can parse it.
    quantize(
        source,
        calibration_data=arrays,
        calibration_shapes=shapes,
        calibration_eps=["cpu"],
        high_precision_dtype="fp32",
        output_path=out,
    )


def ort(source: str, arrays: Arrays, out: str, *, dynamic: bool) -> None:
    from onnxruntime import quantization

    if dynamic:
        quantization.quantize_dynamic(source, out, per_channel=True, reduce_range=True)
        return
    feed = iter(batches(arrays))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Arrays | None:
            return next(feed, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, out, Reader(), per_channel=True, reduce_range=True, activation_type=unsigned)


PEERS: dict[str, Callable[[str, Arrays, str], None]] = {
    "nncf": nncf_default,
    "nncf-budget": nncf_budget,
    "modelopt": modelopt,
    "ort-static": partial(ort, dynamic=False),
    "ort-dynamic": partial(ort, dynamic=True),
}


def main() -> None:
    peer, source, calibration, out = sys.argv[1:]
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
    start = time.perf_counter()
    PEERS[peer](source, dict(np.load(calibration)), out)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
