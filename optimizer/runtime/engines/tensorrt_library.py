"""Imports TensorRT or TensorRT for RTX, and says what the engines that it builds run under."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from optimizer.runtime import SetupError
from optimizer.runtime.settings import Settings

_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}


@dataclass(frozen=True)
class TensorRtLibrary:
    trt: Any
    rtx: bool

    @property
    def strongly_typed(self) -> bool:
        return self.rtx or int(self.trt.__version__.split(".")[0]) >= 10

    @property
    def name(self) -> str:
        return f"{'tensorrt-rtx' if self.rtx else 'tensorrt'} {self.trt.__version__}"

    @property
    def command(self) -> str:
        return "tensorrt_rtx" if self.rtx else "trtexec"


def import_tensorrt(backend: str) -> TensorRtLibrary:
    try:
        found = TensorRtLibrary(import_module(_MODULES[backend]), backend == "tensorrt-rtx")
    except (ImportError, OSError) as error:
        way_out = f"Put its libraries on LD_LIBRARY_PATH (PATH on Windows), or run: pip install -U {backend}"
        raise SetupError(f"{backend} is installed and does not load ({error}). {way_out}") from error
    if not found.rtx and tuple(map(int, found.trt.__version__.split(".")[:2])) < (8, 6):
        raise SetupError(f"{found.name} is too old. Install 8.6 or later.")
    return found


class TensorRtSettings(Settings):
    # The names of the plugin libraries beside the plan.
    plugins: tuple[str, ...] = ()
    # The plan holds a runtime of its own.
    version_compatible: bool = False
    # TensorRT 8.6 has none, and uses int32.
    int64: bool = True
    # Run it in a CUDA graph.
    capture: bool = False
