"""A whole backend in one module: ONNX's reference evaluator, with an option that rounds its outputs."""

from optimizer.backends import BuildOptions, Built, Inspection, TritonSettings
from optimizer.runtime.engines import Backend, Runner
from optimizer.runtime.settings import Settings


class ToyOptions(BuildOptions):
    decimals: int = 8
    """toy: round the outputs to so many places."""


class ToySettings(Settings):
    decimals: int


def build(request):
    from calibration.graphs import graph

    graph.save(request.model, request.folder / "model.toy.onnx", single_file=True)
    return Built("model.toy.onnx", "toy 1", ToySettings(decimals=request.options.decimals))


class ToyRunner(Runner):
    def __init__(self, engine):
        from onnx.reference import ReferenceEvaluator

        self._evaluator = ReferenceEvaluator(str(engine.path))
        self._decimals = engine.read_settings(ToySettings).decimals

    def run(self, feed):
        outputs = (array.round(self._decimals) for array in self._evaluator.run(None, feed))
        return dict(zip(self._evaluator.output_names, outputs, strict=True))

    def close(self):
        self._evaluator = None


def triton(engine):
    return TritonSettings("toy", parameters={"decimals": engine.read_settings(ToySettings).decimals})


BACKEND = Backend(build=build, load=ToyRunner, survey=lambda engine: Inspection(), options=ToyOptions, triton=triton)
