import numpy as np
import pytest

from optimizer.runtime.errors import GateError
from tests.support.heads import AGAINST_RIGHT, PLAIN, linear, predictions, use


@pytest.mark.parametrize("width", [1, 3])
def test_whole_number_targets_are_not_classes(project, width):
    values = use(project, linear(width, shift=5.0), lambda y: np.rint(y).astype(int).squeeze())
    manifest = project.run(PLAIN, data=project.data)
    assert manifest["task"]["name"] == "regression"
    gates, labels = project.gates(manifest), np.rint(values)
    assert "top1" not in gates
    assert gates["nmse"]["value"] == pytest.approx(((values - labels) ** 2 / labels.var(axis=0)).mean(), rel=1e-4)
    assert predictions(project)[0] == pytest.approx(values[0, 0] if width == 1 else values[0], abs=1e-5)


def test_targets_of_0_and_1_are_not_classes_once_the_task_is_named(project):
    use(project, linear(1), lambda y: (y[:, 0] > 0).astype(int))
    gates = project.gates(project.run(PLAIN, data=project.data, task="regression"))
    assert "nmse" in gates
    assert "top1" not in gates


def test_an_error_that_is_small_beside_the_mean_and_large_beside_the_spread_fails(project):
    use(project, linear(1, shift=1000.0), lambda y: y[:, 0], damaged=linear(1, shift=1000.3))
    project.fails(GateError, "nmse rose", AGAINST_RIGHT, data=project.data)


def test_one_number_with_no_labels_is_left_to_the_user(project):
    use(project, linear(1))
    manifest = project.run(PLAIN, data=project.data)
    assert any("classification or regression" in warning for warning in manifest["warnings"])
