"""Which packages are installed, read from their metadata so that none is imported, and how to get one that is not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata

from optimizer.errors import SetupError

DISTRIBUTION = "recipe-optimizer"
GPU_RUNTIME = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'

# The distributions that can provide a tool, where they are not just its name.
_PROVIDERS = {
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "mlflow": ("mlflow", "mlflow-skinny"),
    "onnxruntime": ("onnxruntime", "onnxruntime-gpu"),
    "tensorrt": ("tensorrt", "tensorrt-cu13", "tensorrt-cu12", "tensorrt-bindings"),
    "tensorrt-rtx": ("tensorrt-rtx", "tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings"),
}
_EXTRAS = {"torch": "torch", "onnxscript": "torch", "transformers": "hf", "timm": "timm"}
_EXTRAS |= {"huggingface-hub": "text", "tokenizers": "text", "tensorflow": "tensorflow", "tf2onnx": "tensorflow"}
_EXTRAS |= {"openvino": "openvino", "ai-edge-litert": "litert", "pycocotools": "detection", "cryptography": "sign"}
_EXTRAS |= {"mlflow": "mlflow", "ray": "ray", "fsspec": "s3", "s3fs": "s3"}
_EXTRAS |= {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt-rtx"}


@cache
def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def inventory() -> dict[str, str]:
    found = ((distribution.name, distribution.version) for distribution in metadata.distributions())
    return {re.sub("[-_.]+", "-", name.lower()): number for name, number in reversed(list(found)) if name}


def version(tool: str, packages: Mapping[str, str] | None = None) -> str | None:
    """On this host, or on the one with this `inventory`."""
    return next(filter(None, map(installed if packages is None else packages.get, _PROVIDERS.get(tool, (tool,)))), None)


def install_command(tool: str) -> str:
    if tool == "onnxruntime-gpu":
        return GPU_RUNTIME
    return f'pip install ".[{_EXTRAS[tool]}]"' if tool in _EXTRAS else f"pip install {tool}"


def require(names: Iterable[str], purpose: str) -> None:
    names = list(names)
    if missing := [name for name in names if version(name) is None]:
        commands = " && ".join(dict.fromkeys(map(install_command, missing)))
        where = f"In a checkout of {DISTRIBUTION}, run" if '".[' in commands else "Run"
        raise SetupError(f"{purpose} needs {', '.join(missing)}, which is not installed. {where}: {commands}")
    if any(name.startswith("onnxruntime") for name in names) and all(map(installed, _PROVIDERS["onnxruntime"])):
        raise SetupError(
            f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run: {GPU_RUNTIME}"
        )
