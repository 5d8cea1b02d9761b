"""Detectors whose heads no library describes: a box and scores for each candidate, or what `decode` reads."""

import io
import json

import numpy as np
import onnx
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import optimizer
from optimizer import InputError
from tests.support import detector
from tests.support.detector import CELL, CENTRES, IMAGES, SIDE
from tests.support.graphs import Net
from tests.support.keys import write_keys
from tests.support.pairs import predict, rejected, validated

LABELLED = {"validation": IMAGES | {"annotations": "coco.json"}}
CORNERS = np.hstack([CENTRES - CELL / 2, CENTRES + CELL / 2])
FORMS = {"xyxy": CORNERS, "yxyx": CORNERS[:, [1, 0, 3, 2]], "cxcywh": np.hstack([CENTRES, np.full((16, 2), CELL)])}
DECODE = """import numpy as np

def decode(outputs, size):
    rows, columns, labels = np.nonzero((heat := outputs["heat"].transpose(1, 2, 0)) > 0.01)
    corners = np.stack([columns, rows, columns + 1, rows + 1], axis=1) * size[0] / 4
    return np.tile(corners, (2, 1)), np.tile(heat[rows, columns, labels], 2), np.tile(labels, 2)
"""
WITH_DECODE = {"task": {"name": "detection", "decode": "head.py:decode"}, "data": LABELLED}


def cells(net):
    return net.op(
        "AveragePool", net.input("images", ["batch", 3, SIDE, SIDE]), kernel_shape=[CELL] * 2, strides=[CELL] * 2
    )


def candidates(form="xyxy", background="none", scale=1.0, order=slice(None)):
    """As `detector.detector`, with no metadata and no telling names."""
    scores = (net := Net()).op("Transpose", net.op("Reshape", cells(net), [0, 3, 16]), perm=[0, 2, 1])
    scores = net.op("Gather", net.op("Clip", scores, 0.0, 1.0), np.arange(16)[order], axis=1)
    zeros = net.op("Mul", net.op("Slice", scores, [0], [1], [2]), 0.0)
    if background != "none":
        parts = [net.op("Add", zeros, 4.0), net.op("Mul", net.op("Sub", scores, 0.1), 30.0)]
        scores = net.op("Softmax", net.op("Concat", *parts[:: 1 if background == "first" else -1], axis=2))
    return net.model(a=net.op("Add", zeros, FORMS[form][order] * scale), b=scores)


def heat_map(gain=1.0):
    return (net := Net()).model(heat=net.op("Mul", cells(net), gain))


def true_boxes(project):
    boxes = json.loads((project.folder / "coco.json").read_text())["annotations"][:4]
    return {(detector.NAMES[each["category_id"] - 1], each["bbox"][0] // 32 * 32, each["bbox"][1]) for each in boxes}


def places(result):
    assert len(result) == 4
    return {(each["label"], *np.round(each["box"][:2]).tolist()) for each in result}


@pytest.mark.parametrize(
    ("form", "background", "scale"), [("xyxy", "first", 1 / SIDE), ("yxyx", "last", 1.0), ("cxcywh", "none", 1 / SIDE)]
)
def test_boxes_with_scores_are_read_in_each_form(project, form, background, scale):
    detector.write_images(project)
    manifest, gates = validated(
        project, candidates(form, background, scale), data=LABELLED, task={"name": "detection", "score": 0.3}
    )
    assert (manifest["task"]["box_format"], manifest["task"]["background"], "map" in gates) == (form, background, True)
    found = predict(project, project.folder / "images/0.png")[0]
    assert places(found) == true_boxes(project)


def test_with_no_labels_init_asks_which_reading_is_right(project, monkeypatch):
    detector.write_images(project)
    onnx.save(candidates("yxyx", order=slice(None, None, -1)), project.folder / "model.onnx")
    error = project.fails(
        InputError, "can be read in several ways", "[build]", data={"validation": IMAGES}, task="detection"
    )
    assert "box_format: xyxy" in str(error) and "box_format: yxyx" in str(error)
    assert "box_format: yxyx" in str(project.run("[build]", data=LABELLED)["warnings"])

    monkeypatch.chdir(project.folder)
    project.file("bare/0.png", (project.folder / "images/0.png").read_bytes())
    project.file("bare/1.png", (project.folder / "images/1.png").read_bytes())
    (answers := io.StringIO("2\n1\n")).isatty = lambda: True
    monkeypatch.setattr("sys.stdin", answers)
    code, _, said = project.main("init", "model.onnx", "--data", "bare", "--force")
    assert (
        code == 0
        and "Which is right?" in said
        and "\ntask: {name: detection, box_format: yxyx" in project.path.read_text()
    )


def test_decode_serves_the_gates_and_predict_for_those_who_trust_it(project):
    detector.write_images(project)
    project.file("head.py", DECODE)
    task = WITH_DECODE["task"] | {"score": 0.3}
    onnx.save(heat_map(), project.folder / "model.onnx")
    private, public = write_keys(project, Ed25519PrivateKey.generate())
    manifest = project.run("[build]", {"sign": private}, data=LABELLED, task=task)
    assert project.gates(manifest)["map"]["value"] > 0.6
    (project.folder / "head.py").unlink()
    picture = project.folder / "images/0.png"
    for trust in ({"trust_code": True}, {"public_key": public}):
        with optimizer.load(project.out, **trust) as engine:
            assert places(engine.predict([picture])[0]) == true_boxes(project)
    code, _, said = project.main("predict", project.out, picture)
    assert code == 2 and "--trust-code" in said
    assert project.main("predict", project.out, picture, "--trust-code")[0] == 0

    project.file("head.py", DECODE + "\n")
    compared, options = (
        "[build, {regression: {max_slowdown: null, seconds: 0.02}}]",
        {"baseline": project.out, "out": project.folder / "new"},
    )
    project.fails(InputError, "not this recipe's.*--trust-code", compared, options, **WITH_DECODE)
    assert "baseline_map" in project.gates(project.run(compared, options | {"trust_code": True}, **WITH_DECODE))
    project.out = project.folder / "new"
    assert "box_recall" in rejected(
        project, heat_map(), heat_map(0.4), **WITH_DECODE | {"data": {"validation": IMAGES}}
    )


def test_decode_runs_in_worker_processes(isolated):
    detector.write_images(isolated)
    isolated.file("head.py", DECODE)
    assert "map" in validated(isolated, heat_map(), **WITH_DECODE)[1]


def test_a_failed_gate_on_an_unknown_head_gives_a_stub(project):
    detector.write_images(project)

    def head(gain):
        heat = (net := Net()).op("Mul", cells(net), gain)
        return net.model(heat=heat, box_sizes=net.op("Concat", heat, heat, axis=1))

    said = rejected(project, head(1.0), head(-1.0), data=LABELLED)
    stub = said[said.index("def decode") :]
    assert "decode: decode.py:decode" in said and "outputs['box_sizes'] is [6, 4, 4]" in stub


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def decode(outputs):\n    return outputs['hot']", "line 2: KeyError: 'hot'"),
        ("def decode(outputs):\n    return [[0, 0, 1, 1]], [0.5, 0.2], [0]", "`decode`"),
        (DECODE.replace("size[0] / 4", "0.25"), "`normalized: true`"),
        (DECODE.replace("(heat[rows", "(100 * heat[rows"), "`decode` gives scores from"),
        ("import helper\ndef decode(outputs): ...", "imports `helper` from its own folder"),
    ],
)
def test_a_wrong_function_is_blamed(project, source, message):
    detector.write_images(project)
    project.file("helper.py", ""), project.file("head.py", source)
    onnx.save(heat_map(), project.folder / "model.onnx")
    project.fails(InputError, message, "[build]", **WITH_DECODE)
