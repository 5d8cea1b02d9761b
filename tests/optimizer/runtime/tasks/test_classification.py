import numpy as np
import pytest

from optimizer.runtime.errors import GateError, InputError
from tests.support.heads import AGAINST_RIGHT, PLAIN, linear, predictions, use


def by_class(result):
    return [each["score"] for each in sorted(result, key=lambda each: each["label"])]


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("last", [(), ("Softmax",), ("LogSoftmax",), ("Softmax", "Identity")])
def test_scores_are_probabilities_whatever_the_model_ends_in(project, last):
    logits = use(project, linear(4))
    use(project, linear(4, *last), lambda y: y.argmax(axis=1))
    manifest = project.run(PLAIN, data=project.data)
    assert manifest["task"]["name"] == "classification"
    assert {"top1", "agreement"} <= project.gates(manifest).keys()
    first = predictions(project)[0]
    assert first[0]["label"] == str(logits[0].argmax())
    assert by_class(first) == pytest.approx(np.exp(logits[0]) / np.exp(logits[0]).sum(), abs=1e-5)


@pytest.mark.parametrize("last", [(), ("Sigmoid",)])
def test_one_score_is_a_choice_between_two_classes(project, last):
    logits = use(project, linear(1))[:, 0]
    use(project, linear(1, *last), lambda _: (logits > 0).astype(int))
    manifest = project.run(PLAIN, data=project.data, task={"name": "classification", "labels": ["ham", "spam"]})
    assert project.gates(manifest)["top1"]["value"] == 1
    assert by_class(predictions(project)[0]) == pytest.approx([sigmoid(-logits[0]), sigmoid(logits[0])], abs=1e-5)


def test_several_labels_a_sample_are_recognised_and_scored_apart(project):
    logits = use(project, linear(4), lambda y: y > 0)
    manifest = project.run(PLAIN, data=project.data)
    assert manifest["task"]["multi_label"]
    assert project.gates(manifest)["f1"]["value"] == 1
    assert not any("labels were not used" in warning for warning in manifest["warnings"])
    assert by_class(predictions(project)[0]) == pytest.approx(sigmoid(logits[0]), abs=1e-5)


def test_an_engine_that_keeps_the_order_and_crosses_the_threshold_fails(project):
    use(project, linear(4), lambda y: y > 0, damaged=linear(4, shift=0.4))
    failure = str(project.fails(GateError, "label_agreement is", AGAINST_RIGHT, data=project.data))
    assert "f1 fell" in failure


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"labels": ["a", "b"]}, "names 2 classes, and `y` has 4 scores"),
        ({"threshold": 0.3}, "`threshold` is for several labels"),
        ({"output": "z"}, "`z` is not an output"),
    ],
)
def test_settings_that_do_not_fit_are_refused(project, settings, problem):
    use(project, linear(4))
    project.fails(InputError, problem, PLAIN, data=project.data, task={"name": "classification"} | settings)
