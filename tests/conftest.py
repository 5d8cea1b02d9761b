import os
import pickle
from concurrent.futures import Future
from pathlib import Path

import pytest

from optimizer.pipeline.execution import executor, worker
from tests.support.project import Project

os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not os.environ.get("OPTIMIZE_GPU_TARGET"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU: see tests/run_gpu.sh"))


@pytest.fixture
def isolated(tmp_path, capsys, monkeypatch):
    """A project whose steps run in worker processes, as they do for users."""
    monkeypatch.delenv("OPTIMIZE_DEBUG", raising=False)
    monkeypatch.setenv("OPTIMIZE_CACHE_DIR", str(tmp_path / "cache"))
    return Project(tmp_path, capsys)


@pytest.fixture
def project(isolated, monkeypatch):
    """A project whose steps run in the test's own process, which spares each of them a second of imports.

    Its tiny models are taken to gain from INT8, so that no outcome depends on the clock. `isolated` ones are timed.
    """
    from passes.autotune import Autotuner

    def submit(self, job):
        job.log.touch()
        future = Future()
        future.set_result(worker.perform(pickle.loads(pickle.dumps(job))))
        return future

    monkeypatch.setattr(executor.LocalExecutor, "submit", submit)
    monkeypatch.setattr(Autotuner, "slower_layers", lambda self: {})
    return isolated


@pytest.fixture(scope="session")
def shared():
    """Other people's models and data, which are not in the repository."""
    if not (folder := os.environ.get("OPTIMIZE_TEST_DATA")):
        pytest.skip("OPTIMIZE_TEST_DATA is not set")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Each architecture that generates is exported once, into a cache that its tests share."""
    from tests.support import generative

    home = tmp_path_factory.mktemp("generative")
    return home, {name: generative.save(name, home / name) for name in generative.MODELS}


@pytest.fixture
def run(project, saved):
    """Runs a recipe for one of those."""
    from tests.support.generative import PLAIN, texts

    project.cache, data = saved[0] / "cache", {name: {"text": f"{name}.txt"} for name in ("calibration", "validation")}
    for seed, name in enumerate(data):
        project.file(f"{name}.txt", "\n".join(texts(32, seed)))
    return lambda name, passes=PLAIN, **recipe: project.run(
        passes, **{"model": str(saved[0] / name), "data": data} | recipe
    )
