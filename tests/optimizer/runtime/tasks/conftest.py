import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Each architecture that generates is exported once, into a cache that its tests share."""
    from tests.support import generative

    home = tmp_path_factory.mktemp("generative")
    return home, {name: generative.save(name, home / name) for name in generative.MODELS}


@pytest.fixture
def run(project, saved):
    from tests.support.generative import PLAIN, texts

    project.cache, data = saved[0] / "cache", {name: {"text": f"{name}.txt"} for name in ("calibration", "validation")}
    for seed, name in enumerate(data):
        project.file(f"{name}.txt", "\n".join(texts(32, seed)))
    return lambda name, passes=PLAIN, **recipe: project.run(
        passes, **{"model": str(saved[0] / name), "data": data} | recipe
    )
