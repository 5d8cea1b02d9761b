"""The few calls into NVIDIA's driver that finding a GPU, moving arrays and timing need. No CUDA toolkit is involved."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from optimizer.errors import SetupError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]

_COMPUTE_CAPABILITY = (75, 76)
_CAPTURE_THREAD_LOCAL = 1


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


def _handle(function: str, *arguments: Any) -> c_void_p:
    result = c_void_p()
    _call(function, byref(result), *arguments)
    return result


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
    return _handle("cuDevicePrimaryCtxRetain", _integer("cuDeviceGet", index))


def use(index: int) -> None:
    """Make GPU `index` current for this thread, and so for the runtimes that it calls."""
    _call("cuCtxSetCurrent", _context(index))


def memory_in_use() -> int:
    free, total = c_size_t(), c_size_t()
    _call("cuMemGetInfo_v2", byref(free), byref(total))
    return total.value - free.value


class Buffer:
    """Device memory that grows on demand, and otherwise keeps its address."""

    def __init__(self) -> None:
        self.address, self._size = 0, 0

    def reserve(self, size: int) -> int:
        if size > self._size or not self.address:
            self.free()
            self.address, self._size = _handle("cuMemAlloc_v2", c_size_t(max(size, 1))).value or 0, size
        return self.address

    def free(self) -> None:
        if self.address:
            _call("cuMemFree_v2", c_void_p(self.address))
            self.address, self._size = 0, 0


@dataclass(frozen=True)
class Graph:
    """Kernels that start with one call, on the addresses that they were recorded with."""

    handle: c_void_p
    stream: c_void_p

    def launch(self) -> None:
        _call("cuGraphLaunch", self.handle, self.stream)

    def free(self) -> None:
        _call("cuGraphExecDestroy", self.handle)


class Stream:
    def __init__(self) -> None:
        self._handle = _handle("cuStreamCreate", 1)
        self.address = self._handle.value or 0

    def upload(self, array: Array, buffer: Buffer) -> int:
        """`array` must be contiguous. The driver has taken its copy when this returns."""
        address = buffer.reserve(array.nbytes)
        if array.nbytes:
            source, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            _call("cuMemcpyHtoDAsync_v2", c_void_p(address), source, size, self._handle)
        return address

    def download(self, buffer: Buffer, array: Array) -> Array:
        if array.nbytes:
            into, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            _call("cuMemcpyDtoHAsync_v2", into, c_void_p(buffer.address), size, self._handle)
        self.wait()
        return array

    def wait(self) -> None:
        _call("cuStreamSynchronize", self._handle)

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        """Record what `enqueue` launches, without running it."""
        recorded = c_void_p()
        _call("cuStreamBeginCapture_v2", self._handle, _CAPTURE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            _call("cuStreamEndCapture", self._handle, byref(recorded))
        try:
            return Graph(_handle("cuGraphInstantiateWithFlags", recorded, c_size_t(0)), self._handle)
        finally:
            _call("cuGraphDestroy", recorded)

    def time(self, enqueue: Callable[[], object], count: int) -> list[float]:
        """The seconds that each of `count` calls takes on the device, queued back to back with no wait between."""
        events = [_handle("cuEventCreate", 0) for _ in range(count + 1)]
        for event in events:
            enqueue()
            _call("cuEventRecord", event, self._handle)
        self.wait()
        seconds, elapsed = [], c_float()
        for start, end in pairwise(events):
            _call("cuEventElapsedTime", byref(elapsed), start, end)
            seconds.append(elapsed.value / 1000)
        for event in events:
            _call("cuEventDestroy_v2", event)
        return seconds
