"""ONNX Runtime on CUDA. The engine is an ONNX file, with the settings that the build found fastest."""

from __future__ import annotations

from typing import TYPE_CHECKING

from optimizer.backends import NO_CUDA_GRAPHS, Builder, BuildOptions, BuildRequest, Built, Inspection, TritonSettings
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import LayerTime
from optimizer.runtime import Feed

if TYPE_CHECKING:
    from optimizer.runtime.engines.onnxruntime_cuda import CudaSettings

_SEARCH, _SEARCHES = "cudnn_conv_algo_search", ("EXHAUSTIVE", "HEURISTIC", "DEFAULT")


def _read_settings(engine: BuiltEngine) -> CudaSettings:
    from optimizer.runtime.engines.onnxruntime_cuda import CudaSettings

    return engine.read_settings(CudaSettings)


def build(request: BuildRequest[BuildOptions]) -> Built:
    from optimizer.backends.onnxruntime import cuda_tuner

    return cuda_tuner.build(request)


def inspect(engine: BuiltEngine) -> Inspection:
    from optimizer.backends.onnxruntime import optimized_graph

    settings = _read_settings(engine)
    provider = settings.provider | {"device_id": engine.target.index or 0, "prefer_nhwc": 0}
    return optimized_graph.inspect(engine.path, provider, settings.merged)


def profile(engine: BuiltEngine, feed: Feed, runs: int) -> list[LayerTime]:
    from calibration.graphs import session
    from optimizer.backends.onnxruntime import profiling

    settings = _read_settings(engine)
    provider = settings.provider | {"device_id": engine.target.index or 0}
    return profiling.layer_times(engine.path, session.session_options(1), provider, feed, runs, settings.merged)


def triton(engine: BuiltEngine) -> TritonSettings:
    settings = _read_settings(engine)
    warnings = [NO_CUDA_GRAPHS] if settings.graphs else []
    # Triton lays its own parameter, which is exhaustive unless it is set, over the provider's option.
    search = _SEARCHES.index(settings.provider.get(_SEARCH, _SEARCHES[0]))
    cuda = {"cuda": settings.provider}
    return TritonSettings("onnxruntime", {_SEARCH: search}, accelerators=cuda, has_scalars=True, warnings=warnings)


BUILDER = Builder(build=build, inspect=inspect, profile=profile, triton=triton)
