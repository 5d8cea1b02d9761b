"""Finds the GPUs. Every run asks, so this calls the driver itself: NVIDIA's bindings take long to import."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

from optimizer.runtime import SetupError

_COMPUTE_CAPABILITY = (75, 76)


@cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    return driver if driver.cuInit(0) == 0 else None


def _call(function: str, *arguments: Any) -> None:
    driver = _driver()
    if driver is None:
        raise SetupError("no NVIDIA GPU was found. Check that `nvidia-smi` lists one.")
    if status := getattr(driver, function)(*arguments):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, byref(text))
        raise SetupError(f"the NVIDIA driver refused {function}: {(text.value or b'').decode()} (error {status}).")


def _integer(function: str, *arguments: Any) -> int:
    result = c_int()
    _call(function, byref(result), *arguments)
    return result.value


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    # The newest CUDA that the driver runs, such as "13.0".
    cuda: str

    def __str__(self) -> str:
        return f"{self.name} (SM {self.capability})"


@cache
def gpus() -> tuple[Gpu, ...]:
    if _driver() is None:
        return ()
    found, version = [], _integer("cuDriverGetVersion")
    for index in range(_integer("cuDeviceGetCount")):
        device, name = _integer("cuDeviceGet", index), ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), device)
        capability = ".".join(str(_integer("cuDeviceGetAttribute", part, device)) for part in _COMPUTE_CAPABILITY)
        found.append(Gpu(name.value.decode(), capability, f"{version // 1000}.{version % 1000 // 10}"))
    return tuple(found)


@cache
def _context(index: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _integer("cuDeviceGet", index))
    return context


def use(index: int) -> None:
    """Make GPU `index` current for this thread, and so for the runtimes that it calls."""
    _call("cuCtxSetCurrent", _context(index))


def find_gpu(among: Sequence[Gpu], name: str | None, device: int | None) -> int | None:
    """Return the index of the first GPU whose name has every word of `name`, at `device` if that is given."""
    wanted = set((name or "").lower().replace("-", " ").split())
    for index, gpu in enumerate(among):
        if device in (None, index) and wanted <= set(gpu.name.lower().replace("-", " ").split()):
            return index
    return None


@contextmanager
def using(index: int | None) -> Iterator[None]:
    """Make GPU `index` current within the block, and then the one that the host program had. None stands for a CPU."""
    if index is None:
        yield
        return
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
