"""Models as people have them: weights apart from their code, TorchScript, and shapes that are stated too narrowly."""

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from optimizer.runtime.errors import InputError
from tests.support.graphs import Net
from tests.support.heads import PLAIN, X, predictions

CODE = "import torch\n\nclass Net(torch.nn.Linear):\n    def __init__(self):\n        super().__init__(8, 3)\n"
RECIPE = {"data": {"validation": {"npz": "x.npz"}}, "task": "none"}
torch.manual_seed(1)
TRAINED = torch.nn.Linear(8, 3)


class Armed:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture(autouse=True)
def files(project):
    project.file("net.py", CODE)
    np.savez(project.folder / "x.npz", input=X)


def assert_trained(project):
    got = [next(iter(result.values())) for result in predictions(project)]
    np.testing.assert_allclose(got, TRAINED(torch.tensor(X[:3])).detach(), atol=1e-5)


def with_weights(name):
    return f"[export: {{weights: {name}}}, build, parity]"


def test_safetensors_are_loaded(project):
    save_file(TRAINED.state_dict(), project.folder / "w.safetensors")
    project.run(with_weights("w.safetensors"), model="net.py:Net", **RECIPE)
    assert_trained(project)


def test_a_lightning_checkpoint_is_loaded_and_none_of_its_code_runs(project):
    weights = {f"model.{key}": value for key, value in TRAINED.state_dict().items()}
    torch.save({"state_dict": weights, "callbacks": Armed(project.folder / "ran")}, project.folder / "last.ckpt")
    project.run(with_weights("last.ckpt"), model="net.py:Net", **RECIPE)
    assert_trained(project)
    assert not (project.folder / "ran").exists()


def test_keys_that_do_not_fit_are_listed(project):
    torch.save({"weight": TRAINED.weight, "offset": TRAINED.bias}, project.folder / "w.pt")
    project.fails(InputError, "(?s)bias.*offset", with_weights("w.pt"), model="net.py:Net", **RECIPE)


def test_a_class_without_weights_draws_a_warning(project):
    project.file("net.py", CODE.replace("        super", "        torch.manual_seed(0)\n        super"))
    assert any("weights" in warning for warning in project.run(PLAIN, model="net.py:Net", **RECIPE)["warnings"])


@pytest.mark.filterwarnings("ignore")
def test_torchscript_exports(project):
    torch.jit.trace(TRAINED, torch.zeros(1, 8)).save(project.folder / "model.pt")
    project.run(PLAIN, model="model.pt", **RECIPE)
    assert_trained(project)


def test_a_fixed_batch_is_made_dynamic_unless_samples_would_mix(project):
    passes = "[export: {inputs: {input: {shape: [batch, 8]}}}, build, parity]"
    for mixes in (False, True):
        net = Net()
        y = net.op("Reshape", net.linear(net.input("input", [1, 8]), 8, 4), [1, 2, 2])
        onnx.save(net.model(y=net.op("Softmax", y, axis=0 if mixes else 1)), project.folder / "model.onnx")
        if mixes:
            project.fails(InputError, "mixes its samples up", passes, **RECIPE)
        else:
            assert project.run(passes, **RECIPE)["engines"][0]["inputs"][0]["shape"] == ["batch", 8]


def test_an_option_that_the_source_cannot_obey_is_refused(project):
    project.fails(InputError, "`export.args` has no effect on a model that is ONNX", "[export: {args: {a: 1}}, build]")
