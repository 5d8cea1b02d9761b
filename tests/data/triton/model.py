"""Stands in for NVIDIA's backends, which the server from PyPI lacks. It runs `model.onnx`, and joins requests."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}


class TritonPythonModel:
    def initialize(self, arguments):
        self.config = json.loads(arguments["model_config"])
        folder = Path(arguments["model_repository"], arguments["model_version"])
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def execute(self, requests):
        if len(requests) > 1 and not self.config["max_batch_size"]:
            return [self.execute([request])[0] for request in requests]
        outputs, feed = [port["name"] for port in self.config["output"]], {}
        for port in self.session.get_inputs():
            parts = [triton.get_input_tensor_by_name(request, port.name).as_numpy() for request in requests]
            joined = np.concatenate(parts).astype(TYPES.get(port.type, parts[0].dtype))
            feed[port.name] = joined if port.shape else joined.reshape(())
        ends = np.cumsum(list(map(len, parts)))[:-1]
        results = (np.split(np.atleast_1d(result), ends) for result in self.session.run(outputs, feed))
        shares = zip(*results, strict=True)
        return [triton.InferenceResponse(list(map(triton.Tensor, outputs, share))) for share in shares]
