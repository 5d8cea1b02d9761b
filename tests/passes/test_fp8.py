import onnx
import pytest

from optimizer import GateError, InputError
from tests.support import graphs
from tests.support.models import OPEN, fragile, vectors


def test_accuracy_is_judged_on_the_cpu_and_attention_is_quantised(project):
    manifest = project.use(graphs.transformer(), graphs.tokens).run(f"[simplify, calibrate, fp8, build, {OPEN}]")
    engine = manifest["engines"][0]
    asked = {layer["name"]: layer["asked"] for layer in engine["layers"]}
    assert (engine["asked"], asked["scores0"], asked["mix1"], asked["up0"]) == ("fp8",) * 4
    assert 0.005 < engine["metrics"]["relative_error"] < 0.2
    model = onnx.load(project.out / engine["path"])
    assert onnx.TensorProto.FLOAT8E4M3FN in {tensor.data_type for tensor in model.graph.initializer}
    inspected = project.main("inspect", project.out / engine["path"])[1]
    assert "fp8" in inspected
    assert "int8" not in inspected


def test_a_model_that_fp8_ruins_fails(project):
    project.use(fragile(), vectors).fails(GateError, "parity failed", "[calibrate, fp8: {check: false}, build]")


def test_rtx_builds_it(project):
    project.use(graphs.transformer(), graphs.tokens)
    manifest = project.run("[simplify, calibrate, fp8, build: {validate: deferred}]", target="tensorrt-rtx")
    assert (manifest["status"], manifest["engines"][0]["asked"]) == ("unvalidated", "fp8")
    assert project.step(manifest, "build")["notes"]["scales"] == "fp32"


@pytest.mark.parametrize("target", ["openvino", "litert"])
def test_a_target_without_it_is_refused(project, target):
    project.fails(InputError, "Use `int8`", "[calibrate, fp8, build]", target=target)
