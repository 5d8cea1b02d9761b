import json
import os
import shutil

import numpy as np
import onnx
import pytest

import optimizer
from optimizer import GateError, InputError
from optimizer.core.system import tools
from tests.support import graphs

INT8 = "[calibrate, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]"


def test_a_second_run_runs_nothing_and_gives_the_same_engine(project):
    first, second = project.run(INT8), project.run(INT8)
    assert project.ran(first) >= {"export", "calibrate", "int8", "build", "parity"}
    assert not project.ran(second)
    assert first["engines"] == second["engines"]


def test_another_method_or_target_does_not_calibrate_again(project):
    project.run(INT8)
    assert project.ran(project.run(INT8.replace("int8", "int8: {method: minmax}"))) == {"int8", "build", "parity"}
    deferred = "[calibrate: {device: cpu}, int8, build: {validate: deferred}, parity: {metrics: {cosine: {min: 0.9}}}]"
    assert "calibrate" not in project.ran(project.run(deferred, target="[onnxruntime-cpu, onnxruntime-cuda]"))


def test_a_new_threshold_is_judged_without_running_and_a_cached_failure_still_fails(project):
    project.run(INT8)
    for _ in range(2):
        error = project.fails(GateError, "would have passed", INT8.replace("0.9", "1.0"))
        assert not project.ran(error.manifest)


def test_ids_and_paths_are_not_in_the_key(project, tmp_path_factory):
    project.run(INT8)
    moved = shutil.copytree(project.folder, tmp_path_factory.mktemp("elsewhere") / "copy")
    (moved / "recipe.yaml").write_text(project.path.read_text().replace("- calibrate", "- calibrate: {id: stats}"))
    assert not project.ran(optimizer.run(moved / "recipe.yaml", moved / "out", cache_dir=project.cache))


def test_an_edit_that_keeps_size_and_time_is_noticed(project):
    project.run(INT8)
    path = project.folder / "calibration.npz"
    before = path.stat()
    np.savez(path, **graphs.images(64, 7))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert project.plan()["calibrate"]["reasons"] == ["calibration data changed"]
    assert "calibrate" in project.ran(project.run())


def test_external_weights_are_part_of_the_key(project):
    onnx.save(graphs.cnn(), project.folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    first = project.run("[build]")
    weights = np.fromfile(project.folder / "weights.bin", np.float32)
    (weights * np.float32(1.01)).tofile(project.folder / "weights.bin")
    assert project.run()["engines"][0]["sha256"] != first["engines"][0]["sha256"]


def test_plan_says_why_each_step_would_run(project, monkeypatch):
    assert project.write("[simplify, build]").plan()["simplify"]["reasons"] == ["it has not run before"]
    project.run()
    assert {row["status"] for row in project.plan().values()} == {"cached"}
    real = tools.version
    monkeypatch.setattr(tools, "version", lambda name: "99" if name == "onnxsim" else real(name))
    assert project.plan()["simplify"]["reasons"] == [f"onnxsim {real('onnxsim')} to 99"]


def test_a_failed_step_is_not_cached(project):
    for _ in range(2):
        error = project.fails(InputError, "matches no node", "[fp16: {exclude: nothing}, build]")
        assert project.step(error.manifest, "fp16")["status"] == "failed"


@pytest.mark.parametrize("pattern", ["objects/*/model.onnx", "objects/*/statistics.npz", "records/*", "verdicts/*"])
@pytest.mark.parametrize("damage", [lambda raw: raw[: len(raw) // 2], lambda raw: raw.replace(b"0", b"1")])
def test_a_damaged_entry_is_a_miss(project, pattern, damage):
    first = project.run(INT8)
    paths = list(project.cache.glob(pattern))
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    assert paths
    assert project.run()["engines"] == first["engines"]


def test_cache_lists_and_prunes(project):
    project.run(INT8)
    assert "calibrate" in {step["pass"] for step in json.loads(project.main("cache", "--json")[1])["steps"]}
    assert project.main("cache", "prune")[1].startswith("Pruned 0 steps")
    project.main("cache", "prune", "--all")
    assert not list(project.cache.glob("objects/*"))
    assert "calibrate" in project.ran(project.run())


def test_an_empty_cache_in_another_folder_gives_the_same_bytes(isolated, tmp_path_factory):
    moved = shutil.copytree(
        isolated.write(INT8.replace("[", "[simplify, ", 1)).folder, tmp_path_factory.mktemp("other") / "copy"
    )
    other = optimizer.run(moved / "recipe.yaml", moved / "out", cache_dir=moved / "cache", jobs=1)
    assert isolated.run()["engines"][0]["sha256"] == other["engines"][0]["sha256"]
