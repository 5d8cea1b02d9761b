"""Memory, copies, graphs and timing on the current GPU, through NVIDIA's bindings."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from threading import Condition, Lock
from typing import Any

import numpy as np
from cuda.bindings import driver

from optimizer.runtime import Array, SetupError
from optimizer.runtime.engines import Runner, cuda
from optimizer.runtime.engines.dlpack import LEGACY_STREAM, DeviceArray
from optimizer.runtime.engines.staging import STAGED_FROM, send_staged


def check(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise SetupError(f"the NVIDIA driver refused a call: {driver.cuGetErrorString(status)[1].decode()}.")
    return results[0] if len(results) == 1 else results


def memory_in_use() -> int:
    free, total = check(driver.cuMemGetInfo())
    return int(total - free)


def to_host(array: DeviceArray) -> Array:
    copy = np.empty(array.shape, array.dtype)
    if copy.nbytes:
        array.wait(None)
        with cuda.using(array.device):
            check(driver.cuMemcpyDtoH(copy.ctypes.data, array.address, copy.nbytes))
    return copy


class _SharedLock:
    def __init__(self) -> None:
        self._entrance, self._left, self._inside = Lock(), Condition(), 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entrance, self._left:
            self._inside += 1
        try:
            yield
        finally:
            with self._left:
                self._inside -= 1
                self._left.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entrance:
            with self._left:
                self._left.wait_for(lambda: not self._inside)
            yield


# A library that may wait for the whole device shares this, since such a wait fails while any stream is being captured.
CAPTURE_LOCK = _SharedLock()


class Buffer:
    """Device memory, with pinned host memory to stage its copies. Each keeps its address until it has to grow."""

    def __init__(self) -> None:
        self.address, self._size = 0, 0
        self._pinned: Array = np.empty(0, np.uint8)

    def reserve(self, size: int) -> int:
        if size > self._size or not self.address:
            size = max(size, self._size * 3 // 2, 1)
            self._free_device()
            self.address, self._size = int(check(driver.cuMemAlloc(size))), size
        return self.address

    def staging(self, size: int) -> Array:
        if size > len(self._pinned):
            room = max(size, len(self._pinned) * 3 // 2)
            self._free_pinned()
            memory = (ctypes.c_uint8 * room).from_address(check(driver.cuMemHostAlloc(room, 0)))
            self._pinned = np.ctypeslib.as_array(memory)
        return self._pinned[:size]

    def _free_device(self) -> None:
        if self.address:
            check(driver.cuMemFree(self.address))
        self.address, self._size = 0, 0

    def _free_pinned(self) -> None:
        if len(self._pinned):
            check(driver.cuMemFreeHost(self._pinned.ctypes.data))
        self._pinned = np.empty(0, np.uint8)

    def free(self) -> None:
        self._free_device()
        self._free_pinned()


def free_with(owner: object, device: int, *held: "Buffer | Stream") -> None:
    """Free these when `owner` is gone."""

    def free() -> None:
        with cuda.using(device):
            for each in held:
                each.free()

    weakref.finalize(owner, free).atexit = False


@dataclass(frozen=True)
class Graph:
    """Kernels that start with one call, on the addresses that they were recorded with."""

    handle: Any
    stream: Any

    def launch(self) -> None:
        check(driver.cuGraphLaunch(self.handle, self.stream))

    def free(self) -> None:
        check(driver.cuGraphExecDestroy(self.handle))


class Event:
    """The point that a stream's queue has reached."""

    def __init__(self, stream: Any, device: int) -> None:
        self._device = device
        self._handle = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        weakref.finalize(self, driver.cuEventDestroy, self._handle).atexit = False
        check(driver.cuEventRecord(self._handle, stream))

    def wait(self, stream: int | None = None) -> None:
        """Make that stream wait for the work before this point, or with None this thread."""
        with cuda.using(self._device):
            if stream is None:
                check(driver.cuEventSynchronize(self._handle))
            else:
                check(driver.cuStreamWaitEvent(stream, self._handle, 0))


class _ResultPool:
    """Device memory for the arrays that callers are given. It is used again once they have let go of it."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._idle: dict[int, list[int]] = defaultdict(list)
        weakref.finalize(self, self._free, self._idle, device)

    @staticmethod
    def _free(idle: dict[int, list[int]], device: int) -> None:
        with cuda.using(device):
            for address in (address for addresses in idle.values() for address in addresses):
                driver.cuMemFree(address)

    def _take_back(self, size: int, address: int) -> None:
        self._idle[size].append(address)

    def new(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        size = 1 << (prod(shape) * dtype.itemsize - 1).bit_length()
        try:
            address = self._idle[size].pop()
        except IndexError:
            address = int(check(driver.cuMemAlloc(size)))
        array = DeviceArray(address, shape, dtype, self._device, to_host)
        weakref.finalize(array, self._take_back, size, address)
        return array


class Stream:
    def __init__(self, device: int) -> None:
        cuda.use(device)
        self._handle = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._produced = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._device, self._results = device, _ResultPool(device)
        self.address = int(self._handle)

    def free(self) -> None:
        check(driver.cuEventDestroy(self._produced))
        check(driver.cuStreamDestroy(self._handle))

    def _await_producers(self) -> None:
        """Order what follows after the work that makes the other libraries' arrays taken so far."""
        check(driver.cuEventRecord(self._produced, LEGACY_STREAM))
        check(driver.cuStreamWaitEvent(self._handle, self._produced, 0))

    def upload(self, array: Array | DeviceArray, buffer: Buffer) -> int:
        """Copy a contiguous array to `buffer`, and return its address. The copy must end before the next starts."""
        address, size = buffer.reserve(array.nbytes), array.nbytes
        if isinstance(array, DeviceArray):
            array.wait(self.address)
            self._await_producers()
            check(driver.cuMemcpyDtoDAsync(address, array.address, size, self._handle))
            return address
        if size < STAGED_FROM or not driver.cuMemHostGetFlags(source := array.ctypes.data)[0]:
            self.copy_to(address, array)
            return address

        def send(offset: int, origin: int, count: int) -> None:
            check(driver.cuMemcpyHtoDAsync(address + offset, origin, count, self._handle))

        send_staged(source, buffer.staging(size).ctypes.data, size, send)
        return address

    def copy_to(self, address: int, array: Array) -> None:
        """Copy a contiguous array to the device. The driver stages it, unless it is in pinned memory already."""
        if array.nbytes:
            check(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self._handle))

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        return self._results.new(shape, dtype)

    def download(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return a view of the buffer's staging, which holds the values after `wait` and until its next use."""
        pinned = buffer.staging(prod(shape) * dtype.itemsize)
        if len(pinned):
            check(driver.cuMemcpyDtoHAsync(pinned.ctypes.data, buffer.address, len(pinned), self._handle))
        return pinned.view(dtype).reshape(shape)

    def duplicate(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """Return an array of the caller's own, whose readers wait for the work that is queued so far."""
        array = self._results.new(shape, dtype)
        check(driver.cuMemcpyDtoDAsync(array.address, buffer.address, array.nbytes, self._handle))
        array.wait = self.mark().wait
        return array

    def to_device(self, array: Array | DeviceArray) -> Any:
        """Return a `DeviceArray`, which stands in for NumPy's wherever a runner takes one."""
        if isinstance(array, DeviceArray):
            return array
        copy = self._results.new(array.shape, array.dtype)
        if array.size:
            self.copy_to(copy.address, array := np.ascontiguousarray(array))
            self.wait()
        return copy

    def wait(self) -> None:
        check(driver.cuStreamSynchronize(self._handle))

    def mark(self) -> Event:
        return Event(self._handle, self._device)

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        """Record what `enqueue` launches, without running it."""
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with CAPTURE_LOCK.exclusive():
            check(driver.cuStreamBeginCapture(self._handle, mode))
            try:
                enqueue()
            finally:
                recorded = check(driver.cuStreamEndCapture(self._handle))
        try:
            return Graph(check(driver.cuGraphInstantiate(recorded, 0)), self._handle)
        finally:
            check(driver.cuGraphDestroy(recorded))

    def time(self, enqueue: Callable[[], object], count: int) -> list[float]:
        """Return the seconds that each of `count` calls takes on the device, queued back to back."""
        events = [check(driver.cuEventCreate(0)) for _ in range(count + 1)]
        for event in events:
            enqueue()
            check(driver.cuEventRecord(event, self._handle))
        self.wait()
        seconds = [check(driver.cuEventElapsedTime(start, end)) / 1000 for start, end in pairwise(events)]
        for event in events:
            check(driver.cuEventDestroy(event))
        return seconds


class StreamRunner(Runner):
    """A runner with a stream of its own, on the GPU of that index."""

    def __init__(self, index: int) -> None:
        self._index, self._stream = index, Stream(index)

    def to_device(self, array: Array) -> Any:
        cuda.use(self._index)
        return self._stream.to_device(array)

    def take_rows(self, array: Any, rows: Array) -> Any:
        array, stream = self.to_device(array), self._stream
        taken, size = stream.new_array((len(rows), *array.shape[1:]), array.dtype), array.nbytes // len(array)
        array.wait(stream.address)
        for row, origin in enumerate(rows.tolist() if size else ()):
            addresses = taken.address + row * size, array.address + origin * size
            check(driver.cuMemcpyDtoDAsync(*addresses, size, stream.address))
        stream.wait()
        return taken
