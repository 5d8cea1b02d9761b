"""The compiler's half of the backend `evaluator`."""

from evaluator_backend import EvaluatorSettings

from optimizer.api import Builder, BuildOptions, BuildRequest, Built


class EvaluatorOptions(BuildOptions):
    decimals: int = 8
    """evaluator: round the outputs to so many places."""


def build(request: BuildRequest[EvaluatorOptions]) -> Built:
    import onnx
    import onnx_ir as ir

    ir.save(ir.external_data.load_to_model(request.model), request.folder / "model.onnx")
    return Built("model.onnx", f"onnx {onnx.__version__}", EvaluatorSettings(decimals=request.options.decimals))


BUILDER = Builder(build=build, options=EvaluatorOptions)
