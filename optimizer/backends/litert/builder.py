"""LiteRT on the CPU. The engine is a `.tflite` with the model's own inputs and outputs, in their own layout."""

from optimizer.backends import Builder, BuildOptions, BuildRequest, Built, Inspection, TritonSettings
from optimizer.backends.engine import BuiltEngine
from optimizer.core.system import tools

FILE = "model.tflite"


def build(request: BuildRequest[BuildOptions]) -> Built:
    from optimizer.backends.litert import operators
    from optimizer.runtime.engines.litert import LiteRtSettings

    (request.folder / FILE).write_bytes(operators.convert(request.model))
    settings = LiteRtSettings(threads=request.options.threads)
    return Built(FILE, f"ai-edge-litert {tools.version('ai-edge-litert')}", settings)


def inspect(engine: BuiltEngine) -> Inspection:
    from optimizer.backends.litert import flatbuffer
    from optimizer.runtime.engines.litert import LiteRtRunner

    LiteRtRunner(engine).close()
    return flatbuffer.inspect(engine.path.read_bytes())


def triton(engine: BuiltEngine) -> TritonSettings:
    threads = engine.settings.get("threads")
    return TritonSettings(
        "armnn_tflite",
        parameters={"tflite_num_threads": threads} if threads else {},
        warnings=["Triton ships no LiteRT backend. This is for Arm's `armnn_tflite`"],
    )


BUILDER = Builder(build=build, inspect=inspect, triton=triton)
