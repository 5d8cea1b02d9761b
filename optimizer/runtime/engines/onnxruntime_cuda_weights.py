"""A decoder's weights on the GPU, which the sessions of its two graphs share."""

import json
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from optimizer.runtime.engines import streams
from optimizer.runtime.engines.dlpack import DeviceArray
from optimizer.runtime.engines.onnxruntime import session_options

# Beside the decoder: its graph for single tokens, and each weight's offset in the file of both, its type and its shape.
STEP, WEIGHTS = "step.onnx", "weights.json"


class DeviceWeights:
    def __init__(self, decoder: Path, stream: streams.Stream, index: int) -> None:
        self._values: dict[str, Any] = {}
        self._buffers: list[streams.Buffer] = []
        for name, (offset, dtype, shape) in json.loads(decoder.with_name(WEIGHTS).read_text()).items():
            array = np.fromfile(f"{decoder}.data", dtype, prod(shape), offset=offset)
            self._buffers.append(buffer := streams.Buffer())
            stream.copy_to(buffer.reserve(array.nbytes), array)
            stream.wait()
            held = DeviceArray(buffer.address, tuple(shape), array.dtype, index, streams.to_host)
            self._values[name] = ort.OrtValue.from_dlpack(held)

    def session_options(self) -> Any:
        options = session_options(1)
        for name, value in self._values.items():
            options.add_initializer(name, value)
        return options

    def free(self) -> None:
        for buffer in self._buffers:
            buffer.free()
