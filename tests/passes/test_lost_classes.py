"""A class that collapses fails `parity` and `regression`, however little the mean score moves."""

import json
import shutil

import numpy as np
import onnx
import pytest

from optimizer import GateError
from optimizer.evaluation import lost_classes
from optimizer.evaluation.evaluation import Evaluation
from tests.support import graphs, raw
from tests.support.detector import IMAGES, detector, write_images

LENIENT = "metrics: {cosine: {min: -1}}"
BLIND = np.array([1, 0, 1.0])


def lost(before, after, old=(), new=()):
    sides = (
        Evaluation.model_construct(found=found, class_names=list(names))
        for found, names in ((after, new), (before, old))
    )
    return [name for gate in lost_classes.gates(*sides, ()) for name in gate.details["lost"]]


def test_it_takes_enough_results_and_more_of_them_among_many_classes():
    assert lost({"a": 8, "b": 50}, {"b": 50}) == ["a"]
    assert lost({"a": 4, "b": 50}, {"b": 50}) == []
    assert lost({"a": 8, "b": 50}, {"a": 4, "b": 26}) == []
    many = {str(number): 50 for number in range(100)}
    assert (lost(many | {"a": 6}, many), lost(many | {"a": 7}, many)) == ([], ["a"])
    assert lost(dict.fromkeys(many, 1) | {"a": 8}, {}) == ["a"]


@pytest.mark.parametrize("classes", [2, 80, 1000])
def test_false_alarms_are_rare_even_if_a_fifth_of_all_results_is_lost(classes):
    random = np.random.default_rng(0)
    before = {str(number): int(count) for number, count in enumerate(random.integers(1, 40, classes))}
    trials = ({name: int(random.binomial(count, 0.8)) for name, count in before.items()} for _ in range(100))
    assert sum(bool(lost(before, after)) for after in trials) <= 1


def test_a_class_is_followed_through_a_new_name_or_a_new_place():
    before = {"tv": 20, "cat": 20}
    assert lost(before, {"screen": 20, "cat": 20}, ["tv", "cat"], ["screen", "cat"]) == []
    assert lost(before, before, ["tv", "cat"], ["cat", "tv"]) == []
    assert lost({"0": 20, "1": 20}, before, [], ["tv", "cat"]) == []
    assert lost(before, {"cat": 20}, ["tv", "cat"], ["cat"]) == ["tv"]


def colours(gains, *last):
    net = graphs.Net()
    scores = net.op("Conv", net.input("x", ["batch", 3, 16, 16]), 20 * np.diag(gains)[..., None, None], [-10.0] * 3)
    for op_type in last:
        scores = net.op(op_type, scores)
    return net.model(y=scores)


def pictures(task, *last):
    def prepare(project):
        raw.write_colours(project, 48)
        data = {"validation": {"images": "images", "scale": 1 / 255}}
        data = raw.colour_data() if last and "Sigmoid" not in last else data
        for number, file in enumerate(
            () if "classes" in data["validation"] else list(project.folder.glob("images/*/*"))
        ):
            file.rename(project.folder / "images" / f"{number}.png")
        return lambda gains: colours(gains, *last), {"data": data, "task": {"name": task, "labels": raw.COLOURS}}

    return prepare


def boxes(**labels):
    def prepare(project):
        write_images(project)
        return lambda gains: detector(gain=gains[:, None]), {"data": {"validation": IMAGES | labels}}

    return prepare


def entities(project):
    def tagger(gains):
        net = graphs.Net()
        scores = np.vstack([np.eye(4)[[0, 0]], np.column_stack([[0.5] * 3, np.diag(gains)])])
        return net.model(logits=net.op("Gather", scores, net.input("input_ids", ["batch", "sequence"], np.int64)))

    raw.save_tokenizer(project, ["[PAD]", "[UNK]", *raw.COLOURS])
    project.file("tags.conll", "".join(f"{name} B-{name}\nis O\n\n" for name in raw.COLOURS * 16))
    task = {"name": "token-classification", "labels": ["O", *(f"B-{name}" for name in raw.COLOURS)]}
    return tagger, {"data": {"validation": {"text": "tags.conll", "tokenizer": "tokenizer.json"}}, "task": task}


TASKS = {
    "classification": pictures("classification", "GlobalAveragePool", "Flatten"),
    "several labels": pictures("classification", "GlobalAveragePool", "Flatten", "Sigmoid"),
    "segmentation": pictures("segmentation"),
    "detection": boxes(annotations="coco.json"),
    "detection with no labels": boxes(),
    "entities": entities,
}


@pytest.mark.parametrize("task", TASKS)
def test_both_gates_name_the_class_and_diff_shows_it(project, task):
    make, recipe = TASKS[task](project)
    for name in ("right.onnx", "model.onnx"):
        onnx.save(make(np.ones(3)), project.folder / name)
    assert project.gates(project.run("[build]", **recipe))["lost_classes"]["classes"] == 3
    before = shutil.copytree(project.out, project.folder / "before")
    onnx.save(make(BLIND), project.folder / "model.onnx")
    message = r"a class has collapsed: `green` \(0 found, down from \d\d\)"
    project.fails(GateError, message, f"[build, parity: {{reference: right.onnx, {LENIENT}}}]", **recipe)
    passes = f"[build, parity: {{{LENIENT}}}, regression: {{{LENIENT}, max_slowdown: null, seconds: 0.01}}]"
    project.fails(GateError, f"against the baseline, {message}", passes, {"baseline": before}, **recipe)
    project.run(passes.replace("parity: {", "parity: {may_lose: green, "), {"baseline": before}, **recipe)
    moved = json.loads(project.main("diff", before, project.out, "--json")[1])["changes"]["classes"]
    assert next(each["after"] for each in moved if each["name"] == "green") == 0


def test_map_is_sliced_by_class(project):
    make, recipe = TASKS["detection"](project)
    onnx.save(make(np.ones(3)), project.folder / "right.onnx")
    onnx.save(make(BLIND), project.folder / "model.onnx")
    limit = "{map: {max_drop: 0.35, slices: class}}"
    passes = f"[build, parity: {{reference: right.onnx, may_lose: '*', metrics: {limit}}}]"
    gates = project.gates(project.fails(GateError, "map of class green fell", passes, **recipe).manifest)
    assert (gates["map"]["passed"], gates["map by class"]["slices"], gates["map by class"]["value"]) == (True, 3, 0)


def test_a_class_is_counted_at_each_position_of_a_sequence(project):
    labels = np.random.default_rng(0).choice(4, (400, 5), p=[0.33, 0.33, 0.33, 0.01])
    np.savez(project.folder / "v.npz", x=np.eye(4, dtype=np.float32)[labels], label=labels)
    for name, last in (("right.onnx", 9.0), ("model.onnx", -1.0)):
        net = graphs.Net()
        onnx.save(net.model(logits=net.op("Mul", net.input("x", ["n", 5, 4]), [9, 9, 9, last])), project.folder / name)
    passes, data = f"[build, parity: {{reference: right.onnx, {LENIENT}}}]", {"npz": "v.npz", "label": "label"}
    project.fails(GateError, "a class has collapsed: `3`", passes, data={"validation": data})
