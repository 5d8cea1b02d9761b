import json

import numpy as np
import pytest

from optimizer import GateError, InputError
from tests.support import graphs
from tests.support.models import MODELS, OPEN, fragile, vectors


@pytest.mark.parametrize(
    ("name", "mode"), [("cnn", "auto"), ("mobile", "auto"), ("transformer", "static"), ("transformer", "dynamic")]
)
def test_onnx_runtime_fuses_all_that_is_asked(project, name, mode):
    make, samples = MODELS[name]
    engine = project.use(make(), samples).run(f"[simplify, calibrate, int8: {{mode: {mode}}}, build, {OPEN}]")[
        "engines"
    ][0]
    assert all(layer["built"] == layer["asked"] for layer in engine["layers"])
    assert engine["precision"]["int8"] > 0.8


def test_a_transformer_of_fixed_shape_fuses_too(project):
    fix = "shapes: {fix: 'input_ids:8x12,attention_mask:8x12'}"
    engine = project.use(graphs.transformer(), graphs.tokens).run(f"[{fix}, simplify, calibrate, int8, build, {OPEN}]")[
        "engines"
    ][0]
    assert engine["precision"]["int8"] > 0.8


def test_a_budget_spares_only_the_fragile_layer_and_then_holds_on_unseen_data(project):
    limit = "{relative_error: {max: 0.06}}"
    project.use(fragile(), vectors, 256).fails(
        GateError, "optimize diagnose", f"[calibrate, int8, build, parity: {{metrics: {limit}}}]"
    )
    layers = project.run(f"[calibrate, int8: {{budget: {limit}}}, build, parity: {{metrics: {limit}}}]")["engines"][0][
        "layers"
    ]
    assert [layer["name"] for layer in layers if layer["built"] != "int8"] == ["fragile"]


def test_a_budget_that_cannot_be_met_fails_with_the_best_reached(project):
    project.use(fragile(), vectors).fails(
        GateError,
        "cannot be met. The best reached",
        "[calibrate, int8: {budget: {relative_error: {max: 1e-9}}}, build]",
    )
    project.fails(
        InputError, "which a gate reads", "[calibrate, int8: {data: validation, budget: {cosine: {min: 0.9}}}, build]"
    )


def test_diagnose_names_the_layer_and_its_advice_works(project):
    code, output, _ = project.main(
        "diagnose", project.use(fragile(), vectors, 256).write("[calibrate, int8, build]").path
    )
    lines = output.split("\n")
    assert code == 0
    assert lines[next(i for i, line in enumerate(lines) if "Layer" in line) + 1].endswith("fragile")
    excluded = json.loads(output.partition("exclude: ")[2].partition("\n")[0])
    assert (
        project.run(
            f"[calibrate, int8: {{exclude: {excluded}}}, build, parity: {{metrics: {{relative_error: {{max: 0.06}}}}}}]"
        )["status"]
        == "validated"
    )


@pytest.mark.parametrize(("gain", "named"), [(1, False), (0.1, True), (20, True)])
def test_diagnose_names_calibration_data_whose_ranges_are_not_the_validation_datas(project, gain, named):
    np.savez(project.folder / "scans.npz", **{name: gain * x for name, x in graphs.images(64, 0).items()})
    data = "{scans: {npz: scans.npz}, validation: {npz: validation.npz}}"
    code, output, _ = project.main("diagnose", project.write("[calibrate: {data: scans}, int8, build]", data=data).path)
    assert code == 0
    assert ("data.scans does not match data.validation" in output) == ("The first is `x`" in output) == named


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_an_excluded_layer_between_quantised_ones_runs_in_float(project, target):
    engine = project.run(f"[calibrate, int8: {{exclude: expand}}, build, {OPEN}]", target=target)["engines"][0]
    built = {layer["name"]: layer["built"] for layer in engine["layers"]}
    assert (built["expand"], built["reduce"]) == ("fp32", "int8")


def test_a_quantised_model_keeps_its_scales(project):
    first = project.run(f"[calibrate, int8, build, {OPEN}]")
    project.file("quantised.onnx", (project.out / first["engines"][0]["path"]).read_bytes())
    manifest = project.run("[simplify, calibrate, int8, build]", model="quantised.onnx")
    assert manifest["engines"][0]["metrics"]["relative_error"] < 1e-6
    assert manifest["engines"][0]["precision"] == first["engines"][0]["precision"]
