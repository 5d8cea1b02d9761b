"""ONNX Runtime on the CPU. The engine is the ONNX file, which the runtime optimises for each host as it loads."""

from dataclasses import replace
from typing import Any

from calibration.precisions import BF16, FP8
from optimizer.backends import Builder, BuildOptions, BuildRequest, Built, Inspection, TritonSettings
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import LayerTime
from optimizer.core.tensors.description import describe_model
from optimizer.runtime import Feed, InputError

FILE = "model.onnx"


def build(request: BuildRequest[BuildOptions]) -> Built:
    import onnx_ir as ir
    import onnxruntime as ort

    from calibration.graphs import graph, precision, session
    from optimizer.backends.onnxruntime import cpu_kernels, decoders
    from optimizer.backends.onnxruntime.decoders import attention, products
    from optimizer.runtime.engines.onnxruntime import CpuSettings, start_session

    if BF16.name in precision.node_precisions(request.model).values():
        raise InputError("ONNX Runtime has no BF16 kernels for the CPU. Use `dtype: fp16`, or a GPU target.")
    simulate = FP8.name in precision.quantized_in(request.model)
    model = request.model
    settings = CpuSettings(threads=request.options.threads, simulate=simulate)
    more: dict[str, Any] = {}
    if request.context and not simulate:
        decoder = decoders.rewrite(model, request.context, ir.DataType.FLOAT, joins_projections=False)
        model = attention.read_joined(products.join_blocks(decoder.model, decoder.merged))
        settings = replace(settings, in_place=not decoder.unfused, merged=decoder.merged)
        more = {"notes": decoder.notes, "ports": describe_model(model)}
    model = model if simulate else cpu_kernels.rewrite(model)
    graph.save(model, request.folder / FILE, single_file=True)
    start_session(request.folder / FILE, session.session_options(packed=False, simulate=simulate))
    return Built(FILE, f"onnxruntime {ort.__version__}", settings, **more)


def profile(engine: BuiltEngine, feed: Feed, runs: int) -> list[LayerTime]:
    from optimizer.backends.onnxruntime import profiling
    from optimizer.runtime.engines.onnxruntime import session_options

    options = session_options(engine.settings.get("threads"), simulate=engine.settings.get("simulate", False))
    return profiling.layer_times(engine.path, options, None, feed, runs, engine.settings.get("merged", {}))


def inspect(engine: BuiltEngine) -> Inspection:
    from optimizer.backends.onnxruntime import optimized_graph

    return optimized_graph.inspect(engine.path, None, engine.settings.get("merged", {}))


def triton(engine: BuiltEngine) -> TritonSettings:
    threads = engine.settings.get("threads")
    parameters = {"intra_op_thread_count": threads} if threads else {}
    return TritonSettings("onnxruntime", parameters=parameters, has_scalars=True)


BUILDER = Builder(build=build, inspect=inspect, profile=profile, triton=triton)
