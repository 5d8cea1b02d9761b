"""Arrays on a GPU, taken from and given to other libraries through DLPack."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from types import SimpleNamespace
from typing import Any

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.tensors import DLPACK_CUDA

LEGACY_STREAM = 1
_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _read_capsule(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_pointer(capsule, b"dltensor"))


@dataclass(eq=False)
class DeviceArray:
    """A contiguous array on a GPU. `torch.from_dlpack` and its like share it, and `numpy.asarray` copies it."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: int
    to_host: Callable[[DeviceArray], Array]
    # What keeps its memory alive.
    owner: Any = None
    # If its values are still being computed: makes a stream wait for them, or with None this thread.
    wait: Callable[[int | None], None] = lambda stream: None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        """Return these values in the host's memory."""
        return np.asarray(self.to_host(self)[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.to_host(self), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        """NumPy writes the capsule, and reads nothing to do so. A consumer that names no stream waits here."""
        self.wait(stream if stream and stream > 0 else None)
        interface = {"data": (self.address, False), "shape": self.shape, "typestr": self.dtype.str, "version": 3}
        capsule = np.asarray(SimpleNamespace(__array_interface__=interface, array=self)).__dlpack__()
        tensor = _read_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule


def view_of(array: Any, name: str, to_host: Callable[[DeviceArray], Array]) -> DeviceArray:
    """Return a view of another library's array. Its values are there once the legacy stream has run."""
    if isinstance(array, DeviceArray):
        return array
    capsule = array.__dlpack__(stream=LEGACY_STREAM)
    tensor = _read_capsule(capsule)
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.code not in _KINDS:
        raise InputError(f"`{name}` has a type that NumPy lacks. Convert it to the engine's.")
    strides = tensor.strides[: tensor.ndim] if tensor.strides else ()
    if any(shape[axis] > 1 and stride != prod(shape[axis + 1 :]) for axis, stride in enumerate(strides)):
        raise InputError(f"`{name}` is not contiguous. Make it so, as with `.contiguous()`.")
    dtype = np.dtype(f"{_KINDS[tensor.code]}{tensor.bits // 8}")
    return DeviceArray(tensor.data + tensor.byte_offset, shape, dtype, tensor.device_id, to_host, capsule)
