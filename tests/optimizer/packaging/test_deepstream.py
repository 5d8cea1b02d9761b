import configparser
import math

import numpy as np
import onnx
import pytest
from PIL import Image

import optimizer
from optimizer import InputError
from optimizer.backends.engine import BuiltEngine
from optimizer.core.tensors import arrays
from optimizer.packaging import deepstream
from optimizer.runtime.processor import Processor
from tests.support import graphs
from tests.support.detector import IMAGES, NAMES, SIDE, detector, write_images
from tests.support.pairs import predict

PROFILE = "shapes: {profiles: [{x: {min: 1x3x16x16, opt: 4x3x16x16, max: 16x3x16x16}}]}"
PACKAGE, FOLD = "package: {format: deepstream}", "fold: {preprocess: false, postprocess: true}"


def packaged(project, manifest):
    return project.out / manifest["packages"][0]["path"]


def config(project, manifest):
    (read := configparser.ConfigParser()).read(packaged(project, manifest) / "config_infer.txt")
    return read


@pytest.fixture
def pictures(project):
    for number, name in enumerate(("cat", "hot  dog")):
        (project.folder / "images" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16), (200, 90 * number, 10)).save(project.folder / "images" / name / "a.png")
    return lambda **options: {"validation": {"images": "images", "mean": 0, **options}}


def test_deepstreams_formula_gives_the_pixels_that_were_validated(project, pictures):
    data = pictures(resize=[16, 16], mean=[0.4, 0.5, 0.6], std=0.25, color="bgr")
    manifest = project.run(f"[{PROFILE}, build, package: {{format: deepstream}}]", data=data, store_samples=True)
    found = config(project, manifest)["property"]
    assert [found[key] for key in ("model-color-format", "infer-dims", "batch-size", "network-type")] == [
        "1",
        "3;16;16",
        "16",
        "1",
    ]
    pixel = float(found["net-scale-factor"]) * (np.array([10, 0, 200]) - np.array(found["offsets"].split(";"), float))
    validated = next(arrays.read(project.out / manifest["engines"][0]["samples"]))["x"]
    np.testing.assert_allclose(pixel, validated[0, :, 0, 0], atol=1e-5)
    assert (packaged(project, manifest) / found["labelfile-path"]).read_text() == "cat;hot  dog\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"std": [0.229, 0.224, 0.225]}, "one scale"), ({"resize": 20, "crop": 16}, "crop"), ({"letterbox": 16}, "black")],
)
def test_preprocessing_that_nvinfer_cannot_repeat_is_refused(project, pictures, options, message):
    project.fails(InputError, message, "[build, package: {format: deepstream}]", data=pictures(**options))


def test_dimensions_start_with_the_channels_whatever_the_layout(project, pictures):
    net = graphs.Net()
    onnx.save(net.model(y=net.op("Relu", net.input("x", ["batch", 8, 16, 3]))), project.folder / "model.onnx")
    found = config(project, project.run(f"[build, {PACKAGE}]", data=pictures()))["property"]
    assert (found["infer-dims"], found["network-input-order"]) == ("3;8;16", "1")


def test_a_classifier_must_give_probabilities(project, pictures):
    classifier = "package: {format: deepstream, network: classifier}"
    project.fails(InputError, "gives logits", f"[build, {classifier}]", data=pictures())
    assert "gives logits" in str(project.run(f"[build, {PACKAGE}]", data=pictures())["warnings"])
    assert "logits" not in str(project.run(f"[{FOLD}, build, {classifier}]", data=pictures())["warnings"])


def parse_as_nvinfer(cov, bbox, threshold):
    """Its source's arithmetic, cell by cell."""
    stride = math.ceil(SIDE / cov.shape[2])
    for number, row, column in np.argwhere(cov >= threshold):
        x, y = (column * stride + 0.5) / 35, (row * SIDE + 0.5) / 35
        left, top, right, bottom = bbox[4 * number : 4 * number + 4, row, column]
        yield NAMES[number], [-35 * (left - x), -35 * (top - y), 35 * (right + x), 35 * (bottom + y)]


def test_a_folded_detector_gives_what_nvinfers_own_parser_reads(project):
    write_images(project)
    onnx.save(detector(), project.folder / "model.onnx")
    data, image = {"validation": IMAGES | {"fill": 0}}, project.folder / "images/0.png"
    assert "parser for the layout yolov8" in str(project.run(f"[build, {PACKAGE}]", data=data)["warnings"])
    (wanted,) = predict(project, image)
    project.fails(
        InputError, "parse-bbox-func-name", "[build, package: {format: deepstream, network: detector}]", data=data
    )
    manifest = project.run(f"[{FOLD}, build, {PACKAGE}]", data=data, store_samples=True)
    found = config(project, manifest)
    assert [found["property"][key] for key in ("network-type", "num-detected-classes", "cluster-mode")] == [
        "0",
        "3",
        "4",
    ]
    assert (packaged(project, manifest) / "labels.txt").read_text().split() == NAMES
    assert project.gates(manifest)["box_recall"]["value"] == 1
    with optimizer.load(project.out) as engine:
        outputs = engine.run(next(arrays.read(project.out / manifest["engines"][0]["samples"])))
    threshold = float(found["class-attrs-all"]["pre-cluster-threshold"])
    got = sorted(
        (label, np.round(box).tolist())
        for label, box in parse_as_nvinfer(outputs["cov"][0], outputs["bbox"][0], threshold)
    )
    assert got == sorted((each["label"], np.round(np.divide(each["box"], 2)).tolist()) for each in wanted) != []


def test_outputs_whose_size_depends_on_the_data_are_refused(project, pictures):
    net = graphs.Net()
    onnx.save(net.model(y=net.op("NonZero", net.input("x", [1, 3, 16, 16]))), project.folder / "model.onnx")
    project.fails(InputError, "NonZero makes", f"[build, {PACKAGE}]", data=pictures())


def test_a_plan_must_suit_nvinfer(project, pictures):
    project.use(graphs.cnn(("batch", 3, "height", "width")), graphs.images)
    entry = project.run("[build]", data=pictures(resize=[16, 16]))["engines"][0]

    def configured(side=16, **settings):
        span = {"min": [1, 3, 8, 8], "opt": [2, 3, side, side], "max": [4, 3, 32, 32]}
        described = entry | {"backend": "tensorrt", "profiles": [{"x": span}], "settings": settings}
        engine = BuiltEngine.at(project.out, described)
        files, _ = deepstream.configure(
            engine, Processor.load(project.out / entry["task"]), [], deepstream.DeepStreamOptions(), {}
        )
        return files[deepstream.CONFIG]

    assert "custom-lib-path=libextra.so" in configured(plugins=["libextra.so"])
    with pytest.raises(InputError, match="first profile's `opt`"):
        configured(24)
    with pytest.raises(InputError, match="version_compatible"):
        configured(version_compatible=True)


def test_what_the_recipe_shows_is_refused_before_any_step(project, pictures):
    assert project.fails(InputError, "uint8", f"[fold, build, {PACKAGE}]", data=pictures()).manifest is None


def test_a_class_that_the_file_of_labels_cannot_hold_is_refused(project, pictures):
    project.file("names.txt", "cat; small\ndog")
    passes = f"[{PROFILE}, build, package: {{format: deepstream, labels: names.txt}}]"
    project.fails(InputError, "cannot hold the class 'cat; small'", passes, data=pictures(resize=[16, 16]))
