import io
import subprocess
import sys

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from tests.support import graphs
from tests.support.project import ROOT

WILD = ["silero_vad", "mnist", "yunet_n_dynamic", "nms-yolov8", "cinecla_qdq", "tinymobilenet_external_data/model"]


def init_and_run(project, model, *more):
    code, _, errors = project.main("init", model, "--output", project.path, *more)
    assert code == 0, errors
    return project.run()


def test_without_data_the_recipe_runs_on_random_inputs_and_says_what_data_would_add(project):
    manifest = init_and_run(project, project.folder / "model.onnx")
    assert "export" not in project.ran(manifest)
    assert (manifest["data"]["validation"]["random"], manifest["engines"][0]["asked"]) == (True, "fp32")
    assert all(words in project.path.read_text() for words in ("x (float32, [batch, 3, 16, 16])", "would add INT8"))
    assert "--force" in project.main("init", project.folder / "model.onnx", "--output", project.path)[2]


def test_named_archives_become_the_two_data_sets(project):
    engine = init_and_run(project, ROOT / "examples/digits/digits.onnx", "--data", ROOT / "examples/digits")["engines"][
        0
    ]
    assert engine["metrics"]["top1"] > 0.97
    assert "int8" in {each["asked"] for each in (engine, *project.manifest()["rejected"])}


def test_one_folder_of_images_is_divided_without_overlap(project, monkeypatch):
    answer = io.StringIO("1\n")
    answer.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", answer)
    (folder := project.folder / "my 图片").mkdir()
    for number, colour in enumerate(np.random.default_rng(0).integers(0, 256, (128, 3))):
        Image.new("RGB", (20, 24), tuple(colour)).save(folder / f"{number}.png")
    manifest = init_and_run(project, project.folder / "model.onnx", "--data", folder)
    assert (project.step(manifest, "calibrate")["notes"]["samples"], manifest["engines"][0]["metrics"]["samples"]) == (
        32,
        96,
    )
    assert not any("calibration samples" in caveat for caveat in manifest["engines"][0]["caveats"])


def test_an_old_model_with_a_fixed_batch_unnamed_nodes_and_weights_among_its_inputs(project):
    model = graphs.cnn((1, 3, 16, 16))
    model.opset_import[0].version, model.ir_version = 9, 3
    for node in model.graph.node:
        node.name = ""
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
    )
    onnx.save(model, project.folder / "model.onnx")
    engine = project.run("[simplify, calibrate, int8, build, inspect, parity: {metrics: {cosine: {min: 0.99}}}]")[
        "engines"
    ][0]
    assert ([tensor["name"] for tensor in engine["inputs"]], engine["precision"]) == (["x"], {"int8": 1})


@pytest.mark.parametrize("name", WILD)
def test_models_from_the_wild(shared, project, name):
    manifest = init_and_run(project, shared / "onnx" / f"{name}.onnx")
    assert manifest["status"] == "validated"
    recipe = yaml.safe_load(project.path.read_text())
    del recipe["goal"]
    passes = "[simplify, calibrate: {data: validation}, fp16, build, parity: {metrics: {cosine: {min: 0.99}}}]"
    project.path.write_text(yaml.safe_dump(recipe | {"passes": yaml.safe_load(passes)}))
    assert project.run()["status"] == "validated"


def test_shapes_that_the_model_refuses_are_not_printed(isolated):
    net = graphs.Net()
    rows = net.op("Reshape", net.input("x", ["batch", "width"]), np.array([-1, 7]))
    onnx.save(net.model(y=net.op("Tanh", rows)), isolated.folder / "model.onnx")
    command = [sys.executable, "-m", "optimizer", "init", "model.onnx"]
    done = subprocess.run(command, cwd=isolated.folder, capture_output=True, text=True, check=True)
    assert done.stdout == "Wrote recipe.yaml. Next: optimize run recipe.yaml\n"
    assert "Reshape" not in done.stderr
    assert "224" in (isolated.folder / "recipe.yaml").read_text()
