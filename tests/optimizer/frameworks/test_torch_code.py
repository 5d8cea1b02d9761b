import hashlib
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import optimizer
from optimizer import InputError
from optimizer.frameworks import ExportOptions, ExportRequest, ModelSource
from optimizer.frameworks.model_files import ModelFiles

NET = """
import os, torch
from safetensors.torch import load_file
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(load_file("gain.safetensors")["gain"])
        self.register_buffer("shift", torch.tensor(float(os.environ.get("SHIFT", 0))), persistent=False)
        self.power = int(os.environ.get("POWER", 1))
    def forward(self, x):
        if torch.onnx.is_in_onnx_export() and os.environ.get("FLIP"):
            x = -x
        if x.shape[1] > int(os.environ.get("WINDOW", 64)):
            x = x[:, -4:]
        if x.shape[1] > 500:
            raise ValueError("too long")
        return (x * self.gain + self.shift).mean(1) ** self.power
def build():
    return Net(), torch.randn(2, 16, 8)
"""
AXES = "dynamic_axes: {x: {0: batch, 1: length}}"
RECIPE = {"model": "net.py:build", "data": "{validation: {npz: v.npz}}"}


@pytest.fixture
def net(project):
    project.file("net.py", NET)
    gain(project, 1)
    samples(project, 32)
    return project


def gain(project, value):
    save_file({"gain": np.float32([value])}, project.folder / "gain.safetensors")


def released(project):
    """What the published engine makes of ones."""
    with optimizer.load(project.out) as engine:
        return engine.run({"x": np.ones((8, 48, 8), "f4")})["output"].flat[0]


def samples(project, length):
    np.savez(project.folder / "v.npz", x=np.random.default_rng(0).normal(size=(8, length, 8)).astype("f4"))


def test_the_digest_follows_weights_buffers_attributes_and_branches_and_not_comments(net, monkeypatch):
    from optimizer.frameworks import torch_code

    source = ModelSource("torch_code", path=net.folder / "net.py", name="build")
    request = ExportRequest(source, ExportOptions(), net.folder, ModelFiles("net.py", net.folder))
    seen = [torch_code.trace(request)[0]]
    net.file("net.py", f"# A comment.\n{NET}")
    assert torch_code.trace(request)[0] == seen[0]
    gain(net, 2)
    seen.append(torch_code.trace(request)[0])
    for name in ("SHIFT", "POWER", "FLIP", "WINDOW"):
        monkeypatch.setenv(name, "2")
        seen.append(torch_code.trace(request)[0])
    assert len(set(seen) - {None}) == 6
    with pytest.raises(InputError, match="gave two different models"):
        torch_code.export(replace(request, program=seen[0]))


def test_the_function_runs_every_time_and_the_export_only_when_its_program_changes(net, monkeypatch):
    first = net.run(f"[export: {{{AXES}}}, build]", **RECIPE)
    assert first["source"]["sha256"] == hashlib.sha256(NET.encode()).hexdigest()
    assert first["source"]["relative_error"] < 1e-5
    assert "runs every time" in net.plan()["trace"]["reasons"][0]
    samples(net, 48)
    assert net.ran(net.run()) & {"trace", "export", "build", "fidelity"} == {"trace", "fidelity"}
    assert released(net) == 1
    gain(net, 2)
    monkeypatch.setenv("SHIFT", "3")
    net.run()
    assert released(net) == 5
    # The example is on the same side of the branch as before, and the data no longer is.
    monkeypatch.setenv("WINDOW", "40")
    error = net.fails(InputError, r"batch 0 of data.validation, x \[8, 48, 8\]: `output` is off .*\n.*branches")
    assert "validated" not in [engine["status"] for engine in error.manifest["engines"]]


def test_corners_are_checked_and_a_listed_function_is_cached(net, monkeypatch):
    def passes(longest):
        profile = f"{{x: {{min: 1x1x8, opt: 8x32x8, max: 8x{longest}x8}}}}"
        return f"[export: {{{AXES}, files: [gain.safetensors], cache: true}}, shapes: {{profiles: {profile}}}, build]"

    monkeypatch.setenv("WINDOW", "600")
    manifest = net.run(passes(550), **RECIPE)
    assert net.step(manifest, "fidelity")["notes"]["corners"] == ["profile 0 min", "profile 0 opt"]
    assert any("not checked at the corner profile 0 max" in w for w in manifest["warnings"])
    assert net.ran(net.run()) == set()
    error = net.fails(InputError, r"on the corner profile 0 max, x \[8, 700, 8\]", passes(700), **RECIPE)
    assert "export" not in net.ran(error.manifest)
    gain(net, 2)
    assert net.plan()["export"]["status"] == "run"


def test_an_onnx_source_has_no_export_to_check_and_refuses_cache(project):
    assert "error" not in project.step(project.run("[build]"), "fidelity")["notes"]
    project.fails(InputError, "`export.cache` is for `net.py:build`", "[export: {cache: true}, build]")
