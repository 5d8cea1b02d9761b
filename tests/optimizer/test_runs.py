import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import optimizer
from optimizer import InputError, SetupError
from optimizer.runtime import digests, packages
from optimizer.runtime.engines import cuda
from tests.support import graphs
from tests.support.project import ROOT

no_gpu = pytest.mark.skipif(bool(cuda.gpus()), reason="this host has a GPU")


def test_the_digits_recipe_validates_both_branches_and_a_cached_run_imports_no_runtime(isolated):
    isolated.path = ROOT / "recipes" / "digits.yaml"
    done = isolated.spawn("--json")
    manifest = json.loads(done.stdout)
    assert (done.returncode, manifest["status"]) == (0, "validated")
    int8, fp16 = manifest["engines"]
    assert int8["precision"]["int8"] > 0.9
    assert int8["metrics"]["top1"] > 0.98 < fp16["metrics"]["top1"]
    for engine in (int8, fp16):
        assert digests.of_file(isolated.out / engine["path"]) == engine["sha256"]
        assert onnxruntime.InferenceSession(isolated.out / engine["path"]).get_inputs()[0].name == "image"
    again = subprocess.run(
        [sys.executable, "-X", "importtime", *isolated.command()[1:]], capture_output=True, text=True, check=True
    )
    assert "int8-engine@onnxruntime-cpu" in again.stdout
    assert not {"onnx", "onnxruntime", "onnx_ir", "numpy"} & {
        line.rpartition("|")[2].strip() for line in again.stderr.split("\n")
    }


def test_the_folder_can_be_moved_and_names_no_path(project, tmp_path_factory):
    project.run("[build]")
    moved = shutil.move(project.out, tmp_path_factory.mktemp("moved") / "release")
    assert str(project.folder) not in (moved / "manifest.json").read_text() + (moved / "report.html").read_text()
    with optimizer.load(moved) as engine:
        np.testing.assert_allclose(engine.run(project.samples)["y"], project.expected["y"], atol=1e-4)


def test_a_failed_run_leaves_the_release_alone_and_the_next_success_clears_up(project):
    project.run("[build]")
    before = digests.listing(project.out)
    project.write("[fp16, build, parity: {metrics: {max_abs_error: {max: 0}}}]")
    assert project.main("run", project.path, "--out", project.out)[0] == 1
    assert digests.listing(project.out) == before
    assert json.loads((project.failed / "manifest.json").read_text())["status"] == "failed"
    manifest = project.run("[fp16, build]")
    assert not project.failed.exists()
    assert set(digests.listing(project.out)) >= {manifest["engines"][0]["path"]}
    assert len(list(project.out.glob("engines/*"))) == 1


def test_one_failed_branch_does_not_stop_the_other(project):
    error = project.fails(InputError, "nothing", "[fp16: {exclude: nothing}, build, build: {id: plain, needs: export}]")
    assert project.step(error.manifest, "build")["status"] == "skipped"
    assert [(e["id"], e["status"]) for e in error.manifest["engines"]] == [("plain@onnxruntime-cpu", "validated")]


def test_a_folder_of_other_files_is_never_replaced(project):
    project.file("out/notes.txt", "mine")
    project.fails(InputError, "did not write", "[build]")
    assert [path.name for path in project.out.iterdir()] == ["notes.txt"]


@no_gpu
@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime-cuda", "tensorrt-rtx"])
def test_a_missing_gpu_is_exit_3_before_any_step(project, target):
    code, output, errors = project.main("run", project.write().path, "--out", project.out, "--target", target, "--json")
    assert code == 3
    assert "needs an NVIDIA GPU" in errors
    assert not project.ran(json.loads(output))


@no_gpu
def test_wrong_input_comes_before_a_missing_gpu(project):
    np.savez(project.folder / "validation.npz", image=np.zeros((2, 3, 16, 16)), label=[0, 1])
    project.fails(InputError, "nothing is named like", "[build]", target="tensorrt")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (graphs.cnn().SerializeToString()[:5000], "cut short"),
        (b"", "not an ONNX model"),
    ],
    ids=["pointer", "truncated", "empty"],
)
def test_a_file_that_is_no_model_is_named(project, content, message):
    project.file("model.onnx", content)
    code, _, errors = project.main("run", project.write().path, "--out", project.out)
    assert code == 2
    assert message in errors
    assert "model.onnx" in errors
    assert "Traceback" not in errors


def test_external_weights_cannot_leave_the_models_folder(project):
    onnx.save(graphs.cnn(), project.folder / "model.onnx", save_as_external_data=True, location="w.bin")
    model = onnx.load(project.folder / "model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = "../w.bin" if entry.key == "location" else entry.value
    project.file("inner/model.onnx", model.SerializeToString())
    project.fails(InputError, "outside its folder", "[build]", model="inner/model.onnx")


def test_environment_values_are_written_nowhere(project, monkeypatch):
    monkeypatch.setenv("HIDDEN", "s3cr3t-value")
    project.file(
        "load.py", "import numpy as np\ndef load_data(token):\n    print(token)\n    raise ValueError(token)\n"
    )
    project.write("[build]", data={"validation": {"loader": "load.py", "args": {"token": "${env:HIDDEN}"}}})
    done = project.spawn()
    written = [path.read_bytes() for path in (*project.failed.rglob("*"), *project.cache.rglob("*")) if path.is_file()]
    assert done.returncode == 2
    assert "${env:HIDDEN}" in done.stderr
    assert not any(b"s3cr3t" in content for content in (*written, done.stderr.encode()))


def test_both_onnxruntime_packages_at_once_are_caught(project, monkeypatch):
    real = packages.installed
    monkeypatch.setattr(packages, "installed", lambda name: "1.0" if name.startswith("onnxruntime") else real(name))
    project.fails(SetupError, "both installed.*pip uninstall", "[build]")


def test_a_name_that_the_console_cannot_encode_is_escaped(project):
    project.write("[{build: {id: engine}}]")
    command = project.command("--out", project.folder / "模型")
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, check=True)
    assert done.stdout.rstrip().endswith(rb"\u6a21\u578b")
