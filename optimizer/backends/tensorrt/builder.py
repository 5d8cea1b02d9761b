"""TensorRT and TensorRT for RTX. The engine is an ordinary plan file."""

from contextlib import closing
from dataclasses import replace

from optimizer.backends import NO_CUDA_GRAPHS, Builder, BuildRequest, Built, Inspection, TritonSettings
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.tensorrt.options import TensorRtOptions
from optimizer.backends.timing import LayerTime
from optimizer.runtime import Feed
from optimizer.runtime.engines.tensorrt_library import TensorRtSettings


def build(request: BuildRequest[TensorRtOptions]) -> Built:
    from optimizer.backends.tensorrt import tuner

    return tuner.build(request)


def inspect(engine: BuiltEngine) -> Inspection:
    from optimizer.backends.tensorrt import inspector
    from optimizer.runtime.engines import tensorrt

    file = tensorrt.PlanFile.of(engine)
    return inspector.inspect(inspector.parse(tensorrt.inspector_json(file.open(), file.found)))


def profile(engine: BuiltEngine, feed: Feed, runs: int) -> list[LayerTime]:
    from optimizer.backends.tensorrt import inspector
    from optimizer.runtime.engines import tensorrt

    file = tensorrt.PlanFile.of(engine)
    plan = file.open()
    with closing(tensorrt.PlanRunner(file, plan)) as running:
        times = running.layer_times(feed, runs)
    return inspector.layer_times(inspector.parse(tensorrt.inspector_json(plan, file.found)), times)


def triton(engine: BuiltEngine) -> TritonSettings:
    settings = engine.read_settings(TensorRtSettings)
    warnings = [NO_CUDA_GRAPHS] if settings.capture else []
    warnings += [f"start Triton with the plugin {name} in LD_PRELOAD" for name in settings.plugins]
    if settings.version_compatible:
        warnings.append("start Triton with --backend-config=tensorrt,version-compatible=true")
    types = {"float64": "float32"} | ({} if settings.int64 else {"int64": "int32"})
    return TritonSettings("tensorrt", has_profiles=True, types=types, warnings=warnings)


BUILDER = Builder(build=build, inspect=inspect, profile=profile, options=TensorRtOptions, triton=triton)
RTX_BUILDER = replace(BUILDER, triton=None)
