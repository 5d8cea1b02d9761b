"""LiteRT on the CPU. The engine is a `.tflite` with the model's own inputs and outputs, in their own layout."""

from __future__ import annotations

from optimizer import backends
from optimizer.backends import Backend, BuildOptions, Built, Engine, Request, Settings, Survey, TritonSettings
from optimizer.errors import InputError
from optimizer.system import host, tools
from optimizer.tensors.arrays import Feed

FILE = "model.tflite"


class LiteRtSettings(Settings):
    threads: int | None = None


def build(request: Request[BuildOptions]) -> Built:
    from optimizer.backends.litert import operators

    (request.folder / FILE).write_bytes(operators.convert(request.model))
    settings = LiteRtSettings(threads=request.options.threads)
    return Built(FILE, f"ai-edge-litert {tools.version('ai-edge-litert')}", settings)


class Runner(backends.Runner):
    def __init__(self, engine: Engine) -> None:
        from ai_edge_litert.interpreter import Interpreter

        threads = LiteRtSettings.of(engine).threads or host.cores()
        try:
            self._interpreter = Interpreter(str(engine.path), num_threads=threads)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(f"LiteRT cannot load the model: {error}") from error
        self._call = self._interpreter.get_signature_runner()

    def run(self, feed: Feed) -> Feed:
        return dict(self._call(**feed))

    def close(self) -> None:
        self._interpreter = self._call = None


def survey(engine: Engine) -> Survey:
    from optimizer.backends.litert import flatbuffer

    Runner(engine).close()
    return flatbuffer.survey(engine.path.read_bytes())


def triton(engine: Engine) -> TritonSettings:
    threads = LiteRtSettings.of(engine).threads
    return TritonSettings(
        "armnn_tflite",
        parameters={"tflite_num_threads": threads} if threads else {},
        warnings=["Triton ships no LiteRT backend. This is for Arm's `armnn_tflite`"],
    )


BACKEND = Backend(build=build, load=Runner, survey=survey, triton=triton)
