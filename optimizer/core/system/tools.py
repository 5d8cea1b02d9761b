"""The packages that steps need, by name: their versions, and the extra of ours that installs each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from importlib import metadata

from optimizer.runtime import packages
from optimizer.runtime.engines import all_backends
from optimizer.runtime.packages import Package

_EXTRAS = {
    "torch": ("torch", "onnxscript"),
    "hf": ("transformers", "sentence-transformers", "peft", "sentencepiece"),
    "timm": ("timm",),
    "text": ("huggingface-hub", "safetensors", "tokenizers"),
    "audio": ("soundfile", "soxr", "jiwer"),
    "ocr": ("opencv-python-headless",),
    "parquet": ("pyarrow",),
    "tensorflow": ("tensorflow", "tf2onnx"),
    "tensorrt": ("tensorrt",),
    "tensorrt-rtx": ("tensorrt-rtx",),
    "openvino": ("openvino",),
    "litert": ("ai-edge-litert",),
    "sign": ("cryptography",),
    "mlflow": ("mlflow",),
    "ray": ("ray",),
    "s3": ("fsspec", "s3fs"),
}
_WITH_ALTERNATIVES = (Package("tensorflow", ("tensorflow-cpu",)), Package("mlflow", ("mlflow-skinny",)))


@cache
def package(name: str) -> Package:
    known = (*_WITH_ALTERNATIVES, *(each for backend in all_backends().values() for each in backend.packages))
    found = next((each for each in known if each.name == name), Package(name))
    extra = next((extra for extra, names in _EXTRAS.items() if name in names), None)
    return replace(found, command=f'pip install ".[{extra}]"') if extra else found


def inventory() -> dict[str, str]:
    found = ((distribution.name, distribution.version) for distribution in metadata.distributions())
    return {re.sub("[-_.]+", "-", name.lower()): number for name, number in reversed(list(found)) if name}


def version(tool: str, inventory: Mapping[str, str] | None = None) -> str | None:
    """Return its version on this host, or on the one with this `inventory`."""
    return package(tool).version(inventory)


def require(names: Iterable[str], purpose: str) -> None:
    packages.require(map(package, names), purpose)
