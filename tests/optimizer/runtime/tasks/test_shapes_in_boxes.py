"""Masks, key points and turned boxes, on the detector of coloured cells. Ultralytics' own heads have tests apart."""

import json

import numpy as np
import onnx
import pytest
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shapely import Polygon

from optimizer import InputError
from optimizer.runtime import masks, polygons
from tests.support import detector
from tests.support.detector import CENTRES, IMAGES
from tests.support.graphs import Net
from tests.support.pairs import predict, rejected, validated

POINTS = np.array([[-4, -4], [5, 3]])
METRICS = {
    "segment": ("mask_map", "mask_overlap"),
    "pose": ("keypoint_map", "keypoint_similarity"),
    "obb": ("oriented_map", "polygon_iou"),
}


def model(head, damage=0.0):
    """A mask is the lit part of its box, the points lie about its centre, and it is not turned."""
    net = Net()
    image = net.input("images", ["batch", 3, 64, 64])
    scores = net.op("Reshape", net.op("AveragePool", image, kernel_shape=[16] * 2, strides=[16] * 2), [0, 3, 16])
    zeros = net.op("Mul", net.op("Slice", scores, [0], [1], [1]), 0.0)
    points = np.dstack([CENTRES[:, None] + POINTS + 9 * damage, np.ones((16, 2))]).reshape(16, -1).T
    extra = {"segment": np.ones((1, 16)), "pose": points, "obb": np.full((1, 16), 0.7 * damage)}[head]
    places = net.op("Add", zeros, np.hstack([CENTRES, np.full((16, 2), 16)]).T)
    outputs = {"output0": net.op("Concat", places, scores, net.op("Add", zeros, extra), axis=1)}
    if head == "segment":
        stripes = 0.1 + damage * (np.arange(64) % 4 < 2)
        outputs["output1"] = net.op("Sub", net.op("ReduceMax", image, [1]), stripes)
    found = net.model(**outputs)
    for key, value in {"task": head, "names": dict(enumerate(detector.NAMES)), "kpt_shape": [2, 3]}.items():
        found.metadata_props.add(key=key, value=str(value))
    return found


def write_labels(project):
    """Adds outlines and points to the true boxes, in both forms. Some are misplaced, and one is a crowd."""
    detector.write_images(project)
    coco, random, lines = json.loads((project.folder / "coco.json").read_text()), np.random.default_rng(0), {}
    for each in coco["annotations"]:
        x, y, width, height = each["bbox"]
        outline = np.array([[x, y], [x + width, y + random.uniform(0, 6)], [x + width, y + height], [x, y + height]])
        points = (x + width - 16, y + 16) + 2 * POINTS + random.normal(0, 5, (2, 2))
        each |= {"segmentation": [outline.ravel().tolist()], "num_keypoints": 2}
        each["keypoints"] = np.column_stack([points, [2, 2 * random.integers(2)]]).ravel().tolist()
        line = " ".join(map(str, [each["category_id"] - 1, *outline.ravel() / 128]))
        lines.setdefault(each["image_id"], []).append(line)
    runs = coco_masks.frPyObjects(each["segmentation"], 128, 128)[0]
    each |= {"iscrowd": 1, "segmentation": runs | {"counts": runs["counts"].decode()}}
    project.file("coco.json", json.dumps(coco))
    for number, own in lines.items():
        project.file(f"labels/{number}.txt", "\n".join(own))


def by_pycocotools(project, head):
    found = []
    for number, result in enumerate(predict(project, *(project.folder / f"images/{n}.png" for n in range(16)))):
        for each in result:
            shape = {"keypoints": np.ravel(each.get("keypoints")).tolist()}
            shape = shape if head == "pose" else {"segmentation": coco_masks.frPyObjects(each["mask"], 128, 128)}
            kind = 1 + detector.NAMES.index(each["label"])
            found.append({"image_id": number, "category_id": kind, "score": each["score"]} | shape)
    truth = COCO(project.folder / "coco.json")
    scorer = COCOeval(truth, truth.loadRes(found), "keypoints" if head == "pose" else "segm")
    scorer.params.kpt_oks_sigmas = np.array([0.5, 0.5]) / 4
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    return scorer.stats[0]


@pytest.mark.parametrize(
    ("head", "name"), [("segment", "instance-segmentation"), ("pose", "pose"), ("obb", "oriented-detection")]
)
def test_the_score_is_pycocotools_and_wrong_shapes_in_right_boxes_fail(project, head, name):
    write_labels(project)
    data = {"validation": IMAGES | {"annotations": "labels" if head == "obb" else "coco.json"}}
    task = {"name": name} | ({"sigmas": [0.125] * 2} if head == "pose" else {})
    manifest, _ = validated(project, model(head), data=data, task=task)
    score = project.gates(manifest)[METRICS[head][0]]["value"]
    assert 0.2 < score < 0.95 and (head == "obb" or score == pytest.approx(by_pycocotools(project, head), abs=1e-6))
    assert (
        project.main("predict", project.out, project.folder / "images/0.png", "--draw", project.folder / "drawn")[0]
        == 0
    )
    said = rejected(project, model(head), model(head, 1.0), data=data, task=task)
    assert all(metric in said for metric in METRICS[head])
    assert "<polygon" in next(project.folder.glob("*samples.html")).read_text()


def test_a_baseline_is_compared_only_if_it_has_the_same_head(project):
    write_labels(project)
    data, old = (
        {"validation": IMAGES | {"annotations": "coco.json"}},
        {"baseline": project.out, "out": project.folder / "new"},
    )
    compared = "[build, {regression: {max_slowdown: null, seconds: 0.02}}]"
    validated(project, model("pose"), data=data, task="none")
    assert project.gates(project.run(compared, old, data=data))["baseline_keypoint_map"]["passed"]
    validated(project, model("obb"), data=data)
    onnx.save(model("pose"), project.folder / "model.onnx")
    project.fails(InputError, "the baseline's task is oriented-detection", compared, old, data=data)


def test_polygons_are_filled_as_pycocotools_does_and_overlap_as_in_shapely():
    random = np.random.default_rng(0)
    for _ in range(30):
        angles = np.sort(random.uniform(0, 2 * np.pi, (2, 7)))
        ring, other = random.uniform(20, 40, (2, 1, 2)) + 18 * np.dstack([np.cos(angles), np.sin(angles)])
        wanted = coco_masks.decode(coco_masks.frPyObjects([ring.ravel().tolist()], 50, 60))[..., 0]
        assert (masks.fill([ring], 50, 60) != wanted).sum() <= 2
        first, second = Polygon(ring), Polygon(other)
        assert polygons.ious([ring], [other])[0, 0] == pytest.approx((first & second).area / (first | second).area)
