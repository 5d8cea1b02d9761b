"""The labels as the judge, where no library is, and preprocessing that nothing states."""

import io
import json

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from calibration.graphs.session import Session
from optimizer import GateError, InputError
from tests.support import detector, graphs, heads, pretrained, raw
from tests.support.pretrained import predict

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
UNLABELLED = {"validation": {"images": "images"}}


def test_a_classifier_at_chance_fails_and_one_above_it_is_judged_by_the_labels(project):
    outputs = heads.use(project, heads.linear(4), lambda scores: scores.argmax(axis=1))
    judged = project.run("[build]", data=project.data)["fidelity"]
    assert (judged["judge"], judged["labels"]["value"]) == ("labels", 1)
    assert f"on {judged['labels']['samples']} labelled samples" in (project.out / "report.html").read_text()
    np.savez(project.folder / "validation.npz", x=heads.X, label=np.roll(outputs.argmax(axis=1), 1))
    project.fails(GateError, "no better than chance: its top1")
    project.fails(
        GateError, "no better than chance", "[build, parity: {metrics: {top1: {max_drop: 1%}}}]", data=project.data
    )
    manifest = project.run("[build, parity: {metrics: {cosine: {min: 0.9}}}]", data=project.data)
    assert any("no better than chance" in caveat for caveat in manifest["engines"][0]["caveats"])


def test_one_lucky_answer_among_many_classes_is_still_chance(project):
    heads.use(project, heads.linear(1000), lambda scores: (scores.argmax(axis=1) + (np.arange(96) > 1)) % 1000)
    project.fails(GateError, "no better than chance", "[build]", data=project.data)


def test_a_regression_at_chance_fails(project):
    heads.use(project, heads.linear(1), lambda values: np.roll(values, 1) + 0.5)
    project.fails(GateError, "no better than chance: its nmse", "[build]", data=project.data)


@pytest.mark.parametrize("labels", [lambda scores: np.arange(96) < 6, lambda scores: np.zeros(96)], ids=["rare", "one"])
def test_labels_that_cannot_tell_do_not_fail_it(project, labels):
    heads.use(project, heads.linear(2), lambda scores: labels(scores).astype(int))
    assert project.run("[build]", data=project.data)["fidelity"]["judge"] is None


def test_few_samples_do_not_fail_a_fair_model(project):
    heads.use(project, heads.linear(2), lambda scores: scores.argmax(axis=1) ^ (np.arange(96) % 3 == 0))
    data = {"validation": project.data["validation"] | {"limit": 16}}
    assert project.run("[build]", data=data)["status"] == "validated"


@pytest.mark.parametrize(
    ("gain", "kind", "words"), [(0.01, GateError, "finds nothing"), (120.0, InputError, "outside 0 to 1")]
)
def test_a_detector_must_find_something_with_scores_that_are_scores(project, gain, kind, words):
    detector.write_images(project)
    onnx.save(detector.detector(gain=gain), project.folder / "model.onnx")
    project.fails(kind, words, "[build]", data={"validation": detector.IMAGES})


def test_a_detector_at_chance_fails(project):
    detector.write_images(project)
    onnx.save(detector.detector(), project.folder / "model.onnx")
    coco = json.loads((project.folder / "coco.json").read_text())
    moved = [box | {"image_id": (box["image_id"] + 1) % 16} for box in coco["annotations"]]
    project.file("coco.json", json.dumps(coco | {"annotations": moved}))
    project.fails(
        GateError, "chance: its map", "[build]", data={"validation": detector.IMAGES | {"annotations": "coco.json"}}
    )


def test_boxes_do_not_judge_a_segmenter_nor_make_a_grid_one(project):
    detector.write_images(project)
    net = graphs.Net()
    onnx.save(net.model(y=net.conv(net.input("x", [1, 3, 64, 64]), 3, 8)), project.folder / "model.onnx")
    data = {"validation": {"images": "images", "annotations": "coco.json", "mean": 0}}
    assert project.run("[build]", data=data)["task"]["name"] == "none"
    project.fails(InputError, "labels are boxes, which cannot judge", "[build]", data=data, task="segmentation")


def test_a_second_head_is_kept_or_refused(project):
    net = graphs.Net()
    x = net.input("x", ("batch", heads.FEATURES))
    logits = net.linear(x, heads.FEATURES, 4)
    same = {"logits": logits, "probabilities": net.op("Softmax", logits)}
    onnx.save(net.model(**same, age=net.linear(x, heads.FEATURES, 1)), project.folder / "model.onnx")
    np.savez(project.folder / "validation.npz", x=heads.X)
    data = {"validation": {"npz": "validation.npz"}}
    project.run("[build]", data=data)
    assert heads.predictions(project)[0].keys() == {"logits", "probabilities", "age"}
    project.fails(InputError, "would drop the head `age`", "[build]", data=data, task="classification")
    assert (
        project.run("[build]", data=data, task={"name": "classification", "output": "logits"})["status"] == "validated"
    )


def test_an_ssd_is_not_read_as_a_detr(project):
    scores, corners = np.tile([0.98, 0.02], (1, 60, 1)), np.tile([0.1, 0.1, 0.2, 0.2], (1, 60, 1))
    scores[0, 7:9], corners[0, 7:9] = [(0.03, 0.97), (0.1, 0.9)], [(0.5, 0.25, 0.75, 0.75), (0.51, 0.25, 0.75, 0.75)]
    pretrained.write_images(project)

    def save(corners):
        net = graphs.Net()
        zero = net.op("Mul", net.op("ReduceMean", net.input("x", [1, 3, 32, 32]), keepdims=0), 0.0)
        onnx.save(
            net.model(scores=net.op("Add", zero, scores), boxes=net.op("Add", zero, corners)),
            project.folder / "model.onnx",
        )

    save(corners)
    recipe = {
        "data": {"validation": {"images": "images", "mean": 0}},
        "task": {"name": "detection", "outputs": ["scores", "boxes"]},
    }
    project.run("[build]", **recipe)
    assert predict(project, [Image.new("RGB", (200, 100))]) == [
        [{"label": "1", "score": pytest.approx(0.97), "box": [100, 25, 150, 75]}]
    ]
    save(-corners)
    project.fails(InputError, "no outputs hold boxes")


def trained_on(project, *, scale=1 / 255, mean=0, std=1, color="rgb"):
    """A model, and images in folders by its own answers under this preprocessing."""
    net, random = graphs.Net(), np.random.default_rng(0)
    pixels = (random.integers(0, 200, (96, 1, 1, 3)) + random.integers(0, 56, (96, 8, 8, 3))).astype(np.uint8)
    values = ((pixels[..., ::-1] if color == "bgr" else pixels) * scale - mean) / std
    colours = values.mean(axis=(1, 2))
    centred = net.op(
        "Sub", net.op("Flatten", net.op("GlobalAveragePool", net.input("x", ["n", 3, 8, 8]))), colours.mean(axis=0)
    )
    onnx.save(
        net.model(logits=net.op("MatMul", centred, 3 * net.normal(3, 4) / colours.std())), project.folder / "model.onnx"
    )
    labels = (
        Session(project.folder / "model.onnx")
        .run({"x": values.transpose(0, 3, 1, 2).astype(np.float32)})["logits"]
        .argmax(axis=1)
    )
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        Image.fromarray(image).save(project.file(f"images/{label}/{number}.png", b""))


def init(project):
    code, _, errors = project.main(
        "init", project.folder / "model.onnx", "--data", project.folder / "images", "-o", project.path
    )
    assert code == 0, errors
    return yaml.safe_load(project.path.read_text())["data"]["validation"]


@pytest.mark.parametrize("right", [IMAGENET, {"mean": 0.5, "std": 0.5}, {"scale": 1, "color": "bgr"}])
def test_init_writes_the_preprocessing_that_does_best_on_the_labels(project, right):
    trained_on(project, **right)
    written = init(project)
    assert {key: written[key] for key in written.keys() - {"images", "part"}} == right
    assert project.run()["fidelity"]["labels"]["value"] == 1


def test_a_run_takes_what_the_labels_settle_and_says_so(project):
    trained_on(project, **IMAGENET)
    manifest = project.run("[build]", data=UNLABELLED)
    assert manifest["task"]["preprocessing"]["std"] == IMAGENET["std"]
    assert any("the labels chose the preprocessing" in warning for warning in manifest["warnings"])


@pytest.mark.parametrize(
    ("steps", "scale"),
    [([("Mul", 1 / 255)], 1), ([("Div", 127.5), ("Sub", 1.0)], 1), ([("Sub", 0.45), ("Div", 0.22)], 1 / 255)],
)
def test_a_graph_that_scales_its_own_pixels_needs_no_setting(project, steps, scale):
    net = graphs.Net()
    x = net.op("Transpose", net.input("x", ["n", 8, 8, 3]), perm=[0, 3, 1, 2])
    for operator, term in steps:
        x = net.op(operator, x, term)
    onnx.save(net.model(logits=net.linear(net.op("Flatten", x), 192, 3)), project.folder / "model.onnx")
    pretrained.write_images(project)
    found = project.run("[build]", data=UNLABELLED)["task"]["preprocessing"]
    assert (found["scale"], found["mean"], found["std"]) == (scale, [0], [1])


def test_where_nothing_settles_it_run_stops_with_the_lines_to_paste(project):
    raw.save_colour_model(project)
    pretrained.write_images(project, 8)
    init(project)
    failure = project.fails(InputError, r"(?s)nothing says how.*mean: \[0.485, 0.456, 0.406\], std")
    assert not [step for step in failure.manifest["steps"] if step["pass"] == "build" and step["status"] == "ran"]
    project.path.write_text(
        project.path.read_text().replace("# mean: 0.5\n    # std: 0.5\n", "mean: 0.5\n    std: 0.5\n", 1)
    )
    assert project.run()["task"]["preprocessing"]["mean"] == [0.5]
    project.fails(
        InputError, "remove `guessed`", "[build]", data={"validation": {"images": "images", "mean": 0, "guessed": True}}
    )


def test_stating_the_default_settles_it_too(project):
    raw.save_colour_model(project)
    pretrained.write_images(project)
    project.fails(InputError, "nothing says how", "[build]", data=UNLABELLED)
    assert project.run("[build]", data={"validation": {"images": "images", "mean": 0}})["status"] == "validated"


def test_init_asks_at_a_terminal(project, monkeypatch):
    raw.save_colour_model(project)
    pretrained.write_images(project, 8)
    answer = io.StringIO("4\n")
    answer.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", answer)
    assert init(project)["mean"] == IMAGENET["mean"]


def test_a_release_that_was_validated_on_arrays_does_not_guess_at_images(project):
    project.run("[build]")
    pretrained.write_images(project)
    with pytest.raises(InputError, match="this release takes arrays"):
        predict(project, [project.folder / "images" / "0.png"])
