"""The product as a user gets it: from a wheel, in a clean environment, outside the checkout."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import optimizer
from optimizer.runtime.packages import GPU_RUNTIME
from tests.support import detector, server
from tests.support.environments import new_shell
from tests.support.keys import write_keys
from tests.support.project import ROOT

pytestmark = [pytest.mark.network, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with our wheel, the recipes and the examples."""
    home = tmp_path_factory.mktemp("user")
    for name in ("optimizer", "calibration", "passes", "recipes", "examples"):
        into = home / ("" if name in ("recipes", "examples") else "source") / name
        shutil.copytree(ROOT / name, into, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, home / "source")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--no-deps", "./source"], cwd=home, check=True)
    shutil.rmtree(home / "source")
    return home


@pytest.fixture(scope="module")
def shell(home):
    run = new_shell(home)
    run("pip install ./*.whl")
    return run


def bare_shell(home, release, *more):
    """An environment with nothing but optimize itself and what the release asks for."""
    run = new_shell(home, f"bare-{release.parent.name}-{release.name}")
    run(f"pip install --no-deps ./*.whl {' '.join(more)} && pip install -r {release / 'requirements.txt'}")
    assert not {"pydantic", "pyyaml", "rich"} & {
        row["name"].lower() for row in json.loads(run("pip list --format json"))
    }
    return run


def test_the_demo_runs_and_a_missing_extra_is_named(shell):
    assert json.loads(shell("optimize run recipes/digits.yaml --json"))["status"] == "validated"
    assert 'pip install ".[openvino]"' in shell("optimize run recipes/digits.yaml --target openvino", 3)


def test_a_third_partys_pass_is_found_through_its_entry_point(shell):
    assert "`size` is not a pass" in shell("optimize run examples/custom-pass/recipe.yaml", 2)
    shell("pip install ./examples/custom-pass")
    (engine,) = json.loads(shell("optimize run examples/custom-pass/recipe.yaml --json"))["engines"]
    assert any(gate["name"] == "download_kb" and gate["passed"] for gate in engine["gates"])


def test_an_encrypted_detector_predicts_with_its_requirements_alone(home, project):
    onnx.save(detector.detector(), project.folder / "model.onnx")
    detector.write_images(project)
    key, image = project.file("release.key", "5e" * 32), project.folder / "images" / "0.png"
    project.run("[build]", {"encrypt": key}, data={"validation": detector.IMAGES})
    found = bare_shell(home, project.out)(f"optimize predict {project.out} {image} --decrypt {key}")
    with optimizer.load(project.out, key=key) as engine:
        assert [json.loads(found)] == engine.predict([image]) != [[]]


def test_a_third_partys_task_gates_a_release_that_predicts_without_the_compiler(home, shell):
    run = "optimize run examples/custom-task/recipe.yaml --json"
    assert "`shortlist` is not a task" in shell(run, 2)
    shell("pip install ./examples/custom-task")
    (engine,) = json.loads(shell(run))["engines"]
    assert {"coverage", "list_overlap"} <= {gate["name"] for gate in engine["gates"] if gate["passed"]}
    assert "list_overlap" in shell("optimize schema")
    recipe = home / "examples" / "custom-task" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("build]", "build, parity: {metrics: {list_overlap: {min: 1}}}]"))
    assert "list_overlap is" in shell(run, 1)

    samples = np.load(home / "examples" / "digits" / "validation.npz")
    np.save(home / "digit.npy", samples["image"][0])
    bare = bare_shell(home, home / "out" / "shortlist", "./examples/custom-task")
    assert json.loads(bare("optimize predict out/shortlist digit.npy"))[0] == samples["label"][0]


def test_a_third_partys_backend_builds_an_engine_that_runs_without_the_compiler(home, shell):
    run = "optimize run examples/custom-backend/recipe.yaml --json"
    assert "`evaluator` is not a backend" in shell(run, 2)
    shell("pip install ./examples/custom-backend")
    (engine,) = json.loads(shell(run))["engines"]
    assert (engine["backend"], engine["status"], engine["settings"]) == ("evaluator", "validated", {"decimals": 5})
    assert "max_abs_error is" in shell(f"{run} --set decimals=0", 1)
    # An installation without the backend can still check the files.
    release = home / "out" / "evaluator"
    assert optimizer.verify(release)["status"] == "validated"
    with pytest.raises(optimizer.InputError, match="`evaluator`, is unknown"):
        optimizer.load(release)

    samples = np.load(home / "examples" / "digits" / "validation.npz")
    np.save(home / "digit.npy", samples["image"][0])
    found = bare_shell(home, release, "./examples/custom-backend")("optimize predict out/evaluator digit.npy")
    assert json.loads(found)[0]["label"] == str(samples["label"][0])


def test_the_route_to_onnxruntime_gpu(shell):
    shell("pip install onnxruntime-gpu")
    assert GPU_RUNTIME in shell("optimize run recipes/digits.yaml", 3)
    # Without CUDA's libraries, which are gigabytes and which a host with no GPU cannot load.
    shell(GPU_RUNTIME.replace("[cuda,cudnn]", ""))
    assert json.loads(shell("optimize run recipes/digits.yaml --json --rerun build"))["status"] == "validated"
    assert "needs an NVIDIA GPU" in shell("CUDA_VISIBLE_DEVICES= optimize doctor --target onnxruntime-cuda", 3)


def test_the_steps_of_the_servers_image_work_in_a_clean_environment(project):
    secrets, root = project.folder / "root/run/secrets", project.folder / "root"
    secrets.mkdir(parents=True)
    (secrets / "api-key").write_text("sesame")
    (secrets / "release-key").write_text("ab" * 32)
    private, public = write_keys(project, Ed25519PrivateKey.generate())
    keys = {"sign": private, "encrypt": secrets / "release-key"}
    release = server.embedder(project, passes="[build, parity, package: {format: oci}]", options=keys)
    (dockerfile,) = release.glob("oci/*/serve.Dockerfile")
    run, command, environment = new_shell(project.folder), [], {"PATH": str(project.folder / "venv/bin")}

    def inside(word):
        return f"{root}{word}" if word.startswith("/") else word

    for step, rest in re.findall(r"^([A-Z]+) (?:--chown=\w+ )?(.*)", dockerfile.read_text(), re.MULTILINE):
        if step == "COPY":
            *sources, destination = json.loads(rest)
            Path(inside(destination)).mkdir(parents=True, exist_ok=True)
            for path in (path for source in sources for path in release.glob(source)):
                (partial(shutil.copytree, dirs_exist_ok=True) if path.is_dir() else shutil.copy)(
                    path, inside(destination)
                )
        elif step == "RUN":
            run(shlex.join(map(inside, json.loads(rest))).removeprefix("python -m "))
        elif step == "ENV":
            environment[rest.partition("=")[0]] = inside(rest.partition("=")[2])
        elif step in ("ENTRYPOINT", "CMD"):
            command += map(inside, json.loads(rest))
    assert not {"pydantic", "onnx", "recipe-optimizer"} & {
        row["name"] for row in json.loads(run("pip list --format json"))
    }
    command += ["--host", "127.0.0.1", "--port", 0, "--key", public]
    with server.started(command, project.folder / "log", env=environment, cwd=root) as running:
        assert b"Try a model" in running.call("/").content
        checked = optimizer.verify(release, url=running.url, api_key="sesame", decrypt=secrets / "release-key")
        assert "made_up_results" in project.gates(checked)
