"""A fused decoder's cache on the CPU, which ONNX Runtime writes in place."""

from typing import Any, Self

import onnxruntime as ort

from optimizer.runtime import Array, Feed, np
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.generation import LOGITS, present, vocabulary_size
from optimizer.runtime.generation.cache import Cache


class InPlaceCache(Cache):
    """Has one buffer for each layer's keys or values, which is both an input and an output."""

    def __init__(self, runner: Runner, engine: Engine, session: Any, fixed: Feed, capacity: int) -> None:
        super().__init__(runner, engine.inputs, fixed)
        self._session, self._length, self._vocabulary = session, 0, vocabulary_size(engine.outputs)
        self._past = {n: np.zeros((*a.shape[:2], capacity, a.shape[3]), a.dtype) for n, a in self._past.items()}
        self._binding: Any = None
        self.appends = True

    def _bind(self) -> Any:
        binding = self._session.io_binding()
        for name, array in (self._fixed | self._past).items():
            value = ort.OrtValue.ortvalue_from_numpy(array)
            binding.bind_ortvalue_input(name, value)
            if name in self._past:
                binding.bind_ortvalue_output(present(name), value)
        return binding

    def step(self, feed: Feed) -> Array:
        binding = self._binding = self._binding or self._bind()
        feed, logits = self._typed(feed), np.empty((len(self._origins), 1, self._vocabulary), np.float32)
        self._length = max(array.shape[1] for array in feed.values())
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(LOGITS, "cpu", 0, logits.dtype.type, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits[:, 0]

    def keep(self, rows: Array) -> None:
        before, same_size = self._origins, len(rows) == len(self._origins)
        self._keep_fixed(rows)
        moved = np.flatnonzero(rows != np.arange(len(rows))) if same_size else slice(None)
        for name, old in self._past.items():
            new = self._past[name] = old if same_size else np.zeros((len(rows), *old.shape[1:]), old.dtype)
            new[moved, :, : self._length] = old[rows[moved], :, : self._length]
        if self._origins is not before:
            self._binding = None

    def _append_past(self, other: Self, length: int, capacity: int) -> None:
        # Each row starts at the buffer's first place, whatever its padding.
        for name, own in self._past.items():
            new = self._past[name] = np.zeros((len(self._origins), own.shape[1], capacity, own.shape[3]), own.dtype)
            for rows, old, held in zip(np.split(new, [len(own)]), (own, other._past[name]), (self, other), strict=True):
                used = min(held._length, length)
                rows[:, :, :used] = old[:, :, :used]
        self._binding, self._length = None, length

    def close(self) -> None:
        super().close()
        self._session = self._binding = None
