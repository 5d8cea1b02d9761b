"""LiteRT on the CPU. The engine is a `.tflite` with the model's own inputs and outputs, in their own layout."""

from __future__ import annotations

from optimizer.backends import Built, Engine, Request, Survey
from optimizer.errors import InputError
from optimizer.system import tools
from optimizer.tensors.arrays import Feed

FILE = "model.tflite"


def build(request: Request) -> Built:
    from optimizer.backends.litert import operators

    (request.folder / FILE).write_bytes(operators.convert(request.model))
    return Built(FILE, f"ai-edge-litert {tools.version('ai-edge-litert')}", {"threads": request.options.threads})


class Runner:
    def __init__(self, engine: Engine) -> None:
        from ai_edge_litert.interpreter import Interpreter

        from optimizer.system import host

        try:
            self._interpreter = Interpreter(str(engine.path), num_threads=engine.settings["threads"] or host.cores())
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(f"LiteRT cannot load the model: {error}") from error
        self._call = self._interpreter.get_signature_runner()

    def run(self, feed: Feed) -> Feed:
        return dict(self._call(**feed))

    def resident(self, feed: Feed) -> None:
        return None

    def close(self) -> None:
        self._interpreter = self._call = None


def load(engine: Engine) -> Runner:
    return Runner(engine)


def survey(engine: Engine) -> Survey:
    from optimizer.backends.litert import flatbuffer

    Runner(engine).close()
    return flatbuffer.survey(engine.path.read_bytes())
