"""Finds NVIDIA's libraries by their file names, on Linux and Windows, and says whether they fit together."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from optimizer.runtime.packages import GPU_RUNTIME, installed

_NAMES = {
    "CUDA": r"libcudart\.so\.([\d.]+)|cudart64_(\d\d)\d?\.dll",
    "cuDNN": r"libcudnn\.so\.([\d.]+)|cudnn64_(\d+)\.dll",
    "TensorRT": r"libnvinfer\.so\.([\d.]+)|nvinfer_(\d+)\.dll",
}
_CUDNN = "9"


def identify(file_names: Iterable[str]) -> dict[str, list[str]]:
    """Return the versions of each library among these files. Of several links to one file, the most exact counts."""
    names = list(file_names)
    found = {}
    for library, pattern in _NAMES.items():
        versions = {m[1] or m[2] for name in names if (m := re.fullmatch(pattern, name, re.IGNORECASE))}
        if exact := sorted(v for v in versions if not any(other.startswith(f"{v}.") for other in versions)):
            found[library] = exact
    return found


def find() -> dict[str, list[str]]:
    variable = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
    folders = [Path(folder) for folder in os.environ.get(variable, "").split(os.pathsep) if folder]
    folders += [Path("/usr/local/cuda/lib64"), *Path("/usr/lib").glob("*-linux-gnu")]
    for site in (Path(folder) for folder in sys.path if folder.endswith("-packages")):
        patterns = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/*", "tensorrt*_libs", "torch/lib")
        folders += [found for pattern in patterns for found in site.glob(pattern)]
    readable = (folder for folder in folders if os.access(folder, os.R_OK) and folder.is_dir())
    return identify(path.name for folder in readable for path in folder.iterdir())


def onnxruntime_cuda() -> str | None:
    """Return the major version of CUDA that the installed onnxruntime-gpu was built for."""
    if not installed("onnxruntime-gpu"):
        return None
    stated = " ".join(metadata.requires("onnxruntime-gpu") or ())
    found = re.search(r"nvidia-cuda-runtime(?:-cu|\D{1,4})(\d+)", stated)
    return found[1] if found else None


def conflicts(found: Mapping[str, Sequence[str]], driver_cuda: str | None, needed_cuda: str | None) -> list[str]:
    majors = {name: {version.split(".")[0] for version in found.get(name, ())} for name in _NAMES}
    problems = []
    if needed_cuda:
        for name, wanted in (("CUDA", needed_cuda), ("cuDNN", _CUDNN)):
            if wanted not in majors[name]:
                have = ", ".join(found.get(name, ())) or "none"
                problems.append(f"onnxruntime-gpu needs {name} {wanted}, and this host has {have}. Run: {GPU_RUNTIME}")
        if driver_cuda and int(driver_cuda.split(".")[0]) < int(needed_cuda):
            problems.append(
                f"onnxruntime-gpu needs CUDA {needed_cuda}, and the driver runs up to {driver_cuda}. Update the driver."
            )
    return problems
