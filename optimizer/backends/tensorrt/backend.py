"""TensorRT and TensorRT for RTX. The engine is an ordinary plan file."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from optimizer.backends import NO_CUDA_GRAPHS, Backend, Built, Engine, Request, Runner, Survey, TritonSettings
from optimizer.backends.tensorrt.settings import TensorRtOptions, TensorRtSettings
from optimizer.backends.timing import LayerTime
from optimizer.tensors.arrays import Feed


def build(request: Request[TensorRtOptions]) -> Built:
    from optimizer.backends.tensorrt import tuner

    return tuner.build(request)


def load(engine: Engine) -> Runner:
    from optimizer.backends.tensorrt import runner

    return runner.Runner(runner.PlanFile.of(engine))


def survey(engine: Engine) -> Survey:
    from optimizer.backends.tensorrt import inspector, runner

    file = runner.PlanFile.of(engine)
    return inspector.survey(inspector.parse(runner.inspector_json(file.open(), file.found)))


def profile(engine: Engine, feed: Feed, runs: int) -> list[LayerTime]:
    from optimizer.backends.tensorrt import inspector, runner

    file = runner.PlanFile.of(engine)
    plan = file.open()
    with closing(runner.Runner(file, plan)) as running:
        times = running.layer_times(feed, runs)
    return inspector.timed(inspector.parse(runner.inspector_json(plan, file.found)), times)


def triton(engine: Engine) -> TritonSettings:
    settings = TensorRtSettings.of(engine)
    warnings = [NO_CUDA_GRAPHS] if settings.capture else []
    warnings += [f"start Triton with the plugin {name} in LD_PRELOAD" for name in settings.plugins]
    if settings.version_compatible:
        warnings.append("start Triton with --backend-config=tensorrt,version-compatible=true")
    types = {"float64": "float32"} | ({} if settings.int64 else {"int64": "int32"})
    return TritonSettings("tensorrt", has_profiles=True, types=types, warnings=warnings)


BACKEND = Backend(
    build=build,
    load=load,
    survey=survey,
    profile=profile,
    options=TensorRtOptions,
    triton=triton,
    deepstream="model-engine-file",
    file_settings=("plugins",),
    native_settings=("plugins", "version_compatible"),
)
RTX_BACKEND = replace(BACKEND, triton=None, deepstream=None)
