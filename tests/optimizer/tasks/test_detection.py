"""A detector that reports, for each cell of a grid, a box whose class and score are the cell's colour."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from calibration.graphs.graph import normalize
from calibration.graphs.session import Session
from calibration.rewrites.ends import Ends
from optimizer.errors import InputError
from optimizer.metrics import box_graphs
from optimizer.metrics.boxes import Boxes
from tests.support.graphs import Net, loaded
from tests.support.heads import PLAIN
from tests.support.pairs import predict, rejected, validated

SIDE, CELL = 64, 16
CENTRES = np.indices((4, 4)).reshape(2, -1).T[:, ::-1] * CELL + CELL / 2
NAMES = ["red", "green", "blue"]
IMAGES = {"images": "images", "scale": 1 / 255, "letterbox": [SIDE, SIDE]}


def detector(layout="yolov8", gain=1.0):
    """Each box has a fainter copy, for non-maximum suppression to remove."""
    net = Net()
    cells = net.op(
        "AveragePool", net.input("images", ["batch", 3, SIDE, SIDE]), kernel_shape=[CELL] * 2, strides=[CELL] * 2
    )
    scores = net.op("Mul", net.op("Reshape", cells, [0, 3, 16]), gain)
    scores = net.op("Concat", scores, net.op("Mul", scores, 0.9), axis=2)
    zeros = net.op("Mul", net.op("Slice", scores, [0], [1], [1]), 0.0)
    places = np.column_stack([np.tile(CENTRES, (2, 1)), np.repeat([[CELL, CELL], [CELL - 2, CELL]], 16, 0)]).T
    parts = [net.op("Add", zeros, places), *([net.op("Add", zeros, 1.0)] if layout == "yolov5" else []), scores]
    rows = net.op("Concat", *parts, axis=1)
    model = net.model(output0=net.op("Transpose", rows, perm=[0, 2, 1]) if layout == "yolov5" else rows)
    model.metadata_props.add(key="names", value=str(dict(enumerate(NAMES))))
    return model


@pytest.fixture(autouse=True)
def files(project):
    """Images of twice the model's size, with labels in both forms. Some true boxes are misplaced."""
    random, images, annotations = np.random.default_rng(0), [], []
    for number in range(16):
        pixels, lines = np.zeros((128, 128, 3), np.uint8), []
        for cell in random.choice(16, 4, replace=False):
            (x, y), colour, shift = (
                (2 * CENTRES[cell] - CELL).astype(int).tolist(),
                int(random.integers(3)),
                int(random.integers(8)),
            )
            pixels[y : y + 32, x : x + 32, colour] = random.integers(100, 255)
            box = [x + shift, y, 32 - shift, 32]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": colour + 1,
                    "bbox": box,
                    "area": box[2] * 32,
                    "iscrowd": 0,
                }
            )
            lines.append(f"{colour} {(box[0] + box[2] / 2) / 128} {(y + 16) / 128} {box[2] / 128} 0.25")
        Image.fromarray(pixels).save(project.file(f"images/{number}.png", b""))
        project.file(f"labels/{number}.txt", "\r\n".join([*lines, ""]).encode("utf-8-sig"))
        images.append({"id": number, "file_name": f"{number}.png", "width": 128, "height": 128})
    categories = [{"id": number + 1, "name": name} for number, name in enumerate(NAMES)]
    project.file("coco.json", json.dumps({"images": images, "annotations": annotations, "categories": categories}))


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
    assert "data:image/" in (project.failed / "report.html").read_text()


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
    ends = Ends(model, fixed_shapes=fixed_shapes)
    ends.give(
        box_graphs.best(ends, box_graphs.suppressed(ends, ends.output("y"), 0.45, 300, 0.1), 300, 0.1), "kept", (300, 6)
    )
    got = Session(normalize(model)).run({"x": rows[None].astype(np.float32)})["kept"][0]
    np.testing.assert_allclose(got[got[:, 4] > 0], Boxes.of(rows).best_first().suppressed(0.45, 300).rows, atol=1e-4)
