"""Runs a package that PyTorch's AOTInductor compiled."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from threading import Lock
from typing import Any, Literal

import torch
import torch._inductor.codecache

from optimizer.runtime import Feed, SetupError
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.settings import Settings
from optimizer.runtime.tensors import is_on_gpu

_CHANGING_SETTINGS = Lock()


class InductorSettings(Settings):
    # A package is a shared library, and a manifest that does not say so is refused.
    compiled: Literal[True]
    threads: int | None = None


def torch_device(gpu_index: int | None) -> Any:
    if gpu_index is not None and not torch.cuda.is_available():
        raise SetupError("the installed PyTorch has no CUDA. Install one that has, or use the target `aotinductor`.")
    return torch.device("cpu") if gpu_index is None else torch.device("cuda", gpu_index)


@contextmanager
def torch_settings(threads: int | None, *, tf32: bool | None) -> Iterator[None]:
    """Set PyTorch's threads and TF32 within the block, and then give the host program its own back.

    A package's kernels read both from the whole process, so such blocks take turns. None leaves a setting as it is.
    """
    with ExitStack() as stack:
        if threads or tf32 is not None:
            stack.enter_context(_CHANGING_SETTINGS)
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        libraries = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
        for library in () if tf32 is None else libraries:
            stack.callback(setattr, library, "fp32_precision", library.fp32_precision)
            library.fp32_precision = "tf32" if tf32 else "ieee"
        yield


class InductorRunner(Runner):
    input_errors = (RuntimeError,)

    def __init__(self, engine: Engine) -> None:
        self._engine, self._device = engine, torch_device(index := engine.gpu_index)
        threads = engine.read_settings(InductorSettings).threads
        self._settings = partial(torch_settings, threads, tf32=None if index is None else engine.tf32)
        device = -1 if index is None else index
        self._compiled = torch._inductor.aoti_load_package(str(engine.path), device_index=device)

    def _tensors(self, feed: Feed) -> list[Any]:
        given = (feed[tensor.name] for tensor in self._engine.inputs)
        return [torch.from_dlpack(a) if is_on_gpu(a) else torch.tensor(a, device=self._device) for a in given]

    def run(self, feed: Feed) -> Feed:
        with self._settings():
            results = self._compiled(*self._tensors(feed))
        on_device = any(map(is_on_gpu, feed.values()))
        return {t.name: r if on_device else r.cpu().numpy() for t, r in zip(self._engine.outputs, results, strict=True)}

    def device_timer(self, feed: Feed) -> Callable[[int], list[float]] | None:
        if self._device.type != "cuda":
            return None
        tensors = self._tensors(feed)

        def timer(count: int) -> list[float]:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
            with self._settings():
                for event in events:
                    self._compiled(*tensors)
                    event.record()
            torch.cuda.synchronize()
            return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]

        return timer

    def close(self) -> None:
        self._compiled = None
