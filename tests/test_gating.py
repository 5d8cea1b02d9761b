import json
import shutil
from xml.etree import ElementTree

import graphs
import numpy as np
import onnx
import pytest

from optimizer import GateError, InputError

INT8 = "[calibrate, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]"


@pytest.fixture
def production(project):
    project.run("[build]")
    return {"baseline": shutil.move(project.out, project.folder / "production")}


def test_the_same_engine_passes_against_itself(project, production):
    found = project.gates(project.run("[build]", production))
    assert [found[f"baseline_{name}"]["value"] for name in ("top1", "slowdown", "growth")] == [1, 0, 0]


def test_a_worse_model_fails_against_the_baseline_though_it_matches_its_own_reference(project, production):
    worse = graphs.cnn()
    head = worse.graph.initializer[-2]
    head.raw_data = (-onnx.numpy_helper.to_array(head)).tobytes()
    onnx.save(worse, project.folder / "model.onnx")
    error = project.fails(GateError, "against the baseline, top1 fell .* interval", "[build]", production)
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


def test_junit_and_markdown_are_written_for_failures_and_keep_text_as_text(project):
    net, name = graphs.Net(), "<b>|[x](y)@me\x01"
    project.use(
        net.model(**{"y": (x := net.op("Relu", net.input("x", ["batch", 3, 16, 16]))), name: net.op("Neg", x)}),
        graphs.images,
    )
    project.write("[fp16, build, parity: {metrics: {max_abs_error: {max: 0}}}]")
    files = ("--junit", project.folder / "gates.xml", "--summary", project.folder / "gates.md")
    assert project.main("run", project.path, "--out", project.out, *files)[0] == 1
    suite = ElementTree.parse(files[1]).find("testsuite")
    assert suite.get("failures") == "2" == str(len(suite.findall("testcase/failure")))
    assert name[:-1] in suite.findall("testcase/failure")[1].get("message")
    assert not any(markup in files[3].read_text() for markup in ("<b>", "[x]", "@me", "b>|"))
    project.write("[biuld]")
    assert project.main("run", project.path, *files)[0] == 2
    assert "biuld" in ElementTree.parse(files[1]).find("testsuite/testcase/error").text


def test_a_run_is_logged_to_mlflow(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    uri = f"sqlite:///{project.folder / 'mlflow.db'}"
    assert project.main("run", project.write("[build]").path, "--out", project.out, "--mlflow", uri)[0] == 0
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("recipe").experiment_id])
    assert (run.info.status, run.data.metrics["build/onnxruntime-cpu/top1"]) == ("FINISHED", 1)
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"manifest.json", "report.html"}
