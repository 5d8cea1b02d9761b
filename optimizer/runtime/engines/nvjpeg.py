"""Decodes batches of JPEGs into a GPU's memory with nvJPEG, on the card's own decoders where it has them."""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from optimizer.runtime import EngineError, SetupError
from optimizer.runtime.engines import cuda

_HARDWARE, _ON_THE_CORES = 3, 2
_INTERLEAVED_RGB = 5
# It upsamples colours as libjpeg does.
_INTERPOLATES = 1 << 5
# The statuses that blame a file: an invalid parameter, a bad, an unsupported or an incomplete JPEG.
_REFUSALS = (2, 3, 4, 9, 10)


@cache
def load_library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("nvjpeg").abs_path)


def _destroy(device: int, handle: c_void_p, state: c_void_p) -> None:
    with cuda.using(device):
        load_library().nvjpegJpegStateDestroy(state)
        load_library().nvjpegDestroy(handle)


class JpegDecoder:
    """For one thread at a time, whose current GPU is `device`."""

    def __init__(self, device: int) -> None:
        self._handle, self._state, self._count = c_void_p(), c_void_p(), 0
        create = load_library().nvjpegCreateEx
        if all(create(way, None, None, _INTERPOLATES, byref(self._handle)) for way in (_HARDWARE, _ON_THE_CORES)):
            raise SetupError(f"nvJPEG does not start on {cuda.gpus()[device]}. Check its version against the driver's.")
        self._check(load_library().nvjpegJpegStateCreate(self._handle, byref(self._state)))
        weakref.finalize(self, _destroy, device, self._handle, self._state).atexit = False

    @staticmethod
    def _check(status: int) -> None:
        if status:
            raise EngineError(f"nvJPEG failed with status {status}. Check the GPU and its memory.")

    def decode(self, jobs: Sequence[tuple[bytes, int, int]], stream: int) -> bool:
        """Start to write each file's RGB rows at an address, so many bytes apart. Returns False if one is refused."""
        files, addresses, pitches = zip(*jobs, strict=True)
        library, count = load_library(), len(files)
        if count != self._count:
            self._check(library.nvjpegDecodeBatchedInitialize(self._handle, self._state, count, 1, _INTERLEAVED_RGB))
        # Each is an `nvjpegImage_t`: four addresses, and then their pitches.
        images = np.zeros((count, 8), np.uint64)
        images[:, 0], images[:, 4] = addresses, pitches
        contents, sizes = (c_char_p * count)(*files), (c_size_t * count)(*map(len, files))
        arguments = contents, sizes, c_void_p(images.ctypes.data), c_void_p(stream)
        status = library.nvjpegDecodeBatched(self._handle, self._state, *arguments)
        # After a failure, its state has to be set up again.
        self._count = 0 if status else count
        if status not in _REFUSALS:
            self._check(status)
        return not status
