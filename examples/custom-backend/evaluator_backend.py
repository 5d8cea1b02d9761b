"""`evaluator`: runs a model in ONNX's reference evaluator, and rounds its outputs. A server needs only this half."""

from optimizer.runtime.engines import Backend, Engine, Package, Runner, Settings


class EvaluatorSettings(Settings):
    decimals: int


class EvaluatorRunner(Runner):
    input_errors = (ValueError, TypeError)

    def __init__(self, engine: Engine) -> None:
        import onnx
        from onnx.reference import ReferenceEvaluator

        self._evaluator = ReferenceEvaluator(onnx.load_from_string(engine.path.read_bytes()))
        self._decimals = engine.read_settings(EvaluatorSettings).decimals

    def run(self, feed: dict) -> dict:
        outputs = (array.round(self._decimals) for array in self._evaluator.run(None, feed))
        return dict(zip(self._evaluator.output_names, outputs, strict=True))


BACKEND = Backend(
    runner="evaluator_backend:EvaluatorRunner",
    builder="evaluator_builder:BUILDER",
    packages=(Package("onnx"),),
    precisions=(),
)
