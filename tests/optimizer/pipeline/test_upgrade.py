"""What a cache keeps, and what it must not, when optimize's own code changes."""

import json
import os
import shutil

import numpy as np
import pytest

from calibration.statistics import Statistics
from optimizer import api
from passes import calibrate
from tests.support import graphs
from tests.support.checks import assert_same_statistics
from tests.support.project import ROOT

STORED = ROOT / "tests" / "data" / "statistics"


def test_new_code_measures_again_and_keeps_the_statistics_unless_it_decodes(isolated, tmp_path_factory):
    isolated.run("[calibrate, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]")
    source = tmp_path_factory.mktemp("source")
    for name in ("optimizer", "calibration", "passes"):
        shutil.copytree(ROOT / name, source / name)

    def ran():
        done = isolated.spawn("--json", cwd=source, env=os.environ | {"PYTHONPATH": str(source)})
        assert done.returncode == 0, done.stderr
        return isolated.ran(json.loads(done.stdout))

    assert not ran()
    for module, more in (
        ("calibration/quantize/scales.py", set()),
        ("optimizer/evaluation/intervals.py", set()),
        ("passes/calibrate.py", set()),
        ("optimizer/data/npz.py", {"calibrate"}),
    ):
        with (source / module).open("a") as file:
            file.write("CHANGED = True\n")
        assert ran() == {"export", "task", "fidelity", "reference", "int8", "build", "parity"} | more, module


def convolutions():
    net = graphs.Net()
    x = net.op("Relu", net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 16))
    x = net.op("Add", net.conv(net.op("Relu", net.conv(x, 16, 16, group=16)), 16, 16, 1), x)
    return net.model(y=net.op("GlobalAveragePool", x))


# Small, because their statistics are stored here.
MODELS = {
    "convolutions": (convolutions, graphs.images),
    "transformer": (lambda: graphs.transformer(width=16, blocks=1), graphs.tokens),
}


@pytest.mark.parametrize("name", MODELS)
def test_stored_statistics_are_what_calibrate_still_gives(project, name):
    """If this fails, caches hold statistics that are out of date. Raise the pass's `version`, and store new ones."""
    make, samples = MODELS[name]
    project.use(make(), samples).run("[calibrate, build]")
    (path,) = project.cache.glob(f"objects/*/{api.STATISTICS}")
    assert_same_statistics(Statistics.load(STORED / f"{name}-{calibrate.PASS.version}.npz"), Statistics.load(path))


def test_whole_blocks_of_format_1_are_saved_as_triangles_and_lose_nothing(tmp_path):
    path = STORED / "convolutions-1.npz"
    before = Statistics.load(path)
    before.save(tmp_path / "again.npz")
    after = Statistics.load(tmp_path / "again.npz")
    assert "products0" in np.load(path)
    assert "products0" not in np.load(tmp_path / "again.npz")
    for key, moments in before.moments.items():
        np.testing.assert_array_equal(after.moments[key].products, moments.products)
