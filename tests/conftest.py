import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

import graphs
import numpy as np
import onnx
import pytest
import yaml

import optimizer
from calibration.session import Session
from optimizer import cli
from optimizer.pipeline import executor, worker

ROOT = Path(__file__).parents[1]
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not os.environ.get("OPTIMIZE_GPU_TARGET"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU: see tests/run_gpu.sh"))


class Project:
    """A folder with a model, its data and a recipe."""

    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.path, self.out, self.cache = folder / "recipe.yaml", folder / "out", folder / "cache"
        self.failed = folder / "out.failed"
        self.use(graphs.cnn(), graphs.images)

    def use(self, model, samples, count=64):
        """The validation labels are the model's own predictions."""
        onnx.save(model, self.folder / "model.onnx")
        self.samples = samples(count, 1)
        self.expected = Session(self.folder / "model.onnx").run(self.samples)
        labels = next(iter(self.expected.values())).reshape(count, -1).argmax(axis=1)
        np.savez(self.folder / "calibration.npz", **samples(count, 0))
        np.savez(self.folder / "validation.npz", **self.samples, label=labels)
        return self

    def file(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def write(self, passes=None, **top):
        data = {"calibration": {"npz": "calibration.npz"}, "validation": {"npz": "validation.npz", "label": "label"}}
        recipe = {"model": "model.onnx", "data": data} | {
            k: yaml.safe_load(v) if isinstance(v, str) else v for k, v in top.items()
        }
        recipe |= {"passes": yaml.safe_load(passes)} if passes else {}
        self.path.write_text(yaml.safe_dump({k: v for k, v in recipe.items() if v is not None}, sort_keys=False))
        return self

    def run(self, passes=None, options=None, **top):
        if passes or top or not self.path.exists():
            self.write(passes, **top)
        return optimizer.run(self.path, **{"out": self.out, "cache_dir": self.cache} | (options or {}))

    def fails(self, kind, pattern, passes=None, options=None, **top):
        with pytest.raises(kind, match=pattern) as raised:
            self.run(passes, options, **top)
        return raised.value

    def main(self, *words):
        """The command line in this process: exit code, standard output and standard error."""
        self._capsys.readouterr()
        code = cli.main(list(map(str, words)))
        return (code, *self._capsys.readouterr())

    def command(self, *more):
        words = [
            sys.executable,
            "-m",
            "optimizer",
            "run",
            self.path,
            "--out",
            self.out,
            "--cache-dir",
            self.cache,
            *more,
        ]
        return list(map(str, words))

    def spawn(self, *more, **options):
        return subprocess.run(self.command(*more), capture_output=True, text=True, timeout=300, check=False, **options)

    def plan(self):
        code, output, errors = self.main("plan", self.path, "--cache-dir", self.cache, "--json")
        assert code == 0, errors
        return {row["id"].partition("@")[0]: row for row in json.loads(output)["steps"]}

    def manifest(self):
        return json.loads((self.out / "manifest.json").read_text())

    @staticmethod
    def ran(manifest):
        return {step["id"].partition("@")[0] for step in manifest["steps"] if step["status"] == "ran"}

    @staticmethod
    def step(manifest, name):
        return next(step for step in manifest["steps"] if step["id"].partition("@")[0] == name)

    @staticmethod
    def gates(manifest, index=0):
        return {gate["name"]: gate for gate in manifest["engines"][index]["gates"]}


@pytest.fixture
def isolated(tmp_path, capsys, monkeypatch):
    """A project whose steps run in worker processes, as they do for users."""
    monkeypatch.delenv("OPTIMIZE_DEBUG", raising=False)
    monkeypatch.setenv("OPTIMIZE_CACHE_DIR", str(tmp_path / "cache"))
    return Project(tmp_path, capsys)


@pytest.fixture
def project(isolated, monkeypatch):
    """A project whose steps run in the test's own process, which spares each of them a second of imports."""

    def submit(self, job):
        job.log.touch()
        future = Future()
        future.set_result(worker.perform(pickle.loads(pickle.dumps(job))))
        return future

    monkeypatch.setattr(executor.LocalExecutor, "submit", submit)
    return isolated


def tool(name, *places):
    """A program that some tests need. `.ci/run` installs them all, and there a missing one fails."""
    folders = [str(Path(sys.prefix, place)) for place in places] + [os.environ["PATH"]]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(found)
    (pytest.fail if os.environ.get("OPTIMIZE_TEST_EVERYTHING") else pytest.skip)(f"{name} is not installed")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@contextmanager
def serving(command, log, **options):
    with log.open("ab") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, stdin=subprocess.DEVNULL, **options
        )
    try:
        yield process
    finally:
        executor.kill_tree(process.pid)
        process.wait()


@pytest.fixture(scope="session")
def shared():
    """Other people's models and data, which are not in the repository."""
    if not (folder := os.environ.get("OPTIMIZE_TEST_DATA")):
        pytest.skip("OPTIMIZE_TEST_DATA is not set")
    return Path(folder).absolute()
