"""PyTorch's own compiler. The engine is a `.pt2` package, which `torch._inductor.aoti_load_package` opens."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from calibration.precisions import BF16, FP16
from optimizer import backends
from optimizer.backends import Backend, BuildOptions, Built, Engine, Request, Settings, Survey
from optimizer.errors import SetupError, StepError
from optimizer.system.dlpack import is_on_gpu
from optimizer.system.targets import Target
from optimizer.tensors import feeds, signature
from optimizer.tensors.arrays import Feed

FILE = "model.pt2"
_TYPES = {FP16.name: "float16", BF16.name: "bfloat16"}


class InductorSettings(Settings):
    # A package is a shared library.
    compiled: bool = True
    threads: int | None = None


def _device(target: Target) -> Any:
    import torch

    if target.runtime.gpu and not torch.cuda.is_available():
        raise SetupError(
            "the installed PyTorch has no CUDA. Install a build that has, or use the target `aotinductor`."
        )
    return torch.device("cuda", target.index or 0) if target.runtime.gpu else torch.device("cpu")


def _lowered(program: Any, dtype: Any, device: Any) -> Any:
    """A module with the program's inputs and outputs, whose products are in `dtype` and have their weights in it."""
    import torch
    from torch.export.passes import move_to_device_pass

    from optimizer.frameworks import programs

    program = move_to_device_pass(program, device)
    products = ("linear", "conv1d", "conv2d", "conv3d", "addmm", "matmul")
    for node in list(program.graph.nodes) if dtype else ():
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        name = program.graph_signature.inputs_to_parameters.get(node.name)
        if name and all(getattr(user.target, "_opname", "") in products for user in node.users):
            program.state_dict[name] = torch.nn.Parameter(program.state_dict[name].to(dtype), requires_grad=False)
    call, types = programs.positional(program), [tensor.dtype for tensor in programs.ports(program)[1]]

    class Lowered(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Any) -> list[Any]:
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                results = call(*tensors)
            return [result.to(own) for result, own in zip(results, types, strict=True)]

    return Lowered()


def build(request: Request[BuildOptions]) -> Built:
    import numpy as np
    import torch

    from optimizer.frameworks import programs

    if sys.platform != "win32" and not (shutil.which("g++") or shutil.which("clang++")):
        raise SetupError("aotinductor needs a C++ compiler. Install g++.")
    device, program = _device(request.target), torch.export.load(request.program)
    inputs = signature.from_json(signature.describe(request.model)["inputs"])
    traced = programs.ports(program)[0]
    typical = feeds.filled(inputs, 2, 64) | {
        n: s["opt"] for p in request.profiles[:1] for n, s in p.items() if not s.get("values")
    }
    free = [[axis for axis, size in enumerate(tensor.shape) if not str(size).isdecimal()] for tensor in traced]
    # The tracer takes an axis of size 1 to be fixed.
    shapes = {
        t.name: [max(size, 2) if axis in axes else size for axis, size in enumerate(typical[t.name])]
        for t, axes in zip(inputs, free, strict=True)
    }
    example = tuple(
        torch.tensor(a, device=device) for a in feeds.seeded(inputs, shapes, np.random.default_rng(0)).values()
    )
    dtype = getattr(torch, _TYPES[request.precision]) if request.precision else None
    dynamic = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in free),)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = request.options.tf32
    with torch.no_grad():
        lowered = programs.traced(_lowered(program, dtype, device), example, dynamic)
        try:
            torch._inductor.aoti_compile_and_package(lowered, package_path=str(request.folder / FILE))
        except Exception as error:
            raise StepError(f"aotinductor could not compile the model: {str(error).strip()[:1000]}") from error
    settings = InductorSettings(compiled=True, threads=request.options.threads)
    return Built(FILE, f"torch {torch.__version__}", settings)


class Runner(backends.Runner):
    def __init__(self, engine: Engine) -> None:
        import torch
        import torch._inductor.codecache

        self._torch, self._device, self._described = torch, _device(engine.target), engine.description
        if threads := InductorSettings.of(engine).threads:
            torch.set_num_threads(threads)
        if self._device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = engine.description.tf32
        index = -1 if self._device.index is None else self._device.index
        self._compiled = torch._inductor.aoti_load_package(str(engine.path), device_index=index)

    def _tensors(self, feed: Feed) -> list[Any]:
        given = (feed[tensor.name] for tensor in self._described.inputs)
        return [
            self._torch.from_dlpack(a) if is_on_gpu(a) else self._torch.tensor(a, device=self._device) for a in given
        ]

    def run(self, feed: Feed) -> Feed:
        results = self._compiled(*self._tensors(feed))
        on_device = any(map(is_on_gpu, feed.values()))
        return dict(
            zip(self._described.output_names, (r if on_device else r.cpu().numpy() for r in results), strict=True)
        )

    def resident(self, feed: Feed) -> Callable[[int], list[float]] | None:
        if self._device.type != "cuda":
            return None
        cuda, tensors = self._torch.cuda, self._tensors(feed)

        def timer(count: int) -> list[float]:
            events = [cuda.Event(enable_timing=True) for _ in range(count + 1)]
            for event in events:
                self._compiled(*tensors)
                event.record()
            cuda.synchronize()
            return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]

        return timer

    def close(self) -> None:
        self._compiled = None


BACKEND = Backend(
    build=build, load=Runner, survey=lambda _: Survey(), native_settings=("compiled",), preload=("torch",)
)
