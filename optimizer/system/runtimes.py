"""The runtimes that engines are built for. What each prefers is data here, so no pass asks which one it has.

To add one, write a module that describes it with an `optimizer.backends.Backend`, and give it a row in `RUNTIMES`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from calibration.precisions import FP16, INT8

GPU_RUNTIME = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'


@dataclass(frozen=True)
class Tool:
    """A Python package that a step can need."""

    name: str
    # Other distributions that provide it.
    alternatives: tuple[str, ...] = ()
    # Our extra that installs it, or else the command that does. The default is `pip install NAME`.
    extra: str | None = None
    command: str | None = None


@dataclass(frozen=True, kw_only=True)
class Runtime:
    # Where its `Backend` is, as `module:NAME`.
    backend: str
    # What building and running an engine needs.
    needs: tuple[Tool, ...]
    # What building needs on a host with no GPU, or None where that cannot be done, and what to do then.
    offline_tools: tuple[str, ...] | None = None
    offline_advice: str = "It cannot build without one."
    gpu: bool = False
    # If not, it compiles PyTorch's program, which no pass but `fp16` has any effect on.
    reads_onnx: bool = True
    # A key of `calibration.quantize.schemes.SCHEMES`.
    scheme: str = "cpu"
    # The passes that the default pipeline lowers precision with: the first that the recipe has the data for.
    precisions: tuple[str, ...] = (INT8.name,)
    # Whether the build tries settings out on samples, and whether random ones will do.
    tunes: bool = False
    tunes_on_noise: bool = False
    # Whether it multiplies in FP8, given a GPU that can, or else computes FP8's values exactly and slowly.
    fp8: Literal["kernels", "simulated"] | None = None
    # `target: auto` takes the installed runtime of the lowest rank whose family is in the GPU's name,
    gpu_rank: int | None = None
    gpu_family: str = ""
    # or else the first that is for the CPU's maker, or else `DEFAULT`.
    cpu_maker: str | None = None

    @property
    def tools(self) -> tuple[str, ...]:
        return tuple(tool.name for tool in self.needs)


DEFAULT = "onnxruntime-cpu"
RUNTIMES = {
    "onnxruntime-cpu": Runtime(
        backend="optimizer.backends.onnxruntime.cpu_backend:BACKEND",
        needs=(Tool("onnxruntime", alternatives=("onnxruntime-gpu",)),),
        fp8="simulated",
    ),
    "onnxruntime-cuda": Runtime(
        backend="optimizer.backends.onnxruntime.cuda_backend:BACKEND",
        needs=(Tool("onnxruntime-gpu", command=GPU_RUNTIME),),
        offline_tools=("onnxruntime",),
        gpu=True,
        scheme="tensorrt",
        precisions=(FP16.name,),
        tunes=True,
        tunes_on_noise=True,
        gpu_rank=3,
    ),
    "tensorrt": Runtime(
        backend="optimizer.backends.tensorrt.backend:BACKEND",
        needs=(
            Tool("tensorrt", ("tensorrt-cu13", "tensorrt-cu12", "tensorrt-bindings"), extra="tensorrt"),
            Tool("polygraphy"),
        ),
        offline_advice="Only `tensorrt-rtx` builds plans without a GPU.",
        gpu=True,
        scheme="tensorrt",
        precisions=(FP16.name,),
        tunes=True,
        fp8="kernels",
        gpu_rank=1,
    ),
    "tensorrt-rtx": Runtime(
        backend="optimizer.backends.tensorrt.backend:RTX_BACKEND",
        needs=(
            Tool("tensorrt-rtx", ("tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings"), extra="tensorrt-rtx"),
            Tool("polygraphy"),
        ),
        offline_tools=("tensorrt-rtx", "polygraphy"),
        gpu=True,
        scheme="tensorrt",
        precisions=(FP16.name,),
        tunes=True,
        fp8="kernels",
        gpu_rank=2,
        gpu_family="RTX",
    ),
    "openvino": Runtime(
        backend="optimizer.backends.openvino:BACKEND",
        needs=(Tool("openvino", extra="openvino"),),
        scheme="openvino",
        cpu_maker="Intel",
    ),
    "litert": Runtime(
        backend="optimizer.backends.litert.backend:BACKEND",
        needs=(Tool("ai-edge-litert", extra="litert"),),
        scheme="litert",
    ),
    "aotinductor": Runtime(
        backend="optimizer.backends.aotinductor:BACKEND",
        needs=(Tool("torch", extra="torch"),),
        reads_onnx=False,
        precisions=(),
    ),
    "aotinductor-cuda": Runtime(
        backend="optimizer.backends.aotinductor:BACKEND",
        needs=(Tool("torch", extra="torch"),),
        gpu=True,
        reads_onnx=False,
        precisions=(FP16.name,),
    ),
}
