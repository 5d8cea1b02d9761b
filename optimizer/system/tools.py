"""Which packages are installed, read from their metadata so that none is imported, and how to get one that is not."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata

from optimizer.errors import SetupError
from optimizer.system.runtimes import GPU_RUNTIME, RUNTIMES, Tool

DISTRIBUTION = "recipe-optimizer"

# Those that take more than `pip install NAME`. A backend's are in its row of `RUNTIMES`.
_TOOLS = (
    Tool("torch", extra="torch"),
    Tool("onnxscript", extra="torch"),
    Tool("transformers", extra="hf"),
    Tool("timm", extra="timm"),
    Tool("huggingface-hub", extra="text"),
    Tool("tokenizers", extra="text"),
    Tool("soundfile", extra="audio"),
    Tool("soxr", extra="audio"),
    Tool("jiwer", extra="audio"),
    Tool("pyarrow", extra="parquet"),
    Tool("tensorflow", alternatives=("tensorflow-cpu",), extra="tensorflow"),
    Tool("tf2onnx", extra="tensorflow"),
    Tool("cryptography", extra="sign"),
    Tool("mlflow", alternatives=("mlflow-skinny",), extra="mlflow"),
    Tool("ray", extra="ray"),
    Tool("fsspec", extra="s3"),
    Tool("s3fs", extra="s3"),
)


def _tool(name: str) -> Tool:
    known = [*_TOOLS, *(tool for runtime in RUNTIMES.values() for tool in runtime.needs)]
    return next((tool for tool in known if tool.name == name), Tool(name))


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
    lookup = installed if packages is None else packages.get
    return next(filter(None, map(lookup, (tool, *_tool(tool).alternatives))), None)


def too_new_for(tool: str, driver_cuda: str) -> str | None:
    """The message if the tool's build for CUDA 13 is installed, and the driver runs only `driver_cuda`."""
    if int(driver_cuda.split(".")[0]) >= 13 or not any(installed(f"{tool}-cu13{end}") for end in ("", "-bindings")):
        return None
    return (
        f"the installed {tool} is for CUDA 13, and the driver runs up to CUDA {driver_cuda}. Update the driver, or "
        f"run: pip uninstall -y {tool} {tool}-cu13 {tool}-cu13-libs {tool}-cu13-bindings && "
        f'pip install {tool}-cu12 "cuda-bindings<13"'
    )


def install_command(name: str) -> str:
    tool = _tool(name)
    if tool.extra:
        return f'pip install ".[{tool.extra}]"'
    return tool.command or f"pip install {name}"


def require(names: Iterable[str], purpose: str) -> None:
    names = list(names)
    if missing := [name for name in names if version(name) is None]:
        commands = " && ".join(dict.fromkeys(map(install_command, missing)))
        where = f"In a checkout of {DISTRIBUTION}, run" if '".[' in commands else "Run"
        raise SetupError(f"{purpose} needs {', '.join(missing)}, which is not installed. {where}: {commands}")
    rivals = ("onnxruntime", "onnxruntime-gpu")
    if any(name in rivals for name in names) and all(map(installed, rivals)):
        raise SetupError(
            f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run: {GPU_RUNTIME}"
        )
