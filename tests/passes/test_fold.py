import json

import numpy as np
import onnx
import pytest
from PIL import Image

import optimizer
from calibration.graphs.session import Session
from calibration.rewrites import graph_io
from optimizer import GateError, InputError
from optimizer.core.system import tools
from optimizer.core.tensors import arrays
from tests.support import graphs

rtx = pytest.mark.skipif(not tools.version("tensorrt-rtx"), reason="needs tensorrt-rtx")
CPUS = ["onnxruntime-cpu", "openvino"]
BGR = {"resize": [16, 24], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.25, 0.3], "color": "bgr"}
SIDE_BY_SIDE = "build: {id: plain}, fold: {postprocess: %s}, build: {id: folded}"


def classifier(shape=("batch", 3, 16, 24), dtype=np.float32, opset=18):
    net = graphs.Net()
    x = net.input("x", shape, dtype)
    if dtype != np.float32:
        x = net.op("Mul", net.op("Cast", x, to=onnx.TensorProto.FLOAT), 1 / 255 if dtype == np.uint8 else 1.0)
    if shape[3] in (1, 3):
        x = net.op("Transpose", x, perm=[0, 3, 1, 2])
    x = net.op("Relu", net.conv(net.op("Relu", net.conv(x, 1 if 1 in shape[1:] else 3, 16)), 16, 16))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.model(opset, y=net.op("Gemm", pooled, net.normal(5, 16), net.normal(5), transB=1))


def with_images(project, model, **settings):
    """Writes the model and two folders of blurred colours. Returns the recipe's `data`, and some of the images."""
    onnx.save(model, project.folder / "model.onnx")
    random = np.random.default_rng(0)
    for name in ("calibration", "validation"):
        (project.folder / name).mkdir(exist_ok=True)
        for number in range(16):
            colours = Image.fromarray(random.integers(0, 256, (2, 3, 3), np.uint8))
            colours.resize((40 + number, 30), Image.Resampling.BILINEAR).save(project.folder / name / f"{number}.png")
    data = {name: {"images": name} | settings for name in ("calibration", "validation")}
    return data, sorted((project.folder / "validation").iterdir())[:5]


def predictions(project, engine, images):
    with optimizer.load(project.out, engine) as loaded:
        return loaded.predict(images)


def assert_same_results(got, wanted):
    assert any(wanted)
    for mine, theirs in zip(got, wanted, strict=True):
        assert [each["label"] for each in mine] == [each["label"] for each in theirs]
        for key in {"score", "box"} & {key for each in theirs for key in each}:
            np.testing.assert_allclose([each[key] for each in mine], [each[key] for each in theirs], atol=1e-4)


@pytest.mark.parametrize(
    ("model", "settings", "taken"),
    [
        (classifier(), BGR, ["batch", 16, 24, 3]),
        (classifier((2, 16, 24, 3), opset=11), BGR, [2, 16, 24, 3]),
        (classifier((1, 1, 16, 24)), {"mean": 0.5, "std": 0.5}, [1, 16, 24, 1]),
        (classifier(("n", 3, "h", "w"), np.float16), {"resize": 16, "scale": 0.01}, ["n", "h", "w", 3]),
        (classifier(dtype=np.uint8), {"color": "bgr"}, ["batch", 16, 24, 3]),
    ],
    ids=["bgr", "nhwc", "grey", "half-dynamic", "uint8"],
)
def test_folded_and_unfolded_engines_of_one_release_predict_alike(project, model, settings, taken):
    data, images = with_images(project, model, **settings)
    manifest = project.run(f"[shapes, {SIDE_BY_SIDE % 'false'}]", data=data, target=CPUS, task="classification")
    assert manifest["status"] == "validated"
    for target in CPUS:
        (engine,) = (engine for engine in manifest["engines"] if engine["id"] == f"folded@{target}")
        assert engine["inputs"] == [{"name": "x", "dtype": "uint8", "shape": taken}]
        assert_same_results(*(predictions(project, f"{name}@{target}", images) for name in ("folded", "plain")))


def test_the_engine_takes_plain_pixels_with_no_code_of_ours(project):
    data, images = with_images(project, classifier(), **BGR)
    (engine,) = project.run("[fold, build]", data=data)["engines"]
    pixels = np.asarray(Image.open(images[0]).resize((24, 16), Image.Resampling.BILINEAR))[None]
    prepared = (pixels[..., ::-1] / 255 - BGR["mean"]) / BGR["std"]
    wanted = Session(project.folder / "model.onnx").run({"x": prepared.transpose(0, 3, 1, 2).astype(np.float32)})
    np.testing.assert_allclose(Session(project.out / engine["path"]).run({"x": pixels})["y"], wanted["y"], atol=1e-5)
    stored = json.loads((project.out / engine["task"] / "task.json").read_text())["preprocessing"]
    assert [stored[key] for key in ("scale", "mean", "std", "layout", "color")] == [1, [0], [1], "nhwc", "rgb"]


def test_its_place_among_the_passes_changes_nothing(project):
    data, _ = with_images(project, classifier(), **BGR)
    steps = ["simplify", "shapes: {profiles: {x: {min: 1x3x16x24, opt: 2x3x16x24, max: 4x3x16x24}}}", "calibrate"]
    rest = "build, inspect: {min_share: {int8: 0.9}}, benchmark: {seconds: 0.01, batch_sizes: [4]}, package"
    first = project.run(f"[fold, {', '.join(steps)}, int8, {rest}]", data=data)
    last = project.run(f"[{', '.join(steps)}, int8, fold, {rest}]", data=data)
    (engine,) = last["engines"]
    assert engine["sha256"] == first["engines"][0]["sha256"]
    assert engine["profiles"] == [{"x": {"min": [1, 16, 24, 3], "opt": [2, 16, 24, 3], "max": [4, 16, 24, 3]}}]
    assert "corner[profile 0 max]" in project.gates(last)
    assert engine["benchmark"]["shapes"] == {"x": [2, 16, 24, 3]}
    assert engine["benchmark"]["speedup"] > 0
    assert next(arrays.read(project.out / engine["samples"]))["x"].dtype == np.uint8
    assert "TYPE_UINT8\n  dims: [16, 24, 3]" in next(project.out.rglob("config.pbtxt")).read_text()
    assert project.main("verify", project.out, "--run")[0] == 0


def test_a_fold_with_the_wrong_colour_order_fails_its_gate(project, monkeypatch):
    right = graph_io.GraphIOEditor.take_pixels
    monkeypatch.setattr(
        graph_io.GraphIOEditor, "take_pixels", lambda *given, **rest: right(*given, **rest | {"bgr": False})
    )
    data, _ = with_images(project, classifier(), **BGR)
    project.fails(GateError, "parity failed", "[fold, build]", data=data)


@pytest.mark.parametrize(
    ("passes", "settings", "message"),
    [
        ("[build, fold]", {}, "no `build` follows it"),
        ("[fold, fold, build]", {}, "an earlier entry is `fold` too"),
        ("[fold: {preprocess: false}, build]", {}, "nothing to fold"),
        ("[fold, build]", {"pixel_range": [0, 4095]}, "pixel_range"),
        ("[fold, build, package: {format: deepstream}]", {}, "`preprocess: false`"),
        ("[fold, build]", None, "`validation` is none"),
    ],
)
def test_what_cannot_be_folded_is_refused_with_the_way_out(project, passes, settings, message):
    data = {} if settings is None else {"data": with_images(project, classifier(), **settings)[0]}
    project.fails(InputError, message, passes, **data)
