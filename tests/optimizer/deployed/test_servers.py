"""`optimize verify --url`, against our own server and a real Triton."""

import json
import shutil

import numpy as np
import onnx
import pytest

import optimizer
from optimizer import GateError, InputError, SetupError
from tests.support import detector, triton
from tests.support.programs import free_ports
from tests.support.server import VECTORS, WORDS, embedder, publish, serve

PACKAGED = "[build, parity, package: {raw: true}]"


def failed_gates(folder, url, **options):
    with pytest.raises(GateError) as raised:
        optimizer.verify(folder, url=url, **options)
    return {gate["name"] for gate in raised.value.manifest["engines"][0]["gates"] if not gate["passed"]}


def test_our_server_passes_with_its_release_and_with_no_other(project):
    other = embedder(project, 1.01 * VECTORS, options={"out": project.folder / "other"}).with_name("other")
    again = embedder(project, options={"out": project.folder / "again"}).with_name("again")
    folder = embedder(project)
    with serve(project, folder) as server:
        code, output, steps = project.main("verify", folder, "--url", server.url, "--recipe", project.path, "--json")
        gates = {gate["name"] for gate in json.loads(output)["engines"][0]["gates"] if gate["step"] == "verify"}
        assert (code, "reference" in steps) == (0, True)
        assert gates > {"replay", "concurrent_replay", "made_up_results", "concurrent_results", "raw_results", "cosine"}
        code, _, errors = project.main("verify", other, "--url", server.url)
        assert code == 1 and "outputs differ from the validated ones by 0.0099" in errors
        assert failed_gates(again, server.url) == {"other_releases"}
        with pytest.raises(GateError, match="has no model `absent` ready"):
            optimizer.verify(folder, url=server.url, model="absent")
    with pytest.raises(SetupError, match="does not answer"):
        optimizer.verify(folder, url=server.url)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"url": "ftp://127.0.0.1"}, "must be like"),
        ({"url": "http://me:secret@127.0.0.1"}, "no credentials"),
        ({"url": "127.0.0.1:1", "run": True}, "one at a time"),
        ({"recipe": "recipe.yaml"}, "Add --url"),
        ({"url": "127.0.0.1:1", "variables": {"a": 1}}, "Add --recipe"),
    ],
)
def test_flags_that_do_not_fit_are_refused(options, said):
    with pytest.raises(InputError, match=said):
        optimizer.verify("out", **options)


def edit_model(path, change):
    change(model := onnx.load(path))
    onnx.save(model, path)


def stale_tokenizer(repository, name):
    path = repository / f"{name}-raw/1/task/tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["w3"], vocabulary["w4"] = vocabulary["w4"], vocabulary["w3"]
    path.write_text(json.dumps(tokenizer))


def with_table(table):
    def change(model):
        old = next(weights for weights in model.graph.initializer if list(weights.dims) == list(VECTORS.shape))
        old.CopyFrom(onnx.numpy_helper.from_array(table.astype(np.float32), old.name))

    return lambda repository, name: edit_model(repository / f"{name}/1/model.onnx", change)


# Backends that have the right file, and compute otherwise.
ROUNDS = """
exact = np.atleast_1d
np.atleast_1d = lambda result: exact((result.view(np.int32) & -(2**16)).view(np.float32))
"""
MIXES_UP = """
split = np.split
np.split = lambda result, ends: split(result[::-1] if len(ends) else result, ends)
"""


def with_backend(code):
    def change(repository, name):
        config, version = repository / name / "config.pbtxt", repository / name / "1"
        text = config.read_text().replace('backend: "onnxruntime"', 'backend: "python"')
        config.write_text(text.replace("max_queue_delay_microseconds: 100", "max_queue_delay_microseconds: 5000"))
        (version / "model.py").write_text((triton.ROOT / "tests/data/triton/model.py").read_text() + code)

    return change


def test_triton_passes_and_each_fault_of_a_deployment_is_caught(project):
    # No made-up sample reaches the last word, whose number is past a power of two.
    rare = np.where(np.arange(len(WORDS))[:, None] == len(WORDS) - 1, -VECTORS, VECTORS)
    faults = {
        "right": (lambda *_: None, set()),
        "version": (with_table(VECTORS[::-1]), {"replay", "concurrent_replay"}),
        "tokenizer": (stale_tokenizer, {"made_up_results"}),
        "rounding": (with_backend(ROUNDS), {"replay", "concurrent_replay"}),
        "batching": (with_backend(MIXES_UP), {"concurrent_replay"}),
        "rare": (with_table(rare), set()),
    }
    repositories = []
    for name, (damage, _) in faults.items():
        folder = embedder(project, name=name, passes=PACKAGED)
        shutil.copy(project.path, project.folder / f"{name}.yaml")
        repositories.append(shutil.copytree(next(folder.glob("packages/*")), project.folder / f"{name}-models"))
        damage(repositories[-1], name)
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"
    with triton.server(project.folder, repositories, port):
        for name, (_, wanted) in faults.items():
            if wanted:
                assert failed_gates(project.folder / name, url) >= wanted, name
            else:
                assert optimizer.verify(project.folder / name, url=url)["status"] == "validated"
        assert "replay" not in failed_gates(project.folder / "tokenizer", url) | failed_gates(
            project.folder / "batching", url
        )
        manifest = json.loads((path := project.folder / "version/manifest.json").read_text())
        del manifest["engines"][0]["samples"]
        path.write_text(json.dumps(manifest))
        with pytest.raises(InputError, match="no stored samples"):
            optimizer.verify(path.parent, url=url)
        optimizer.verify(project.folder / "right", url=url, recipe=project.folder / "right.yaml")
        assert "cosine" in failed_gates(project.folder / "rare", url, recipe=project.folder / "rare.yaml")
        assert "raw_results" in failed_gates(
            project.folder / "tokenizer", url, recipe=project.folder / "tokenizer.yaml"
        )


def test_a_folded_detector_is_judged_by_its_boxes_through_the_wire(project):
    detector.write_images(project)
    onnx.save(detector.detector(), project.folder / "model.onnx")
    data = {"validation": detector.IMAGES | {"annotations": "coco.json"}}
    folder = publish(project, "boxes", "[fold, build, parity]", data=data, task="detection")
    with serve(project, folder) as server:
        (engine,) = optimizer.verify(folder, url=server.url, recipe=project.path)["engines"]
    scores = [gate["value"] for gate in engine["gates"] if gate["name"] == "map"]
    assert len(scores) == 2 and scores[0] == scores[1] > 0
