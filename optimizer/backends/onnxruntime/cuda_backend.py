"""ONNX Runtime on CUDA. The engine is an ONNX file, with the settings that the build found fastest."""

from __future__ import annotations

from optimizer.backends import (
    NO_CUDA_GRAPHS,
    Backend,
    BuildOptions,
    Built,
    Engine,
    Request,
    Runner,
    Survey,
    TritonSettings,
)
from optimizer.backends.onnxruntime.cuda_settings import CudaSettings
from optimizer.backends.timing import LayerTime
from optimizer.tensors.arrays import Feed

_SEARCH, _SEARCHES = "cudnn_conv_algo_search", ("EXHAUSTIVE", "HEURISTIC", "DEFAULT")


def build(request: Request[BuildOptions]) -> Built:
    from optimizer.backends.onnxruntime import cuda_tuner

    return cuda_tuner.build(request)


def load(engine: Engine) -> Runner:
    from optimizer.backends.onnxruntime import cuda_runner

    return cuda_runner.Runner(engine.path, CudaSettings.of(engine), engine.target.index or 0)


def survey(engine: Engine) -> Survey:
    from optimizer.backends.onnxruntime import optimized_graph

    settings = CudaSettings.of(engine)
    provider = settings.provider | {"device_id": engine.target.index or 0, "prefer_nhwc": 0}
    return optimized_graph.survey(engine.path, provider, settings.merged)


def profile(engine: Engine, feed: Feed, runs: int) -> list[LayerTime]:
    from calibration.graphs import session
    from optimizer.backends.onnxruntime import profiling

    settings = CudaSettings.of(engine)
    provider = settings.provider | {"device_id": engine.target.index or 0}
    return profiling.layer_times(engine.path, session.session_options(1), provider, feed, runs, settings.merged)


def triton(engine: Engine) -> TritonSettings:
    settings = CudaSettings.of(engine)
    warnings = [NO_CUDA_GRAPHS] if settings.graphs else []
    # Triton lays its own parameter, which is exhaustive unless it is set, over the provider's option.
    search = _SEARCHES.index(settings.provider.get(_SEARCH, _SEARCHES[0]))
    return TritonSettings(
        "onnxruntime", {_SEARCH: search}, accelerators={"cuda": settings.provider}, has_scalars=True, warnings=warnings
    )


BACKEND = Backend(
    build=build,
    load=load,
    survey=survey,
    profile=profile,
    triton=triton,
    deepstream="onnx-file",
    preload=("optimizer.backends.onnxruntime.cuda_runner",),
)
