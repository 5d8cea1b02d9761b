"""What users wrote for a released main, and what it stored for them, works unchanged.

Each folder of `data/released` was written by the commit that it is named after, and is never edited.
"""

import dataclasses
import json
import shutil
import tarfile
from importlib import import_module

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

import optimizer
from calibration.statistics import Statistics
from optimizer import api
from tests.support import detector
from tests.support.checks import assert_same_statistics
from tests.support.project import ROOT

RELEASED = ROOT / "tests" / "data" / "released" / "5111837"
# Releases with `tasks/`: one of each task, and a folded, an encrypted, a deferred and an OCI one.
WITH_TASKS = RELEASED.with_name("c0cbd1e")
PREDICTIONS = json.loads((WITH_TASKS / "predictions.json").read_text())
PUBLIC = {
    "optimizer": "run run_all load verify OptimizeError GateError InputError SetupError StepError",
    "optimizer.api": "Artifact Context Gate Implied InputPath Names Number Options Pass Setting Share Uses Verdict "
    "META MODEL SAMPLES",
    "optimizer.cli": "main",
}
# In order, since they may be passed by position.
FIELDS = {
    api.Artifact: "folder digest",
    api.Context: "inputs workspace data target facts folder hints shard parts notes warnings discovered unchanged",
    api.Gate: "name value bound threshold failure details judged",
    api.Implied: "name options",
    api.Pass: "options run takes gives may_take version tools per_target gathers awaits_gates merge inherit prepare "
    "check judge diagnose unkeyed replayable isolated internal lasting",
    api.Setting: "folder model data targets target upstream deferred gated_data name baseline engine",
    api.Uses: "data files tools device facts takes implied alone local require deferred",
    api.Verdict: "gates measured caveats",
}


@pytest.fixture
def old(project):
    """A project that holds the released model, data, recipes and releases."""
    shutil.copytree(RELEASED, project.folder, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples" / "digits", project.folder / "examples" / "digits")
    return project


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """The current folder holds the releases, their key, and the files that `PREDICTIONS` names."""
    with tarfile.open(WITH_TASKS / "releases.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    monkeypatch.chdir(tmp_path / "released")
    return tmp_path / "released"


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def stored(folder):
    return json.loads((folder / "manifest.json").read_text())


def keys(value, prefix=""):
    """Every path of keys in a JSON value, whatever the place in a list."""
    if isinstance(value, list):
        return {path for item in value for path in keys(item, prefix)}
    if isinstance(value, dict):
        return {path for key, item in value.items() for path in {f"{prefix}/{key}", *keys(item, f"{prefix}/{key}")}}
    return set()


def test_public_names_are_where_they_were():
    for module, names in PUBLIC.items():
        assert [name for name in names.split() if not hasattr(import_module(module), name)] == []
    for record, names in FIELDS.items():
        assert [field.name for field in dataclasses.fields(record)][: len(names.split())] == names.split()


def test_a_signed_release_verifies_whole_and_runs(old):
    signed = old.folder / "signed"
    assert optimizer.verify(signed, key=old.folder / "public.pem") == stored(signed)
    assert optimizer.verify(signed, run=True)["engines"][0]["gates"][-1]["name"] == "replay"
    assert old.main("attest", signed)[0] == old.main("inspect", signed)[0] == 0
    samples = np.load(old.folder / "validation.npz")
    with optimizer.load(signed) as engine:
        assert (engine.run({"x": samples["x"]})["y"].argmax(axis=1) == samples["label"]).mean() > 0.95
        assert engine.description == stored(signed)["engines"][0]


@pytest.mark.parametrize("name", ["signed", "deferred"])
def test_old_manifests_fit_the_schema(old, name):
    jsonschema.validate(stored(old.folder / name), json.loads(old.main("schema", "manifest")[1]))


def test_a_deferred_release_verifies_and_its_gates_still_run(old):
    deferred = old.folder / "deferred"
    assert optimizer.verify(deferred) == stored(deferred)
    with pytest.raises(optimizer.GateError, match="has not been validated"):
        optimizer.load(deferred)
    # The engine is an ONNX file, so the CPU can stand for the GPU that it was built for.
    manifest = stored(deferred)
    manifest["engines"][0]["backend"] = "onnxruntime-cpu"
    (deferred / "manifest.json").write_text(json.dumps(manifest))
    (engine,) = optimizer.verify(deferred, run=True, out=old.out)["engines"]
    assert (engine["status"], engine["metrics"]["samples"]) == ("validated", 64)
    assert optimizer.verify(old.out)["status"] == "validated"


def test_the_same_recipe_passes_against_the_release_and_differs_from_it_in_no_input(old):
    old.path = old.folder / "signed.yaml"
    old.path.write_text(old.path.read_text() + "  - regression: {max_slowdown: null}\n")
    manifest = old.run(options={"baseline": old.folder / "signed"})
    assert old.gates(manifest)["baseline_top1"]["passed"]
    for part in ("engines", "packages", "recipe", "environment"):
        assert keys(stored(old.folder / "signed")[part]) - keys(manifest[part]) <= {
            f"/files/{name}" for name in stored(old.folder / "signed")["files"]
        }
    changes = json.loads(old.main("diff", old.folder / "signed", old.out, "--json")[1])["changes"]
    assert not {"model", "sha256"} & {change["name"] for change in changes["model"]}
    assert [change["name"] for change in changes["steps"]] == ["task", "fidelity", "regression@onnxruntime-cpu"]


def test_stored_statistics_open_and_are_what_calibrate_still_gives(old):
    old.path = old.folder / "signed.yaml"
    old.run()
    (path,) = old.cache.glob("objects/*/statistics.npz")
    assert_same_statistics(Statistics.load(old.folder / "statistics.npz"), Statistics.load(path))


def test_the_released_demo_runs_with_its_engine_ids(old):
    old.path = old.folder / "recipes" / "digits.yaml"
    found = [(engine["id"], engine["status"]) for engine in old.run()["engines"]]
    assert found == [(f"{name}-engine@onnxruntime-cpu", "validated") for name in ("int8", "fp16")]


@pytest.mark.parametrize("recipe", sorted(RELEASED.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_key_of_the_released_recipes_is_still_known(project, recipe):
    jsonschema.validate(yaml.safe_load(recipe.read_text()), json.loads(project.main("schema")[1]))


def test_the_released_example_pass_and_loader_run(old):
    example = old.folder / "examples" / "custom-pass"
    old.register(example, size="size_gate:PASS")
    old.path = example / "recipe.yaml"
    done = old.spawn("--json", env=old.environment(example))
    assert done.returncode == 0, done.stderr
    assert old.gates(json.loads(done.stdout))["download_kb"]["passed"]


def test_predict_says_that_the_release_holds_no_preprocessing(old):
    code, _, errors = old.main("predict", old.folder / "signed", "cat.png")
    assert (code, "holds no preprocessing" in errors) == (2, True)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_release_with_tasks_verifies_and_predicts_as_it_did(releases, name):
    assert optimizer.verify(name)["status"] == "validated"
    with optimizer.load(name, key="release.key" if name == "encrypted" else None) as engine:
        assert engine.predict(PREDICTIONS[name]["items"]) == approximately(PREDICTIONS[name]["results"])


def test_encrypted_samples_replay(project, releases):
    assert project.main("verify", "encrypted", "--run", "--decrypt", "release.key")[0] == 0


def test_deferred_gates_on_boxes_still_run(project, releases):
    manifest = stored(releases / "deferred")
    manifest["engines"][0]["backend"] = "onnxruntime-cpu"
    (releases / "deferred" / "manifest.json").write_text(json.dumps(manifest))
    gates = project.gates(optimizer.verify("deferred", run=True, out=project.out))
    assert (gates["map"]["passed"], gates["box_agreement"]["value"]) == (True, 1)
    with optimizer.load(project.out) as engine:
        assert engine.predict(PREDICTIONS["detection"]["items"]) == approximately(PREDICTIONS["detection"]["results"])


@pytest.mark.parametrize("name", ["detection", "folded"])
def test_a_detector_is_gated_against_a_release_with_tasks(project, releases, name):
    detector.write_images(project)
    recipe = {
        "passes": "[build, regression: {max_slowdown: null}]",
        "options": {"baseline": releases / name},
        "data": {"validation": detector.IMAGES | {"annotations": "labels"}},
        "target": stored(releases / name)["engines"][0]["target"],
    }
    onnx.save(detector.detector(), project.folder / "model.onnx")
    assert project.gates(project.run(**recipe))["baseline_map"]["passed"]
    onnx.save(detector.detector(gain=0.0), project.folder / "model.onnx")
    project.fails(optimizer.GateError, "map fell", **recipe)
