"""ONNX Runtime on the CPU. The engine is the ONNX file, which the runtime optimises for each host as it loads."""

from __future__ import annotations

from typing import Any

from calibration.precisions import BF16, FP8
from optimizer.backends import Backend, BuildOptions, Built, Engine, Request, Runner, Settings, Survey, TritonSettings
from optimizer.backends.timing import LayerTime
from optimizer.errors import InputError
from optimizer.tensors.arrays import Feed

FILE = "model.onnx"


class CpuSettings(Settings):
    threads: int | None = None
    # Q/DQ is computed as it is written, since the integer kernels that it would be fused into take no FP8.
    simulate: bool = False


def build(request: Request[BuildOptions]) -> Built:
    import onnxruntime as ort

    from calibration.graphs import graph, precision, session
    from optimizer.backends.onnxruntime import cpu_kernels, cpu_runner

    if BF16.name in precision.asked(request.model).values():
        raise InputError("ONNX Runtime has no BF16 kernels for the CPU. Use `dtype: fp16`, or a GPU target.")
    simulate = FP8.name in precision.quantized_in(request.model)
    graph.save(
        request.model if simulate else cpu_kernels.rewrite(request.model), request.folder / FILE, single_file=True
    )
    cpu_runner.start(request.folder / FILE, session.session_options(packed=False, simulate=simulate))
    return Built(
        FILE, f"onnxruntime {ort.__version__}", CpuSettings(threads=request.options.threads, simulate=simulate)
    )


def _options(engine: Engine) -> Any:
    from calibration.graphs import session

    settings = CpuSettings.of(engine)
    return session.session_options(settings.threads, simulate=settings.simulate)


def load(engine: Engine) -> Runner:
    from optimizer.backends.onnxruntime import cpu_runner

    return cpu_runner.Runner(cpu_runner.start(engine.path, _options(engine)))


def profile(engine: Engine, feed: Feed, runs: int) -> list[LayerTime]:
    from optimizer.backends.onnxruntime import profiling

    return profiling.layer_times(engine.path, _options(engine), None, feed, runs, {})


def survey(engine: Engine) -> Survey:
    from optimizer.backends.onnxruntime import optimized_graph

    return optimized_graph.survey(engine.path, None, {})


def triton(engine: Engine) -> TritonSettings:
    threads = CpuSettings.of(engine).threads
    parameters = {"intra_op_thread_count": threads} if threads else {}
    return TritonSettings("onnxruntime", parameters=parameters, has_scalars=True)


BACKEND = Backend(
    build=build,
    load=load,
    survey=survey,
    profile=profile,
    triton=triton,
    deepstream="onnx-file",
    preload=("optimizer.backends.onnxruntime.cpu_runner",),
)
