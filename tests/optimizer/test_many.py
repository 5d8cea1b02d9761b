import json

import pytest

import optimizer
from optimizer import GateError, InputError


def write(project, **recipes):
    return [project.write(passes).path.rename(project.folder / f"{name}.yaml") for name, passes in recipes.items()]


def test_recipes_share_their_common_steps(isolated):
    paths = write(isolated, a="[calibrate, fp16, build]", b="[calibrate, fp16: {exclude: head}, build]")
    code, output, _ = isolated.main("run", *paths, "--out", isolated.out, "--json", "--jobs", 4)
    first, second = map(isolated.ran, json.loads(output))
    assert (code, first & second) == (0, {"fp16", "build", "parity"})
    assert {"export", "calibrate", "reference"} < first | second
    assert [optimizer.verify(isolated.out / name)["status"] for name in "ab"] == ["validated"] * 2


def test_one_recipes_failure_does_not_hold_the_others_back(project):
    paths = write(project, bad="[fp16, build, parity: {metrics: {max_abs_error: {max: 0}}}]", good="[build]")
    with pytest.raises(GateError) as raised:
        optimizer.run_all(paths, project.out)
    assert [manifest["status"] for manifest in raised.value.manifests] == ["failed", "validated"]
    assert {path.parent.name for path in project.out.glob("*/manifest.json")} == {"bad.failed", "good"}
    with pytest.raises(InputError, match="also named `good`"):
        optimizer.run_all([paths[1], paths[1]], project.out)
