"""Turns a trained model into a validated serving engine.

`run` runs a recipe, and `verify` and `load` open what it published. Passes are written against `optimizer.api`.
"""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from optimizer.errors import GateError, InputError, OptimizeError, SetupError, StepError

if TYPE_CHECKING:
    from optimizer.release.loading import load
    from optimizer.release.verification import verify
    from optimizer.runs import run, run_all

__all__ = ["GateError", "InputError", "OptimizeError", "SetupError", "StepError", "load", "run", "run_all", "verify"]

# ONNX Runtime reports home unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LAZY = {"run": "optimizer.runs", "run_all": "optimizer.runs"}
_LAZY |= {"load": "optimizer.release.loading", "verify": "optimizer.release.verification"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'optimizer' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
