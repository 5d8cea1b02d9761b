"""Compiles a CUDA kernel of our own for the GPU at hand, with NVRTC, and launches it."""

from collections.abc import Mapping, Sequence
from ctypes import c_float, c_int, c_void_p
from typing import Any

from cuda.bindings import driver, nvrtc

from optimizer.runtime import SetupError
from optimizer.runtime.engines import cuda
from optimizer.runtime.engines.streams import Stream, check

_BLOCK = 256


def compile_kernel(source: str, macros: Mapping[str, Any], capability: str) -> bytes:
    """Return machine code for GPUs of a capability such as "9.0"."""
    defined = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    _, program = nvrtc.nvrtcCreateProgram((defined + source).encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=sm_{capability.replace('.', '')}".encode()])[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            raise SetupError(f"NVRTC cannot compile for SM {capability}: {log[:-1].decode()} Upgrade it.")
        nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """It is loaded on the current GPU, which must be `device`."""

    def __init__(self, source: str, name: str, macros: Mapping[str, Any], device: int, block: int = _BLOCK) -> None:
        self._block = block
        module = check(driver.cuModuleLoadData(compile_kernel(source, macros, cuda.gpus()[device].capability)))
        self._function = check(driver.cuModuleGetFunction(module, name.encode()))

    def launch(self, stream: Stream, grid: tuple[int, int], pointers: Sequence[int], numbers: Sequence[float]) -> None:
        """Start at least `grid[0]` threads in each of `grid[1]` rows of blocks. The pointers are given first."""
        kinds = (c_float if isinstance(number, float) else c_int for number in numbers)
        arguments = (*pointers, *numbers), (*[c_void_p] * len(pointers), *kinds)
        blocks = -(-grid[0] // self._block), grid[1], 1
        check(driver.cuLaunchKernel(self._function, *blocks, self._block, 1, 1, 0, stream.address, arguments, 0))
