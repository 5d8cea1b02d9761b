"""Statistics are used only for a model that computes what the calibrated one did."""

import onnx_ir as ir
import pytest

from optimizer.api import Options, Pass
from optimizer.recipe import registry

GATE = "build, parity: {metrics: {cosine: {min: -1}}}"


def stamp(options, context):
    model = context.load_model()
    model.metadata_props["team"] = "vision"
    context.give_model(model)


def amplify(options, context):
    model = context.load_model()
    weight = next(node for node in model.graph if node.op_type == "Conv").inputs[1]
    weight.const_value = ir.tensor(weight.const_value.numpy() * 8, name=weight.name)
    context.give_model(model)


@pytest.fixture(autouse=True)
def more_passes(monkeypatch):
    added = {
        run.__name__: Pass(Options, run, takes=("model",), gives=("model",), lasting=True) for run in (stamp, amplify)
    }
    get, names = registry.get, registry.names
    monkeypatch.setattr(registry, "get", lambda name: added.get(name) or get(name))
    monkeypatch.setattr(registry, "names", lambda: [*names(), *added])


def read_by(project, manifest, name):
    return project.step(manifest, name)["inputs"]["statistics"]


def again(manifest):
    return [warning for warning in manifest["warnings"] if "calibrated again" in warning]


@pytest.mark.parametrize("lowering", ["int8", "fp16", "int8, fp16"])
def test_changed_weights_are_calibrated_again(project, lowering):
    wanted = project.run(f"[amplify, calibrate, {lowering}, {GATE}]")
    manifest = project.run(f"[calibrate, amplify, {lowering}, {GATE}]")
    for name in lowering.split(", "):
        assert read_by(project, manifest, name) == read_by(project, wanted, name)
    assert (len(again(wanted)), len(again(manifest))) == (0, 1)


@pytest.mark.parametrize(
    "chain", ["stamp, int8", "shapes: {fix: {x: [4, 3, 16, 16]}}, int8", "int8, fp16", "int8, stamp, fp16"]
)
def test_a_pass_that_keeps_the_computation_keeps_the_statistics(project, chain):
    manifest = project.run(f"[calibrate, {chain}, build, parity: {{metrics: {{cosine: {{min: 0.9}}}}}}]")
    assert read_by(project, manifest, "int8") == project.step(manifest, "calibrate")["outputs"]["statistics"]
    assert not again(manifest)


def test_simplifying_after_calibration_still_validates(project):
    manifest = project.run("[calibrate, simplify, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]")
    assert manifest["status"] == "validated"
