import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calibration.graphs.graph import normalize
from calibration.graphs.session import Session
from calibration.rewrites.graph_io import GraphIOEditor
from optimizer.folding import box_graphs
from optimizer.runtime.boxes import Boxes
from optimizer.runtime.errors import InputError
from tests.support.detector import IMAGES, NAMES, detector, write_images
from tests.support.graphs import Net, loaded
from tests.support.heads import PLAIN
from tests.support.pairs import predict, rejected, validated


@pytest.fixture(autouse=True)
def files(project):
    write_images(project)


def pycocotools_map(project):
    results = predict(project, *(project.folder / f"images/{number}.png" for number in range(16)))
    found = [
        {
            "image_id": number,
            "category_id": NAMES.index(each["label"]) + 1,
            "score": each["score"],
            "bbox": [x, y, right - x, bottom - y],
        }
        for number, result in enumerate(results)
        for each in result
        for x, y, right, bottom in [each["box"]]
    ]
    truth = COCO(project.folder / "coco.json")
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


@pytest.mark.parametrize(("layout", "annotations"), [("yolov8", "coco.json"), ("yolov5", "labels")])
def test_map_is_what_pycocotools_makes_of_the_predictions(project, layout, annotations):
    manifest, gates = validated(project, detector(layout), data={"validation": IMAGES | {"annotations": annotations}})
    assert (manifest["task"]["name"], manifest["task"]["layout"]) == ("detection", layout)
    assert {"box_recall", "box_precision", "score_drift"} <= gates
    assert project.gates(manifest)["map"]["value"] == pytest.approx(pycocotools_map(project), abs=0.01)


def test_shrunken_scores_fail_without_labels_and_the_report_draws_them(project):
    failure = rejected(project, detector(), detector(gain=0.45), data={"validation": IMAGES})
    assert all(words in failure for words in ("box_recall is", "score_drift is"))
    assert "data:image/" in (project.folder / "out.failed.samples.html").read_text()


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_a_folded_detector_takes_pixels_and_gives_the_same_boxes(project, target):
    recipe, image = {"data": {"validation": IMAGES}, "target": target}, project.folder / "images/3.png"
    validated(project, detector(), **recipe)
    (wanted,) = predict(project, image)
    manifest, gates = validated(project, detector(), "[fold: {postprocess: true}, build, parity]", **recipe)
    engine = manifest["engines"][0]
    assert (engine["inputs"][0]["dtype"], engine["outputs"][0]["shape"][1:]) == ("uint8", [300, 6])
    assert "box_recall" in gates
    (got,) = predict(project, image)
    assert [each["label"] for each in got] == [each["label"] for each in wanted] != []
    np.testing.assert_allclose([each["box"] for each in got], [each["box"] for each in wanted], atol=1e-3)


def test_a_folded_detector_builds_for_tensorrt(project):
    passes = "[fold: {postprocess: true}, build: {validate: deferred}, parity]"
    manifest, _ = validated(project, detector(), passes, data={"validation": IMAGES}, target="tensorrt-rtx")
    assert manifest["engines"][0]["folded"] == ["preprocess", "postprocess"]


def test_a_bad_line_of_yolo_labels_is_named(project):
    validated(project, detector(), data={"validation": IMAGES})
    project.file("labels/2.txt", "0 0.5 0.5 0.1\n")
    project.fails(InputError, r"2\.txt:1", PLAIN, data={"validation": IMAGES | {"annotations": "labels"}})


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_suppression_in_a_graph_keeps_what_numpy_keeps(fixed_shapes):
    random = np.random.default_rng(0)
    corners = random.uniform(0, 100, (600, 2))
    rows = np.column_stack([corners, corners + 30, random.uniform(0.1, 1, 600), random.integers(0, 2, 600)])
    net = Net()
    model = loaded(net.model(y=net.op("Identity", net.input("x", [1, 600, 6]))))
    ends = GraphIOEditor(model, fixed_shapes=fixed_shapes)
    ends.give(
        box_graphs.best(ends, box_graphs.suppress(ends, ends.output("y"), 0.45, 300, 0.1), 300, 0.1), "kept", (300, 6)
    )
    got = Session(normalize(model)).run({"x": rows[None].astype(np.float32)})["kept"][0]
    np.testing.assert_allclose(got[got[:, 4] > 0], Boxes.of(rows).best_first().suppressed(0.45, 300).rows, atol=1e-4)
