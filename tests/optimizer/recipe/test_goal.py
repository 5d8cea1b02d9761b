import json
from dataclasses import replace

import numpy as np
import pytest

from optimizer import GateError, InputError
from optimizer.evaluation.tolerances import TOLERANCES, within
from optimizer.recipe.parse import read_recipe
from tests.support import graphs
from tests.support.models import fragile, vectors


def by_name(entries):
    return {entry["id"].partition("-")[0]: entry for entry in entries}


def test_a_goal_publishes_one_engine_and_says_why_each_other_lost(project):
    manifest = project.run(goal="{within: 5%, minimize: size, batch_size: 16}")
    (engine,) = manifest["engines"]
    assert (engine["id"], engine["status"]) == ("int8-engine@onnxruntime-cpu", "validated")
    assert project.gates(manifest)["top1"]["max_drop"] == 0.05
    assert engine["benchmark"]["batch"] == 16
    rejected = by_name(manifest["rejected"])
    assert rejected.keys() == {"fp32", "fp16", "int4"}
    assert all(entry["selection"].startswith("no smaller than int8") for entry in rejected.values())
    assert all(entry["benchmark"] and entry["metrics"] for entry in rejected.values())
    assert project.step(manifest, "mixed")["status"] == "skipped"
    assert not project.ran(project.run())
    assert {row["status"] for row in project.plan().values()} == {"cached", "fallback"}


def test_a_candidate_that_is_not_needed_takes_one_line(project):
    project.write(goal="{within: 5%}")
    done = project.spawn()
    assert [line.split()[1] for line in done.stderr.splitlines() if line.startswith("skipped")] == [
        "mixed@onnxruntime-cpu"
    ]


def test_a_goal_leaves_the_fragile_layer_in_float(project):
    manifest = project.use(fragile(), vectors, 256).run(goal="{metrics: {relative_error: {max: 0.06}}}")
    engine = by_name(manifest["engines"] + manifest["rejected"])["int8"]
    assert engine["status"] == "validated"
    assert [layer["name"] for layer in engine["layers"] if layer["built"] != "int8"] == ["fragile"]


def test_a_missed_budget_is_rejected_before_it_sees_the_validation_data_and_is_not_searched_again(project):
    manifest = project.run(goal="{metrics: {relative_error: {max: 1e-5}}}")
    assert (manifest["status"], manifest["engines"][0]["id"]) == ("validated", "fp32-engine@onnxruntime-cpu")
    missed = by_name(manifest["rejected"])["int8"]
    assert "cannot be met" in missed["selection"]
    assert not missed["gates"]
    assert project.step(project.run(), "int8")["seconds"] == 0
    assert "not built" in project.main("inspect", project.out)[1] + (project.out / "report.html").read_text()


def test_running_out_of_time_is_said_as_that(project):
    manifest = project.run(goal="{metrics: {relative_error: {max: 1e-5}}, time_limit: 1e-6}")
    reason = by_name(manifest["rejected"])["int8"]["selection"]
    assert "ran out of time" in reason
    assert "cannot be met" not in reason


def test_a_candidate_that_fails_validation_calls_up_the_cautious_one(project):
    np.savez(project.folder / "validation.npz", **{name: 3 * x for name, x in project.samples.items()})
    data = "{calibration: {npz: calibration.npz}, validation: {npz: validation.npz}}"
    manifest = project.run(goal="{metrics: {relative_error: {max: 0.05}}}", data=data)
    assert manifest["engines"][0]["id"].startswith("fp32")
    assert by_name(manifest["rejected"])["int8"]["selection"].startswith("it failed its gates: relative_error")
    assert project.step(manifest, "mixed")["status"] in ("ran", "failed")


def test_a_candidate_that_has_failed_is_neither_timed_nor_held_against_the_baseline(project):
    project.run("[build]", {"out": project.folder / "production"})
    np.savez(project.folder / "calibration.npz", **{name: x / 20 for name, x in project.samples.items()})
    project.write(goal="{within: 1%}")
    manifest = project.run(options={"baseline": project.folder / "production"})
    statuses = {
        candidate: {step["pass"]: step["status"] for step in manifest["steps"] if engine in step["needs"]}
        for candidate, engine in ((name, f"{name}-engine@onnxruntime-cpu") for name in ("fp32", "int8"))
    }
    assert [statuses["fp32"][name] for name in ("parity", "regression", "benchmark")] == ["ran"] * 3
    assert [statuses["int8"][name] for name in ("parity", "regression", "benchmark")] == ["ran", "skipped", "skipped"]


@pytest.mark.parametrize(("architecture", "offered"), [("BertModel", False), ("LlamaForCausalLM", True)])
def test_int4_is_a_candidate_for_speed_only_if_the_model_generates(project, architecture, offered):
    project.file("model/tokenizer.json", "{}")
    project.file("model/config.json", json.dumps({"architectures": [architecture]}))
    project.file("texts.txt", "one\ntwo")
    project.write(model="model", data="{calibration: {text: texts.txt}, validation: {text: texts.txt}}", goal="{}")
    assert ("int4" in read_recipe(project.path).entries) == offered


def test_a_model_with_no_layer_for_int8_still_ends_in_a_release(project):
    net = graphs.Net()
    manifest = project.use(net.model(y=net.op("Tanh", net.input("x", ["batch", 32]))), vectors).run(goal="{}")
    assert manifest["status"] == "validated"
    assert by_name(manifest["rejected"])["int8"]["selection"] == "the same engine as fp32-engine@onnxruntime-cpu"


def test_a_goal_that_fp32_misses_fails(project):
    np.savez(project.folder / "validation.npz", **project.samples, label=np.arange(64) % 10)
    project.fails(GateError, "no engine passed its gates", goal="{metrics: {top1: {min: 0.99}}}")


def test_written_passes_come_before_the_candidates_or_after_the_selection(project):
    plan = project.write("[shapes: {fix: 'x:8x3x16x16'}, package: {format: triton}]", goal="{}").plan()
    assert "simplify" in plan["shapes"]["needs"]
    assert "shapes" in plan["calibrate"]["needs"]
    assert plan["package"]["needs"] == ["select"]


@pytest.mark.parametrize(
    ("passes", "goal", "message"),
    [
        ("[calibrate, int8, build]", "{}", "int8 is for `goal` to decide"),
        ("[simplify, shapes: {needs: export}]", "{}", "cannot have `needs`"),
        (None, "{within: 1}", "Write `1%`"),
        (None, "{minimise: size}", "Did you mean `minimize`"),
    ],
)
def test_what_a_goal_cannot_obey_is_refused(project, passes, goal, message):
    project.fails(InputError, message, passes, goal=goal)


def test_without_labels_the_reference_stands_in_for_them():
    usual = TOLERANCES["int8"]
    assert within(usual, 0.01, labelled=True) == replace(usual, perplexity=0.01)
    assert within(usual, 0.01, labelled=False).agreement == 0.99
    assert within(usual, 0.04, labelled=True).scaled_error == 2 * usual.scaled_error
    assert within(usual, 0.0025, labelled=False).scaled_error == usual.scaled_error / 2
