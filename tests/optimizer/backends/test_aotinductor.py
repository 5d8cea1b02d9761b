import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import optimizer
from optimizer import GateError, InputError
from tests.support.programs import tool

NET = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = torch.nn.Linear(8, 32), torch.nn.Linear(32, 4)
    def forward(self, x):
        return self.last(ACTIVATION(self.first(x)))
def build():
    torch.manual_seed(0)
    return Net(), torch.ones(2, 8)
"""
ALONE = """import sys, torch, torch._inductor.codecache
print(*torch._inductor.aoti_load_package(sys.argv[1])(torch.ones(5, 8))[0].shape)"""
X = np.random.default_rng(0).standard_normal((64, 8)).astype(np.float32)


@pytest.fixture
def recipe(project):
    tool("g++")
    np.savez(project.folder / "validation.npz", x=X)
    project.file("net.py", NET.replace("ACTIVATION", "torch.relu"))
    return {"model": "net.py:build", "data": {"validation": {"npz": "validation.npz"}}, "target": "aotinductor"}


def test_a_model_that_onnx_cannot_express_is_gated_against_pytorch_and_loads_without_us(project, recipe):
    project.file("net.py", NET.replace("ACTIVATION", "(lambda h: torch.special.i0e(h))"))
    project.fails(InputError, "aotinductor", "[build]", **recipe | {"target": "onnxruntime-cpu"})
    manifest = project.run("[shapes, build, benchmark: {seconds: 0.1}]", **recipe)
    assert manifest["engines"][0]["metrics"]["relative_error"] < 1e-5
    assert any(name.startswith("corner") for name in project.gates(manifest))
    assert (
        subprocess.check_output([sys.executable, "-c", ALONE, project.out / manifest["engines"][0]["path"]]) == b"5 4\n"
    )
    assert "native code" in project.main("verify", project.out, "--run")[2]
    assert project.main("verify", project.out, "--run", "--trust-code")[0] == 0
    hidden, manifest = shutil.copytree(project.out, project.folder / "hidden"), project.manifest()
    del manifest["engines"][0]["settings"]["compiled"]
    (hidden / "manifest.json").write_text(json.dumps(manifest))
    assert "compiled is missing" in project.main("verify", hidden, "--run")[2]


def test_bf16_really_rounds_and_the_host_keeps_its_threads(project, recipe):
    import torch

    threads = torch.get_num_threads()
    build = f"build: {{threads: {threads + 1}}}"
    manifest = project.run(f"[fp16: {{dtype: bf16}}, {build}]", **recipe)
    assert 1e-4 < manifest["engines"][0]["metrics"]["relative_error"] < 0.02
    with optimizer.load(project.out) as engine:
        assert [array.dtype for array in engine.run({"x": X[:1]}).values()] == [np.float32]
        assert torch.get_num_threads() == threads
    exact = f"[fp16: {{dtype: bf16}}, {build}, parity: {{metrics: {{max_abs_error: {{max: 1e-6}}}}}}]"
    project.fails(GateError, "max_abs_error", exact, **recipe)


def test_int8_and_onnx_files_are_refused_by_name(project, recipe):
    project.fails(InputError, "aotinductor", "[calibrate: {data: validation}, int8, build]", **recipe)
    project.fails(InputError, "PyTorch", "[build]", target="aotinductor")
