"""The built-in backends. `pyproject.toml` gives them their names, as a third party's would."""

from dataclasses import replace

from optimizer.runtime.engines import Backend
from optimizer.runtime.packages import GPU_RUNTIME, Package

ONNXRUNTIME_CPU = Backend(
    runner="optimizer.runtime.engines.onnxruntime:CpuRunner",
    builder="optimizer.backends.onnxruntime.cpu_builder:BUILDER",
    packages=(Package("onnxruntime", alternatives=("onnxruntime-gpu",)),),
    reserves_memory=False,
    fp8="simulated",
    deepstream="onnx-file",
)
ONNXRUNTIME_CUDA = Backend(
    runner="optimizer.runtime.engines.onnxruntime_cuda:load",
    builder="optimizer.backends.onnxruntime.cuda_builder:BUILDER",
    packages=(Package("onnxruntime-gpu", extras="[cuda,cudnn]", command=GPU_RUNTIME),),
    gpu=True,
    offline_tools=("onnxruntime",),
    scheme="tensorrt",
    precisions=("fp16",),
    tunes=True,
    tunes_on_noise=True,
    reserves_memory=False,
    gpu_rank=3,
    deepstream="onnx-file",
)
TENSORRT = Backend(
    runner="optimizer.runtime.engines.tensorrt:load",
    builder="optimizer.backends.tensorrt.builder:BUILDER",
    packages=(Package("tensorrt", ("tensorrt-cu13", "tensorrt-cu12", "tensorrt-bindings")),),
    build_tools=("polygraphy",),
    gpu=True,
    offline_advice="Only `tensorrt-rtx` builds plans without a GPU.",
    scheme="tensorrt",
    precisions=("fp16",),
    tunes=True,
    fp8="kernels",
    gpu_rank=1,
    deepstream="model-engine-file",
    file_settings=("plugins",),
    native_settings=("plugins", "version_compatible"),
)
TENSORRT_RTX = replace(
    TENSORRT,
    builder="optimizer.backends.tensorrt.builder:RTX_BUILDER",
    packages=(Package("tensorrt-rtx", ("tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu12-bindings")),),
    offline_tools=("tensorrt-rtx", "polygraphy"),
    gpu_rank=2,
    gpu_family="RTX",
    deepstream=None,
)
OPENVINO = Backend(
    runner="optimizer.runtime.engines.openvino:OpenVinoRunner",
    builder="optimizer.backends.openvino:BUILDER",
    packages=(Package("openvino"),),
    scheme="openvino",
    reserves_memory=False,
    cpu_maker="Intel",
    triton_batches=False,
)
LITERT = Backend(
    runner="optimizer.runtime.engines.litert:LiteRtRunner",
    builder="optimizer.backends.litert.builder:BUILDER",
    packages=(Package("ai-edge-litert"),),
    scheme="litert",
)
AOTINDUCTOR = Backend(
    runner="optimizer.runtime.engines.aotinductor:InductorRunner",
    builder="optimizer.backends.aotinductor:BUILDER",
    packages=(Package("torch"),),
    reads_onnx=False,
    precisions=(),
    native_settings=("compiled",),
)
AOTINDUCTOR_CUDA = replace(AOTINDUCTOR, gpu=True, precisions=("fp16",))
