import json

import numpy as np
import pytest
from PIL import Image

from optimizer import GateError, InputError
from optimizer.evaluation import summary
from optimizer.evaluation.verdicts import Gate
from tests.support import graphs
from tests.support.judging import evaluated, judged


def value(name, reference, engine, labels=None, **extras):
    return judged({name: {"min": 0}}, reference, engine, labels, **extras)[0].value


def detections(*images):
    rows = [np.reshape(image, (-1, 6)).astype(float) for image in images]
    return {"boxes": [r[:, :4] for r in rows], "scores": [r[:, 4] for r in rows], "labels": [r[:, 5] for r in rows]}


def test_box_agreement_counts_lost_and_invented_boxes_but_not_wavering_ones():
    reference = detections([[0, 0, 10, 10, 0.9, 1], [20, 20, 30, 30, 0.51, 1]], [[0, 0, 5, 5, 0.9, 2]])
    wavering = detections([[20, 20, 30, 30, 0.49, 1], [0, 0, 10, 11, 0.9, 1]], [[0, 0, 5, 5, 0.9, 2]])
    assert value("box_agreement", reference, wavering) == 1
    wrong = detections([[0, 0, 10, 10, 0.9, 1]], [[0, 0, 5, 5, 0.9, 3]])
    assert value("box_agreement", reference, wrong) == pytest.approx(2 / 5)


def test_boxes_whose_scores_fall_below_the_deployed_threshold_are_lost():
    def scored(*scores):
        return detections([[20 * n, 0, 20 * n + 10, 10, score, 1] for n, score in enumerate(scores)])

    limit = {"box_agreement": {"min": 0.9}}
    found = {gate.name: gate for gate in judged(limit, scored(0.9, 0.9, 0.6, 0.6), scored(0.55, 0.55, 0.35, 0.35))}
    assert [found[name].value for name in ("box_recall", "box_precision", "score_drift")] == pytest.approx(
        [0.5, 1, 0.3]
    )
    assert [name for name, gate in found.items() if gate.passed] == ["box_precision"]
    failed = [gate.name for gate in judged(limit, scored(0.9, 0.1), scored(0.9, 0.9)) if not gate.passed]
    assert failed == ["box_agreement", "box_precision"]


def test_map_is_cocos():
    truth = np.array([json.dumps({"rows": [[0, 0, 10, 10, 1, 0]], "names": [None], "size": None, "shares": False})] * 2)
    exact = detections([[0, 0, 10, 10, 0.9, 1]], [[0, 0, 10, 10, 0.8, 1]])
    assert value("map", exact, exact, truth=truth) == pytest.approx(1)
    # An overlap of 0.72 counts at five of the ten thresholds.
    loose = detections([[0, 0, 10, 7.2, 0.9, 1]], [[0, 0, 10, 7.2, 0.8, 1]])
    assert value("map", exact, loose, truth=truth) == pytest.approx(0.5)


def test_mask_iou_and_spearman_match_their_definitions():
    masks = np.zeros((2, 2, 1, 4, 4))
    masks[0, 0, 0, :2], masks[1, 0, 0, 1:3] = 1, 1
    assert value("mask_iou", {"y": masks[0]}, {"y": masks[1]}) == pytest.approx((1 / 3 + 1) / 2)
    angles = np.array([0, 0.1, 0, 0.5, 0, 0.3, 0, 0.9])
    pairs = {"y": np.stack([np.cos(angles), np.sin(angles)], axis=1)}
    assert value("spearman", pairs, pairs, np.repeat([4.5, 3.5, 2.5, 1.5], 2)) == pytest.approx(0.8)
    assert value("spearman", pairs, pairs) == pytest.approx(1)


def test_a_users_own_metric_and_postprocessing_are_judged_without_running_again(project):
    code = "def probabilities(outputs):\n    print('noise')\n    return {'p': outputs['y'] * 0 + %s}\n"
    code += "def mean(outputs, reference, labels):\n    assert len(labels) == len(reference['p'])\n"
    code += "    return outputs['p'].mean()\n"
    project.file("own.py", code % 2)
    parity = "parity: {postprocess: 'own.py:probabilities', metrics: {custom: {function: 'own.py:mean', min: 1.5}}}"
    status, output, _ = project.main("run", project.write(f"[build, {parity}]").path, "--out", project.out, "--json")
    assert (status, project.gates(json.loads(output))["mean"]["value"]) == (0, 2)
    project.file("own.py", code % 1)
    assert not project.ran(project.fails(GateError, "mean is 1").manifest)
    project.file("own.py", code % "missing")
    project.fails(InputError, "own.py:3: NameError")


def test_an_error_rate_of_the_users_may_not_rise(project):
    project.file(
        "own.py", "def error(outputs, reference, labels):\n    return 0.4 + (outputs['y'] != reference['y']).mean()\n"
    )
    passes = "[fp16, build, parity: {metrics: {custom: {function: 'own.py:error', max_drop: 0.05%s}}}]"
    project.fails(GateError, "error rose .* from 0.4 to 1.*the limit is 0.05", passes % ", lower_is_better: true")
    assert "`lower_is_better`" in project.run(passes % "")["engines"][0]["caveats"][-1]


def test_a_references_error_rate_of_0_is_among_the_figures():
    gate = Gate("wer", 0.1, "max", 0.2, "", details={"metric": "wer", "reference": 0.0})
    figures = summary.figures(evaluated(np.eye(4), np.eye(4)), [gate])
    assert (figures["wer"], figures["reference_wer"]) == (0.1, 0)


ASKING = """
def scaled(outputs, group, inputs):
    return {"y": outputs["y"] * 0 + (group == "rear")[:, None] + inputs["x"][:, :1, 0, 0]}
def each(outputs, reference, labels, *, inputs, group):
    return outputs["y"][:, 0] - inputs["x"][:, 0, 0, 0] + (group == "rear")
def pooled(outputs, reference, labels):
    return len(labels)
def centred(outputs, reference, labels):
    return abs(outputs["y"][:, 0] - outputs["y"][:, 0].mean())
"""


@pytest.mark.parametrize("large", [False, True])
def test_functions_get_the_inputs_and_the_group_and_the_same_result_when_outputs_stream(project, monkeypatch, large):
    if large:
        monkeypatch.setattr("optimizer.evaluation.recording._KEPT_BYTES", 0)
        monkeypatch.setattr("optimizer.evaluation.functions._HELD_BYTES", 0)
    rear = np.arange(64) % 4 == 0
    np.savez(project.folder / "v.npz", **project.samples, label=np.zeros(64), camera=np.where(rear, "rear", "front"))
    project.file("own.py", ASKING)
    custom = [{"function": f"own.py:{name}", "min": 0} for name in ("each", "pooled", "centred")]
    passes = json.dumps(["build", {"parity": {"postprocess": "own.py:scaled", "metrics": {"custom": custom}}}])
    found = project.gates(
        project.run(passes, data={"validation": {"npz": "v.npz", "label": "label", "group": "camera"}})
    )
    scaled = rear + project.samples["x"][:, 0, 0, 0]
    wanted = [0.5, 64, np.abs(scaled - scaled.mean()).mean()]
    assert [found[name]["value"] for name in ("each", "pooled", "centred")] == pytest.approx(wanted, rel=1e-5)
    assert ("parity" in project.ran(project.run())) == large


def test_slices_follow_a_column_and_the_report_names_changed_samples(project):
    labels = project.expected["y"].argmax(axis=1)
    np.savez(project.folder / "validation.npz", **project.samples, label=labels, camera=["front", "rear"] * 32)
    data = {"validation": {"npz": "validation.npz", "label": "label", "group": "camera"}}
    passes = "[fp16, build, parity: {metrics: {top1: {max_drop: 0.1, slices: group}}}]"
    manifest = project.run(passes, data=data, store_samples=True)
    assert project.gates(manifest)["top1 by group"]["slices"] == 2
    assert manifest["engines"][0]["changed"][0]["name"] in (project.out / "report.html").read_text()
    project.fails(InputError, "Name that column with `group`", passes)


def test_true_boxes_follow_their_image_through_a_letterbox(project):
    net = graphs.Net()
    zero = net.op("Mul", net.op("ReduceMean", net.input("x", ["batch", 3, 32, 32]), [1, 2], keepdims=0), 0.0)
    zero = net.op("ReduceMean", zero, [1])
    boxes = net.op("Add", net.op("Unsqueeze", zero, [1]), [4.0, 12.0, 20.0, 20.0])
    model = net.model(boxes=boxes, scores=net.op("Add", zero, 0.9), labels=net.op("Add", zero, 3.0))
    project.use(model, lambda count, seed: graphs.images(count, seed, (3, 32, 32)))
    (project.folder / "images").mkdir()
    Image.new("RGB", (64, 32)).save(project.folder / "images" / "a.png")
    coco = {
        "images": [{"id": 5, "file_name": "a.png"}],
        "annotations": [{"image_id": 5, "category_id": 3, "bbox": [8, 8, 32, 16]}],
    }
    project.file("boxes.json", json.dumps(coco))
    manifest = project.run(
        "[build]", data="{validation: {images: images, annotations: boxes.json, letterbox: 32, mean: 0}}"
    )
    assert manifest["engines"][0]["metrics"]["map"] == pytest.approx(1)
