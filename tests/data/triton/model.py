"""Stands in for Triton's ONNX Runtime backend, which the server from PyPI lacks. It joins requests as that does."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        self.config = json.loads(arguments["model_config"])
        folder = Path(arguments["model_repository"], arguments["model_version"])
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")

    def execute(self, requests):
        inputs, outputs = ([port["name"] for port in self.config[side]] for side in ("input", "output"))
        given = {name: [triton.get_input_tensor_by_name(r, name).as_numpy() for r in requests] for name in inputs}
        results = self.session.run(outputs, {name: np.concatenate(parts) for name, parts in given.items()})
        ends = np.cumsum([len(part) for part in given[inputs[0]]])[:-1]
        shares = zip(*(np.split(result, ends) for result in results), strict=True)
        return [triton.InferenceResponse(list(map(triton.Tensor, outputs, share))) for share in shares]
