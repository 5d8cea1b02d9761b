"""A failure stops the steps that it makes pointless, and no others."""

import time

from optimizer import InputError

BROKEN = "def load_data():\n    raise ValueError('no such table')\n"


def statuses(error):
    return {step["id"].partition("@")[0]: step["status"] for step in error.manifest["steps"]}


def test_nothing_is_built_for_a_gate_whose_loader_failed(project):
    project.file("load.py", BROKEN)
    data = "{calibration: {npz: calibration.npz}, validation: {loader: load.py}}"
    error = project.fails(InputError, "no such table", "[calibrate, int8, build]", data=data)
    assert {statuses(error)[name] for name in ("calibrate", "int8", "build", "parity")} == {"skipped"}
    assert project.step(error.manifest, "calibrate")["reason"] == "load-validation failed"


def test_a_branch_that_can_still_be_validated_goes_on(project):
    project.file("load.py", BROKEN)
    data = "{calibration: {loader: load.py}, validation: {npz: validation.npz}}"
    passes = "[export, simplify, calibrate, int8, build, build: {id: plain, needs: export}]"
    error = project.fails(InputError, "no such table", passes, data=data)
    assert statuses(error)["simplify"] == "skipped"
    assert [(engine["id"], engine["status"]) for engine in error.manifest["engines"]] == [
        ("plain@onnxruntime-cpu", "validated")
    ]


def test_a_step_under_way_is_ended(isolated):
    isolated.file("load.py", BROKEN)
    isolated.file("slow.py", "import time\ndef load_data():\n    time.sleep(100)\n")
    data = "{calibration: {loader: slow.py}, validation: {loader: load.py}}"
    start = time.monotonic()
    error = isolated.fails(InputError, "no such table", "[calibrate, int8, build]", options={"jobs": 3}, data=data)
    assert time.monotonic() - start < 50
    assert statuses(error)["load-calibration"] == "skipped"
