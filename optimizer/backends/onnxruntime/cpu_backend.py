"""ONNX Runtime on the CPU. The engine is the ONNX file, which the runtime optimises for each host as it loads."""

from __future__ import annotations

from calibration.precisions import BF16
from optimizer.backends import Backend, BuildOptions, Built, Engine, Request, Runner, Settings, Survey, TritonSettings
from optimizer.errors import InputError

FILE = "model.onnx"


class CpuSettings(Settings):
    threads: int | None = None


def build(request: Request[BuildOptions]) -> Built:
    import onnxruntime as ort

    from calibration.graphs import graph, precision, session
    from optimizer.backends.onnxruntime import cpu_kernels, cpu_runner

    if BF16.name in precision.asked(request.model).values():
        raise InputError("ONNX Runtime has no BF16 kernels for the CPU. Use `dtype: fp16`, or a GPU target.")
    graph.save(cpu_kernels.rewrite(request.model), request.folder / FILE, single_file=True)
    cpu_runner.start(request.folder / FILE, session.session_options(packed=False))
    return Built(FILE, f"onnxruntime {ort.__version__}", CpuSettings(threads=request.options.threads))


def load(engine: Engine) -> Runner:
    from calibration.graphs import session
    from optimizer.backends.onnxruntime import cpu_runner

    return cpu_runner.Runner(cpu_runner.start(engine.path, session.session_options(CpuSettings.of(engine).threads)))


def survey(engine: Engine) -> Survey:
    from optimizer.backends.onnxruntime import optimized_graph

    return optimized_graph.survey(engine.path, None, {})


def triton(engine: Engine) -> TritonSettings:
    threads = CpuSettings.of(engine).threads
    return TritonSettings("onnxruntime", parameters={"intra_op_thread_count": threads} if threads else {})


BACKEND = Backend(
    build=build,
    load=load,
    survey=survey,
    triton=triton,
    deepstream="onnx-file",
    preload=("optimizer.backends.onnxruntime.cpu_runner",),
)
