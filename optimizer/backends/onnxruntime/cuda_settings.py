"""What an engine for ONNX Runtime on CUDA runs under."""

from __future__ import annotations

from typing import Any

from optimizer.backends import Settings


class CudaSettings(Settings):
    # The options of the CUDA provider.
    provider: dict[str, Any] = {}
    # The input shapes to capture a CUDA graph for.
    graphs: list[dict[str, list[int]]] = []
    # The source model's nodes that each of the build's own fusions replaced.
    merged: dict[str, list[str]] = {}
