"""Users' code runs every time, unless they list all that it reads. What follows is keyed by what it gave."""

import os
import py_compile

import numpy as np
import pytest

import optimizer
from tests.support import graphs

LOADER = """
import os
import numpy as np
def load_data():
    with open("calls", "a") as calls:
        calls.write("x")
    yield {"x": np.load("validation.npz")["x"][: int(os.environ.get("COUNT", 64))]}
"""
AFTER = """
def same(outputs):
    with open("calls", "a") as calls:
        calls.write("x")
    return outputs
"""


def samples(manifest):
    return manifest["engines"][0]["metrics"]["samples"]


def calls(folder):
    """How many were made since this was last asked."""
    count = len((folder / "calls").read_text())
    (folder / "calls").write_text("")
    return count


@pytest.mark.parametrize("more", ["", ", files: validation.npz"])
def test_a_loader_runs_every_time_and_the_rest_only_if_its_samples_differ(project, monkeypatch, more):
    project.file("load.py", LOADER)
    project.run("[build]", data=f"{{validation: {{loader: load.py{more}}}}}")
    assert project.ran(project.run()) == {"load-validation"}
    plan = project.plan()
    assert (plan["load-validation"]["status"], plan["build"]["status"]) == ("run", "cached")
    assert "runs every time" in plan["load-validation"]["reasons"][0]
    assert plan["reference"]["reasons"] == ["after load-validation, if its inputs change"]
    monkeypatch.setenv("COUNT", "4")
    assert samples(project.run()) == 4


def test_a_loader_whose_files_are_listed_runs_only_when_they_change(project):
    project.file("load.py", LOADER)
    project.run("[build]", data="{validation: {loader: load.py, files: validation.npz, cache: true}}")
    assert {row["status"] for row in project.plan().values()} == {"cached"}
    assert not project.ran(project.run())
    np.savez(project.folder / "validation.npz", **graphs.images(4, 3))
    assert samples(project.run()) == 4


def test_one_loader_runs_once_for_every_role_and_recipe_of_its_folder(project):
    project.file("load.py", LOADER)
    project.write("[calibrate, build]", data="{calibration: {loader: load.py}, validation: {loader: load.py}}")
    twin = project.file("twin.yaml", project.path.read_text())
    elsewhere = project.file("other/elsewhere.yaml", project.path.read_text().replace("model.onnx", "../model.onnx"))
    project.file("other/load.py", LOADER)
    np.savez(elsewhere.parent / "validation.npz", **graphs.images(4, 3))
    manifests = optimizer.run_all([project.path, twin, elsewhere], project.out, cache_dir=project.cache)
    assert list(map(samples, manifests)) == [64, 64, 4]
    assert (calls(project.folder), calls(elsewhere.parent)) == (1, 1)


@pytest.mark.parametrize(
    "passes",
    [
        "[build, parity: {postprocess: FUNCTION}]",
        "[calibrate, int8: {budget: {cosine: {min: 0.9}}, postprocess: FUNCTION}, build, "
        "parity: {metrics: {cosine: {min: 0.9}}}]",
    ],
    ids=["a judge", "a search"],
)
def test_a_function_is_called_on_every_run_unless_its_files_are_listed(project, passes):
    project.file("after.py", AFTER)
    project.run(passes.replace("FUNCTION", "'after.py:same'"))
    first = calls(project.folder)
    assert "build" not in project.ran(project.run())
    assert calls(project.folder) == first > 0
    assert any("every time" in reason for row in project.plan().values() for reason in row["reasons"])

    project.file("table.txt", "1")
    project.run(passes.replace("FUNCTION", "{path: after.py, name: same, files: table.txt, cache: true}"))
    assert calls(project.folder) == first
    project.run()
    assert calls(project.folder) == 0
    project.file("table.txt", "2")
    project.run()
    assert calls(project.folder) == first


def test_no_module_of_the_user_comes_from_a_stale_pyc(isolated):
    def edit(count):
        path = isolated.file("lib/pack/deep/size.py", f"COUNT = {count}\n")
        os.utime(path, (1e9, 1e9))
        return path

    py_compile.compile(edit(4))
    edit(5)
    imports = "import sys\nsys.path.append('lib')\nfrom pack.deep.size import COUNT\n"
    isolated.file("load.py", imports + LOADER.replace('"COUNT", 64', '"COUNT", COUNT'))
    assert samples(isolated.run("[build]", data="{validation: {loader: load.py}}")) == 5


def test_our_own_modules_are_not_compiled_again_after_the_users_code(isolated):
    check = "import importlib.util\nspec = importlib.util.find_spec('passes.prune')\n"
    check += "assert type(spec.loader) is importlib.machinery.SourceFileLoader, spec\n"
    isolated.file("load.py", check + LOADER)
    assert samples(isolated.run("[build]", data="{validation: {loader: load.py}}")) == 64
