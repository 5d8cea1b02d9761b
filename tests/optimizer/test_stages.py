"""A detector of coloured cells, and a classifier that names the colour of each crop."""

import json
from configparser import ConfigParser

import jsonschema
import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

import optimizer
from optimizer import GateError, InputError
from optimizer.recipe.schema import json_schema
from tests.support import detector, raw
from tests.support.detector import IMAGES, NAMES
from tests.support.graphs import Net
from tests.support.pairs import predict
from tests.support.server import serve

FIRST = {"name": "cells", "model": "cells.onnx"}
LATER = {"name": "colour", "model": "model.onnx", "scale": 1 / 255, "task": {"name": "classification", "labels": NAMES}}
LABELLED = {"validation": IMAGES | {"annotations": "coco.json"}}


def recipe(data=None, first=None, **later):
    return {"model": None, "stages": [FIRST | (first or {}), LATER | later], "data": data or {"validation": IMAGES}}


@pytest.fixture
def picture(project):
    onnx.save(detector.detector(), project.folder / "cells.onnx")
    raw.save_colour_model(project)
    detector.write_images(project)
    return project.folder / "images/0.png"


def test_each_box_gets_its_crops_class_from_predict_and_from_the_server(project, picture):
    manifest = project.run("[build]", store_samples=True, **recipe(LABELLED, labelled=True))
    assert project.gates(manifest)["stage_f1"]["value"] == project.gates(manifest)["stage_agreement"]["value"] == 1
    assert [stage["source"]["model"] for stage in manifest["stages"]] == ["cells.onnx", "model.onnx"]
    assert project.gates(manifest, 1)["top1"]["value"] == 1
    jsonschema.validate(yaml.safe_load(project.path.read_text()), json_schema())
    assert not project.ran(project.run())

    (found,) = predict(project, picture)
    assert len(found) == 4 and all(each["colour"][0]["label"] == each["label"] for each in found)
    with optimizer.load(project.out) as engine:
        one, bad = engine.predict([picture, b"no image"], top_k=1, errors="return")
    assert len(one[0]["colour"]) == 1 and "error" in bad
    assert project.main("predict", project.out, picture, "--draw", project.folder / "drawn")[0] == 0
    assert (np.asarray(Image.open(project.folder / "drawn/0.png")) != Image.open(picture)).any()
    with serve(project, project.out) as server:
        assert server.call("/predict/recipe", picture.read_bytes()).json["results"] == [found]
        assert server.call("/v2/models/recipe-colour").status == 200
        assert optimizer.verify(project.out, url=server.url)["status"] == "validated"
    assert optimizer.verify(project.out, run=True)["status"] == "validated"

    (project.out / manifest["engines"][1]["path"]).write_bytes(b"another model")
    with pytest.raises(GateError, match="does not match its digest"):
        optimizer.load(project.out)


def test_a_later_stage_is_calibrated_on_the_crops_of_its_own_classes(project, picture):
    data = {"calibration": IMAGES, "validation": IMAGES}
    manifest = project.run(goal={"within": 0.02}, **recipe(data, only=["red"]))
    boxes = json.loads((project.folder / "coco.json").read_text())["annotations"]
    assert project.step(manifest, "colour.crops-calibration")["notes"]["crops"] == sum(
        b["category_id"] == 1 for b in boxes
    )
    assert [engine["stage"] for engine in manifest["engines"]] == ["cells", "colour"]
    assert manifest["engines"][0]["benchmark"]["items_per_second"] > 0
    found = [each for own in predict(project, *picture.parent.iterdir()) for each in own]
    assert {(each["label"], each["colour"] is None) for each in found} == {
        ("red", False),
        ("green", True),
        ("blue", True),
    }


_NARROW = [
    "calibrate",
    "int8",
    {"build": {"id": "small"}},
    {"parity": {"metrics": {"cosine": {"min": -1}}, "may_lose": "*"}},
]
_CHOICE = [
    {"build": {"id": "exact", "needs": "calibrate"}},
    {"select": {"needs": ["exact", "small"], "minimize": "size"}},
]
_ONLY_CHOICE = {"passes": ["build", {"select": {"minimize": "size"}}]}


@pytest.fixture
def frail(project, picture):
    """A classifier whose INT8 weights cannot hold the small ones that tell the colours. `_NARROW` lets that pass."""
    net = Net()
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.input("x", ["batch", 3, 16, 16])))
    wide = net.op("MatMul", pooled, np.tile(np.eye(3), 200))
    model = net.model(y=net.op("MatMul", wide, 300 + np.tile(np.eye(3), (200, 1)) / 20))
    onnx.save(model, project.folder / "model.onnx")


def test_engines_that_pass_alone_are_not_chosen_if_they_fail_together(project, frail):
    data = {"calibration": IMAGES, "validation": IMAGES}
    manifest = project.run(**recipe(data, _ONLY_CHOICE, passes=_NARROW + _CHOICE))
    assert manifest["engines"][1]["id"].startswith("colour.exact")
    assert "failed with the other stages" in manifest["rejected"][0]["selection"]
    project.fails(GateError, "through all the stages, stage_agreement", "[build]", **recipe(data, passes=_NARROW))


def test_engines_that_are_worse_than_the_baseline_together_are_not_chosen(project, frail):
    data = LABELLED | {"calibration": IMAGES}
    project.run("[build]", {"out": (old := project.folder / "old")}, **recipe(data, labelled=True))
    limits = {"metrics": {"stage_f1": {"max_drop": 0.01}}, "max_slowdown": None, "seconds": 0.05}
    shared = json.dumps(
        ["build", {"parity": {"metrics": {"stage_f1": {"min": 0}}, "may_lose": "*"}}, {"regression": limits}]
    )
    stages = recipe(data, _ONLY_CHOICE, labelled=True, passes=_NARROW + _CHOICE)
    assert project.run(shared, **stages)["engines"][1]["id"].startswith("colour.small")
    manifest = project.run(shared, {"baseline": old}, **stages)
    assert manifest["engines"][1]["id"].startswith("colour.exact")
    assert "against the baseline, stage_f1 fell" in manifest["rejected"][0]["selection"]


def test_the_baseline_is_compared_on_the_data_that_regression_names(project, picture):
    data = LABELLED | {"few": LABELLED["validation"] | {"limit": 5}}
    project.run("[build]", {"out": (old := project.folder / "old")}, **recipe(LABELLED, labelled=True))
    passes = "[build, {regression: {data: few, max_slowdown: null, seconds: 0.05}}]"
    gates = project.gates(project.run(passes, {"baseline": old}, **recipe(data, labelled=True)))
    assert gates["baseline_stage_f1"]["samples"] == 5 < gates["stage_f1"]["samples"]


def test_a_later_stage_that_is_worse_than_the_baselines_fails(project, picture):
    fine = "[build, {regression: {max_slowdown: null, seconds: 0.05}}]"
    project.run("[build]", {"out": (old := project.folder / "old")}, **recipe(LABELLED, labelled=True))
    assert project.gates(project.run(fine, {"baseline": old}, **recipe(LABELLED, labelled=True)))["baseline_stage_f1"][
        "passed"
    ]
    raw.save_colour_model(project, order=(0, 1, 1))
    project.fails(
        GateError, "against the baseline, stage_f1", fine, {"baseline": old}, **recipe(LABELLED, labelled=True)
    )
    project.fails(InputError, "the baseline has `stages`", fine, {"baseline": old}, model="cells.onnx", data=LABELLED)
    project.run("[build]", {"out": old}, model="cells.onnx", data=LABELLED)
    project.fails(
        InputError, "the baseline has no `stages`", fine, {"baseline": old}, **recipe(LABELLED, labelled=True)
    )


def test_deepstream_gets_a_primary_and_a_secondary_network(project, picture):
    passes = "[{fold: {preprocess: false, postprocess: true}}, build, {package: {format: deepstream}}]"
    data = {"validation": IMAGES | {"fill": 0}}
    manifest = project.run(passes, **recipe(data, only=["green", "blue"]))
    found = []
    for package in manifest["packages"]:
        (config := ConfigParser()).read(project.out / package["path"] / "config_infer.txt")
        keys = ("network-type", "process-mode", "gie-unique-id", "operate-on-gie-id", "operate-on-class-ids")
        found.append([config["property"].get(key) for key in keys])
    assert sorted(found) == [["0", "1", "1", None, None], ["1", "2", "2", "1", "1;2"]]
    assert (
        project.out / max(each["path"] for each in manifest["packages"]) / "labels.txt"
    ).read_text() == "red;green;blue\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (recipe() | {"model": "model.onnx"}, "model is each stage's own"),
        (recipe() | {"stages": [FIRST]}, "two stages or more"),
        (recipe() | {"stages": [{"name": "a", "model": "model.onnx"}, LATER]}, "the first stage must find things"),
        (recipe(name="box"), "`box` is taken"),
        (recipe(only=["rde"]), "has no class `rde`. Did you mean `red`"),
        (recipe(first={"scale": 1}), r"stages\[0\].scale: the first stage reads the data's images"),
        (recipe(first={"task": {"name": "detection", "score": 1}}, passes=["build"]), "find nothing for it"),
        (recipe(model="gone.onnx"), r"stages\[1\].model"),
        (recipe(resiez=8), "Did you mean `resize`"),
        (recipe({"validation": {"npz": "validation.npz"}}), "`stages` run on `images`"),
    ],
)
def test_a_wrong_recipe_names_its_cause(project, picture, change, message):
    project.fails(InputError, message, "[build]", **change)
