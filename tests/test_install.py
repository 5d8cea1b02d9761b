"""The product as a user gets it: from a wheel, in a clean environment, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from optimizer.runtime.packages import GPU_RUNTIME
from tests.support.project import ROOT

pytestmark = [pytest.mark.network, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    for name in ("optimizer", "calibration", "passes", "recipes", "examples"):
        into = home / ("" if name in ("recipes", "examples") else "source") / name
        shutil.copytree(ROOT / name, into, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, home / "source")
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OPTIMIZE_DEBUG")}
    environment |= {"PATH": f"{home / 'venv' / 'bin'}:{os.environ['PATH']}", "OPTIMIZE_CACHE_DIR": str(home / "cache")}

    def run(command, code=0):
        done = subprocess.run(command, shell=True, cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    run(f"pip wheel --no-deps ./source && rm -r source && pip install -c {ROOT / 'constraints.txt'} ./*.whl")
    return run


def test_the_demo_runs_and_a_missing_extra_is_named(shell):
    assert json.loads(shell("optimize run recipes/digits.yaml --json"))["status"] == "validated"
    assert 'pip install ".[openvino]"' in shell("optimize run recipes/digits.yaml --target openvino", 3)


def test_a_third_partys_pass_is_found_through_its_entry_point(shell):
    assert "`size` is not a pass" in shell("optimize run examples/custom-pass/recipe.yaml", 2)
    shell("pip install ./examples/custom-pass")
    (engine,) = json.loads(shell("optimize run examples/custom-pass/recipe.yaml --json"))["engines"]
    assert any(gate["name"] == "download_kb" and gate["passed"] for gate in engine["gates"])


def test_the_route_to_onnxruntime_gpu(shell):
    shell("pip install onnxruntime-gpu")
    assert GPU_RUNTIME in shell("optimize run recipes/digits.yaml", 3)
    # Without CUDA's libraries, which are gigabytes and which a host with no GPU cannot load.
    shell(GPU_RUNTIME.replace("[cuda,cudnn]", ""))
    assert json.loads(shell("optimize run recipes/digits.yaml --json --rerun build"))["status"] == "validated"
    assert "needs an NVIDIA GPU" in shell("CUDA_VISIBLE_DEVICES= optimize doctor --target onnxruntime-cuda", 3)
