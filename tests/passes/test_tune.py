"""`tune`, and the other passes that time the whole job."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import optimizer
from optimizer import GateError, InputError
from optimizer.backends import jobs
from optimizer.runtime import packages
from optimizer.runtime.digests import files_in
from optimizer.runtime.preprocess.opencv import OpenCvPreprocessor
from tests.support import detector, graphs, photos, raw

BY_LABELS = "parity: {metrics: {top1: {max_drop: 0}}}"


def use_jpegs(project, side=200, **options):
    """Noise, which the two decoders shrink a little otherwise."""
    raw.save_colour_model(project)
    for number in range(24):
        pixels = np.random.default_rng(number).integers(0, 150, (side, side, 3)) + 100 * np.eye(3)[number % 3]
        project.file(
            f"images/{raw.COLOURS[number % 3]}/{number}.jpg", photos.encoded(Image.fromarray(pixels.astype("u1")))
        )
    return raw.colour_data(**options)


@pytest.fixture
def later_is_faster(monkeypatch):
    """Each job runs, and is said to take half the time of the one before it."""

    def timed(calls, count, seconds):
        return [[call() or 2.0**-number] * 4 for number, call in enumerate(calls)]

    monkeypatch.setattr(jobs, "time_jobs", timed)


def test_the_default_pipeline_tunes_and_times_the_job(project):
    code, output, errors = project.write(data=use_jpegs(project)).main(
        "run", project.path, "--out", project.out, "--cache-dir", project.cache
    )
    (engine,) = project.manifest()["engines"]
    assert (
        code == 0 and engine["job"]["batch_size"] <= 8 and project.step(project.manifest(), "tune")["notes"]["trials"]
    )
    assert (
        sum(engine["benchmark"]["stages"].values()) == pytest.approx(1) and engine["benchmark"]["items_per_second"] > 0
    )
    assert "items/s, bound by preprocessing" in output and "the engine is not the bottleneck" in errors
    assert "the engine is not the bottleneck" in (project.out / "report.html").read_text()
    assert not project.ran(project.run())


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_given_settings_are_those_that_predict_uses(project, target):
    data = raw.use_moods(project)
    manifest = project.run(
        "[build, tune: {batch_size: 3, tokens: 64, streams: 2, threads: 1}]", data=data, target=target
    )
    assert project.step(manifest, "tune")["notes"]["trials"] == []
    with optimizer.load(project.out) as engine:
        assert (engine.predictor.largest_batch, engine.predictor.job.tokens, engine.predictor.threads) == (3, 64, 1)
        assert [result[0]["label"] for result in engine.predict(["good", "a bad film"] * 200)] == ["glad", "sad"] * 200
    project.fails(InputError, "`decoder` is not for text", "[build, tune: {decoder: opencv}]", data=data)
    project.use(graphs.cnn(), graphs.images).fails(InputError, "it times raw items", "[build, tune]")


def test_a_faster_decoder_ships_once_the_gates_have_passed_its_pixels(project, later_is_faster, monkeypatch):
    manifest = project.run(f"[build, {BY_LABELS}, tune]", data=use_jpegs(project))
    (engine,) = manifest["engines"]
    assert (engine["job"]["decoder"], engine["job"]["max_shrink"]) == ("opencv", 16)
    assert [
        gate["passed"] for gate in engine["gates"] if gate["step"].startswith("tune") and gate["name"] == "top1"
    ] == [True]
    assert "opencv-python-headless==" in (project.out / "requirements.txt").read_text()
    files = files_in(project.folder / "images")
    with optimizer.load(project.out) as loaded:
        assert isinstance(loaded.predictor.processor.preprocessor, OpenCvPreprocessor)
        fast = loaded.predict(files)
    installed = packages.installed
    monkeypatch.setattr(packages, "installed", lambda name: None if "opencv" in name else installed(name))
    with optimizer.load(project.out) as loaded, pytest.warns(UserWarning, match="pip install opencv-python-headless"):
        plain = loaded.predict(files)
    assert fast != plain and [r[0]["label"] for r in fast] == [r[0]["label"] for r in plain]
    assert "since opencv is missing" in project.main("predict", project.out, files[0])[2]


def test_a_decoder_that_fails_the_gates_is_left_or_fails_the_run(project, later_is_faster):
    data = use_jpegs(project)
    strict = "parity: {metrics: {relative_error: {max: 0.00001}}}"
    for gates in (strict, f"{BY_LABELS}, {strict.replace('{m', '{id: strict, m', 1)}"):
        (engine,) = project.run(f"[build, {gates}, tune]", data=data)["engines"]
        assert engine["job"]["decoder"] == "pillow" and "opencv" not in (project.out / "requirements.txt").read_text()
        assert any("2.00x as fast with opencv, which is not used" in caveat for caveat in engine["caveats"])
    project.fails(
        GateError, "with opencv's pixels, relative_error", f"[build, {strict}, tune: {{decoder: opencv}}]", data=data
    )
    project.fails(InputError, "nvjpeg cannot do this", "[build, tune: {decoder: nvjpeg}]", data=data)


def test_the_same_pixels_need_no_second_gate(project, later_is_faster):
    (engine,) = project.run("[build, tune]", data=use_jpegs(project, antialias=False))["engines"]
    assert engine["job"]["decoder"] == "opencv" and not any(gate["step"].startswith("tune") for gate in engine["gates"])


def test_the_job_has_a_gate(project):
    data = raw.use_moods(project)
    passes = "[build, benchmark: {min_items_per_second: %s, seconds: 0.05}]"
    project.fails(GateError, "items_per_second is .* must be at least 1e", passes % "1000000000", data=data)
    assert not project.ran(project.run(passes % 1, data=data))
    project.use(graphs.cnn(), graphs.images).fails(InputError, "is of raw items", passes % 1)


def test_a_job_that_became_slower_fails_against_the_baseline(project, monkeypatch):
    baseline = project.folder / "baseline"
    project.run(f"[build, {BY_LABELS}, tune: {{decoder: opencv}}]", {"out": baseline}, data=use_jpegs(project))
    monkeypatch.setattr(
        jobs, "time_jobs", lambda calls, *_: [[call() or own] * 4 for call, own in zip(calls, (3, 2), strict=True)]
    )
    error = project.fails(
        GateError,
        "baseline_job_slowdown is 0.5",
        f"[build, {BY_LABELS}]",
        {"baseline": baseline},
        data=raw.colour_data(),
    )
    assert error.manifest["engines"][0]["baseline"]["items_per_second"] == 0.5


def test_a_goal_of_throughput_folds_where_that_is_faster(project, later_is_faster):
    onnx.save(detector.detector(), project.folder / "model.onnx")
    detector.write_images(project)
    manifest = project.run(
        "[benchmark: {baseline: false, seconds: 0.05}]",
        data={"validation": detector.IMAGES},
        goal="{maximize: throughput}",
    )
    (engine,), (other,) = manifest["engines"], manifest["rejected"]
    assert engine["folded"] == ["preprocess", "postprocess"] and not other.get("folded")
    assert "items a second" in engine["selection"] and engine["job"] and engine["benchmark"]["items_per_second"]
    with optimizer.load(project.out) as loaded:
        assert len(loaded.predict([project.folder / "images/0.png"])[0]) == 4
    project.fails(InputError, "does not go with `maximize`", goal="{maximize: throughput, minimize: size}")
    project.fails(InputError, "times raw items", goal="{maximize: throughput}")


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_pooling_is_folded(project, pooling):
    net = graphs.Net()
    ids, _ = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    data = raw.use_moods(project)
    onnx.save(net.model(last_hidden_state=net.op("Gather", net.normal(6, 8), ids)), project.folder / "model.onnx")
    del data["validation"]["label"], data["validation"]["classes"]
    results = []
    for fold in ("", "fold: {preprocess: auto, postprocess: auto}, "):
        (engine,) = project.run(f"[{fold}build]", data=data, task={"name": "embedding", "pooling": pooling})["engines"]
        with optimizer.load(project.out) as loaded:
            results.append(loaded.predict(["good film", "a bad film a", "film"]))
    assert engine["outputs"][0]["shape"][1:] == [8] and np.allclose(*results, atol=1e-6)


def test_a_gpu_gets_a_profile_for_throughput_and_a_cpu_none(project):
    data = use_jpegs(project, side=20)
    for target, wanted in (("onnxruntime-cuda", [8, 256]), ("onnxruntime-cpu", [8])):
        (engine,) = project.run("[shapes, build: {validate: deferred}]", data=data, target=target)["engines"]
        assert [profile["x"]["max"][0] for profile in engine["profiles"]] == wanted, json.dumps(engine["profiles"])


def test_the_default_profile_takes_any_text_up_to_the_cut(project):
    data = raw.use_moods(project)
    data["validation"]["max_length"] = 100
    (engine,) = project.run("[shapes, build]", data=data)["engines"]
    assert [engine["profiles"][0]["input_ids"][corner][1] for corner in ("min", "max")] == [3, 100]


def test_data_that_predict_refuses_is_no_failure_unless_the_job_is_gated(project):
    data = raw.use_moods(project)
    project.file("reviews.csv", "text,more\n" + "a film,good\nbad,a film\n" * 8)
    data = {"validation": {"text": "reviews.csv", "column": ["text", "more"], "tokenizer": "tokenizer.json"}}
    manifest = project.run("[build, tune, benchmark: {baseline: false, seconds: 0.05}]", data=data, task="embedding")
    assert sum("`predict` refuses a sample" in warning for warning in manifest["warnings"]) == 2
    assert "film" not in str(manifest["warnings"])
    project.fails(
        InputError, "needs a job", "[build, benchmark: {min_items_per_second: 1}]", data=data, task="embedding"
    )


def test_no_decoder_ships_that_a_gate_has_not_seen(project, later_is_faster):
    data = use_jpegs(project)
    strict = "[parity: {metrics: {relative_error: {max: 0.00001}}}]"
    assert project.run(strict, data=data, goal="{}")["engines"][0]["job"]["decoder"] == "pillow"
    data["calibration"] = data["validation"] | {"images": "jpegs"}
    (project.folder / "images").rename(project.folder / "jpegs")
    raw.write_colours(project)
    assert project.run(f"[build, {BY_LABELS}, tune]", data=data)["engines"][0]["job"]["decoder"] == "pillow"
    project.fails(InputError, "no gate can judge opencv", "[build, tune: {decoder: opencv}]", data=data)


def test_a_folded_engine_is_held_to_a_baseline_that_prepares_otherwise(project):
    data, baseline = use_jpegs(project), project.folder / "baseline"
    project.run("[shapes, build]", {"out": baseline}, data=data)
    passes = "[shapes, fold: {postprocess: true}, build, regression: {max_slowdown: null, max_growth: null}]"
    assert project.gates(project.run(passes, {"baseline": baseline}, data=data))["baseline_top1"]["passed"]
