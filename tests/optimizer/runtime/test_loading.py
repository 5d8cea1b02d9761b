"""What a loaded engine holds, what it imports, and what it leaves alone in its host."""

import json
import shutil
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import tokenizers

import optimizer
from optimizer import EngineError, InputError, SetupError
from optimizer.runtime import digests
from tests.support import detector, graphs, raw
from tests.support.project import ROOT


def rewrite_task(project, change):
    """Change the release's `task.json` as another version might have written it."""
    manifest = project.manifest()
    name = f"{manifest['engines'][0]['task']}/task.json"
    (project.out / name).write_text(json.dumps(change(json.loads((project.out / name).read_text()))))
    manifest["engines"][0]["files"][name] = digests.of_file(project.out / name)
    (project.out / "manifest.json").write_text(json.dumps(manifest))


def test_a_detector_predicts_with_few_lines_of_ours_and_none_of_the_compiler(project):
    onnx.save(detector.detector(), project.folder / "model.onnx")
    detector.write_images(project)
    project.run("[build]", data={"validation": detector.IMAGES})
    script = f"""
import json, sys
from optimizer import cli
assert cli.main(["predict", {str(project.out)!r}, {str(project.folder / "images" / "0.png")!r}]) == 0
print(json.dumps({{name: getattr(module, "__file__", None) for name, module in sys.modules.items()}}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT)
    boxes, modules = map(json.loads, done.stdout.splitlines())
    assert len(boxes) == 4
    assert not {"pydantic", "yaml", "onnx", "calibration", "passes", "rich", "psutil", "filelock"} & modules.keys()
    ours = {name: file for name, file in modules.items() if name.split(".")[0] == "optimizer"}
    assert {name.split(".")[1] for name in ours if "." in name} == {"cli", "runtime"}
    assert sum(len((ROOT / file).read_text().splitlines()) for file in ours.values()) < 6000


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_an_engine_serves_on_when_its_release_is_replaced_or_removed(project, target):
    data = raw.use_moods(project)
    project.run("[build]", data=data, target=target)
    with optimizer.load(project.out) as serving, optimizer.load(project.out) as idle:
        before = serving.predict(["a a good film"])
        project.run("[build]", data={"validation": data["validation"] | {"max_length": 2}}, target=target)
        with optimizer.load(project.out) as new:
            assert new.predict(["a a good film"]) != before
        shutil.rmtree(project.out)
        assert serving.predict(["a a good film"]) == idle.predict(["a a good film"]) == before


def test_encrypted_openvino_compiles_for_new_shapes_without_its_files(project, monkeypatch):
    from optimizer.runtime.engines import openvino

    key = project.file("release.key", "5e" * 32)
    project.run("[build]", {"encrypt": key}, target="openvino")
    # Every kernel counts as the one of AMX's that needs fixed shapes.
    monkeypatch.setattr(openvino, "_STATIC_ONLY", openvino.re.compile(""))
    with optimizer.load(project.out, key=key) as engine:
        shutil.rmtree(project.out)
        for size in (1, 3):
            found = engine.run({"x": project.samples["x"][:size]})["y"]
            np.testing.assert_allclose(found, project.expected["y"][:size], rtol=1e-3, atol=1e-3)


def test_several_text_models_each_read_their_tokenizer_once(project, monkeypatch):
    data, engines = raw.use_moods(project), []
    for length in (4, 5, 6, 7):
        project.run("[build]", data={"validation": data["validation"] | {"max_length": length}})
        engines.append(optimizer.load(project.out))
    first = [engine.predict(["a a a a a good"]) for engine in engines]
    assert first[0] != first[-1]
    monkeypatch.delattr(tokenizers, "Tokenizer")
    assert [engine.predict(["a a a a a good"]) for engine in engines] == first


def test_reading_images_leaves_the_hosts_warning_filters_alone(project):
    raw.save_colour_model(project)
    files = raw.write_colours(project)
    project.run("[build]", data=raw.colour_data())
    with optimizer.load(project.out) as engine:
        engine.predict(files[:1])
        before = list(warnings.filters)
        engine.predict(files * 20)
    assert warnings.filters == before


def test_a_closed_engine_blames_no_item(project):
    project.run("[build]")
    with optimizer.load(project.out) as engine:
        pass
    for call in (lambda: engine.predict(project.samples["x"][:2]), lambda: engine.run(project.samples)):
        with pytest.raises(EngineError, match=r"^the engine is closed"):
            call()


def test_an_engine_that_runs_out_of_memory_blames_no_item_and_a_bad_index_does(project):
    net = graphs.Net()
    size = net.input("size", ["batch", 1], np.int64)
    filled = net.op("Expand", np.float32([1]), net.op("ReduceMax", size, np.int64([0]), keepdims=0))
    picked = net.op("Gather", np.arange(4, dtype=np.float32), net.op("Min", size, np.int64([3])))
    onnx.save(net.model(y=net.op("Add", picked, net.op("ReduceSum", filled))), project.folder / "model.onnx")
    np.savez(project.folder / "validation.npz", size=np.arange(1, 4)[:, None])
    project.run("[build]", task="none", data={"validation": {"npz": "validation.npz"}})
    with optimizer.load(project.out) as engine:
        with pytest.raises(InputError, match=r"^items\[1\] \(\[-9\]\): the engine fails"):
            engine.predict([[1], [-9]])
        with pytest.raises(EngineError, match=r"^the engine failed"):
            engine.predict([[1], [2**55]])
        assert engine.predict([[2]]) == [{"y": [4]}]


@pytest.mark.parametrize("batch", [1, "batch"])
def test_no_task_keeps_every_row_of_an_output(project, batch):
    net = graphs.Net()
    onnx.save(net.model(y=net.op("Reshape", net.input("x", [batch, 12]), [3, 4])), project.folder / "model.onnx")
    items = np.arange(36, dtype=np.float32).reshape(3, 12)
    np.savez(project.folder / "validation.npz", x=items)
    project.run("[build]", task="none", data={"validation": {"npz": "validation.npz", "batch_size": 1}})
    with optimizer.load(project.out) as engine:
        assert engine.predict(items) == [{"y": item.reshape(3, 4).tolist()} for item in items]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format_version": 2}, SetupError, "format version 2. Upgrade optimize"),
        ({"temperature": 2}, InputError, "`temperature` is not a known setting"),
        ({"top_k": "all"}, InputError, "top_k cannot be 'all'"),
        ({"name": "shortlist"}, InputError, "`shortlist` is not a task"),
    ],
)
def test_a_task_that_this_version_cannot_obey_is_refused_and_its_engine_still_runs(project, change, error, message):
    project.run("[build]")
    rewrite_task(project, lambda stored: stored | change if stored["format_version"] == 1 else None)
    with optimizer.load(project.out) as engine:
        assert engine.run(project.samples)["y"].shape == project.expected["y"].shape
        with pytest.raises(error, match=message):
            engine.predict(project.samples["x"][:1])


def test_the_requirements_name_each_engines_library_and_what_reads_the_items(project):
    project.run("[build]", data=raw.use_moods(project), target=["onnxruntime-cpu", "openvino"])
    names = [line.partition("==")[0] for line in (project.out / "requirements.txt").read_text().split()]
    assert sorted(names) == ["numpy", "onnxruntime", "openvino", "tokenizers"]
    assert f"tokenizers=={tokenizers.__version__}" in (project.out / "requirements.txt").read_text()
