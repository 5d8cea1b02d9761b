import json
import shutil

import numpy as np
import onnx
import pytest

from optimizer import GateError, InputError
from tests.support import graphs, raw
from tests.support.detector import IMAGES, detector, write_images

INT8 = "[calibrate, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]"


@pytest.fixture
def production(project):
    project.run("[build]")
    return {"baseline": shutil.move(project.out, project.folder / "production")}


def test_the_same_engine_passes_against_itself(project, production):
    found = project.gates(project.run("[build]", production))
    assert [found[f"baseline_{name}"]["value"] for name in ("top1", "slowdown", "growth")] == [1, 0, 0]


def test_without_labels_the_baseline_is_compared_by_cosine(project, production):
    found = project.gates(project.run("[build]", production, data={"validation": {"npz": "validation.npz"}}))
    assert found["baseline_cosine"]["passed"]
    assert "baseline_top1" not in found


def test_a_worse_model_fails_against_the_baseline_though_it_matches_its_own_reference(project, production):
    worse = graphs.cnn()
    head = worse.graph.initializer[-2]
    head.raw_data = (-onnx.numpy_helper.to_array(head)).tobytes()
    onnx.save(worse, project.folder / "model.onnx")
    error = project.fails(GateError, "against the baseline, top1 fell .* interval", "[fp16, build]", production)
    assert "diagnose" not in str(error)
    assert project.gates(error.manifest)["top1"]["passed"]


def test_the_baseline_is_measured_again_on_other_data(project, production):
    np.savez(project.folder / "validation.npz", **graphs.images(24, 5), label=np.zeros(24, int))
    engine = project.run("[build]", production)["engines"][0]
    assert engine["baseline"]["metrics"]["samples"] == 24
    assert engine["baseline"]["metrics"]["top1"] == engine["metrics"]["top1"] < 1


def test_size_and_latency_are_gated_and_their_limits_can_be_written(project):
    project.run(INT8)
    options = {"baseline": shutil.move(project.out, project.folder / "production")}
    project.fails(GateError, "baseline_growth is .*`regression.max_growth: ", "[build]", options)
    manifest = project.run("[build, regression: {max_growth: 400%, max_slowdown: 100}]", options)
    assert "regression" not in project.ran(manifest)
    assert "no `--baseline`" in project.run()["engines"][0]["caveats"][0]


def test_a_baseline_that_does_not_compare_or_is_damaged_is_refused(project, production):
    project.use(graphs.transformer(), graphs.tokens)
    project.fails(InputError, "do not compare", "[build]", production)
    next(production["baseline"].rglob("*.onnx")).write_bytes(b"")
    project.fails(InputError, "baseline is damaged", "[build]", production)


def test_diff_says_what_changed(project, production):
    np.savez(project.folder / "validation.npz", **graphs.images(24, 5), label=np.zeros(24, int))
    project.run("[fp16, build: {threads: 1}]")
    found = json.loads(project.main("diff", production["baseline"], project.out, "--json")[1])
    names = {aspect: [change["name"] for change in changes] for aspect, changes in found["changes"].items()}
    assert (names["model"], names["tools"], names["data"]) == ([], [], ["validation.sha256"])
    assert (names["steps"], names["options"]) == (["fp16"], ["build@onnxruntime-cpu.threads"])
    assert "build@onnxruntime-cpu.bytes" in names["metrics"]
    assert "do not compare" in found["warnings"][0]
    assert "The same: model, data" in project.main("diff", project.out, project.out)[1]


def test_diff_takes_no_gate_against_the_baseline_for_a_new_score(project, production):
    project.run("[build]", production)
    found = json.loads(project.main("diff", production["baseline"], project.out, "--json")[1])
    assert found["changes"]["metrics"] == []


def test_diagnose_is_suggested_only_where_a_step_lowers_the_precision(project):
    gate = "build, parity: {metrics: {top1: {min: 0.99}}}]"
    np.savez(project.folder / "validation.npz", **graphs.images(24, 5), label=np.zeros(24, int))
    assert "optimize diagnose" in str(project.fails(GateError, "top1", f"[fp16, {gate}"))
    assert "optimize diagnose" not in str(project.fails(GateError, "top1", f"[{gate}"))


def in_production(project, passes, **recipe):
    project.run(passes, **recipe)
    return {"baseline": shutil.move(project.out, project.folder / "production")}


def test_a_swapped_tokenizer_fails_against_the_baseline(project):
    data = raw.use_moods(project)
    options = in_production(project, "[build]", data=data)
    raw.save_tokenizer(project, ["[PAD]", "[UNK]", "good", "bad", "a", "film"])
    project.fails(GateError, "against the baseline, top1 fell 100", "[build]", options, data=data)


def test_each_release_has_its_own_size_colour_order_and_class_order(project):
    raw.write_colours(project)
    raw.save_colour_model(project)
    options = in_production(project, "[fold, build]", data=raw.colour_data())
    raw.save_colour_model(project, ("batch", 3, 8, 8))
    passes = "[build, regression: {max_slowdown: null}]"
    manifest = project.run(passes, options, data=raw.colour_data(color="bgr", classes=raw.COLOURS[::-1]))
    assert project.gates(manifest)["baseline_top1"]["reference"] == 1
    project.fails(GateError, "against the baseline, top1 fell", passes, options, data=raw.colour_data(color="bgr"))


def test_a_detector_is_held_to_the_baselines_map(project):
    write_images(project)
    onnx.save(detector(), project.folder / "model.onnx")
    data = IMAGES | {"annotations": "labels"}
    options = in_production(project, "[fold: {postprocess: true}, build]", data={"validation": data})
    passes = "[build, regression: {max_slowdown: null}]"
    assert project.gates(project.run(passes, options, data={"validation": data}))["baseline_map"]["drop"] < 1e-6
    project.fails(GateError, "baseline, map fell", passes, options, data={"validation": data | {"color": "bgr"}})
