"""Loads a release and predicts. It needs NumPy, the engine's library and what reads the items, and never the compiler.

Planning imports the declarations of tasks and backends from here, so this `np` is imported on first use, and other
libraries where they are used.
"""

import os

from optimizer.runtime.errors import EngineError, GateError, InputError, OptimizeError, SetupError, StepError, suggest
from optimizer.runtime.lazy import np
from optimizer.runtime.tensors import Array, Feed, Signature, Tensor

__all__ = ["Array", "Feed", "Signature", "Tensor", "np"]
__all__ += ["EngineError", "GateError", "InputError", "OptimizeError", "SetupError", "StepError", "suggest"]

# Both runtimes report home unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
