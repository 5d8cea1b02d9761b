"""Runs a `.tflite` file on the CPU."""

from ai_edge_litert.interpreter import Interpreter

from optimizer.runtime import Feed, InputError
from optimizer.runtime.cpu import cores
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.settings import Settings


class LiteRtSettings(Settings):
    threads: int | None = None


class LiteRtRunner(Runner):
    input_errors = (RuntimeError, ValueError)

    def __init__(self, engine: Engine) -> None:
        threads = engine.read_settings(LiteRtSettings).threads or cores()
        try:
            self._interpreter = Interpreter(model_content=engine.path.read_bytes(), num_threads=threads)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InputError(f"LiteRT cannot load the model: {error}") from error
        self._call = self._interpreter.get_signature_runner()

    def run(self, feed: Feed) -> Feed:
        return dict(self._call(**feed))

    def close(self) -> None:
        self._interpreter = self._call = None
