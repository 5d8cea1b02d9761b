import numpy as np
import pytest

from calibration import half
from calibration.graphs.session import Session
from calibration.quantize import int8
from calibration.statistics.collect import collect
from calibration.statistics.shapes import ShapePredictor
from tests.support import graphs
from tests.support.checks import assert_same_statistics
from tests.support.models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_statistics_counted_in_the_graph(name):
    make, samples = MODELS[name]
    model, batches = graphs.loaded(make()), graphs.batched(samples(37, 0))
    needs = int8.needs(model) | half.needs(model)
    assert_same_statistics(*(collect(model, needs, batches, in_graph=way) for way in (False, True)))


def test_values_that_are_not_finite_are_counted_in_the_graph_without_harm():
    model, feed = graphs.loaded(graphs.cnn()), graphs.images(4, 0)
    feed["x"][0, 0, 0, :3] = np.nan, np.inf, -np.inf
    statistics = collect(model, int8.needs(model), [feed], in_graph=True)
    assert statistics.peaks()["x"] == np.inf
    assert statistics.channels["x"].histogram.counts.sum() == feed["x"].size


def test_a_tensor_that_is_only_rearranged_has_its_sources_range():
    net = graphs.Net()
    turned = net.op("Transpose", net.op("Reshape", net.input("x", ["batch", 16]), [0, 4, 4]), perm=[0, 2, 1])
    model = graphs.loaded(net.model(y=net.op("Gather", turned, 0, axis=1)))
    x = np.arange(32, dtype=np.float32).reshape(2, 16)
    statistics = collect(model, half.needs(model), [{"x": x}])
    assert (statistics.ranges[turned], statistics.shapes[turned]) == ((0, 31), [2, 4, 4])
    assert statistics.ranges["y"] == (0, 28)


def collected_and_runs(model, batches, monkeypatch):
    runs, run = [], Session.run
    with monkeypatch.context() as patch:
        patch.setattr(Session, "run", lambda self, feed: runs.append(1) or run(self, feed))
        return collect(model, int8.needs(model), batches), len(runs)


def rows_then_product(rows):
    net = graphs.Net()
    kept = rows(net, net.input("x", ["batch", "tokens", 16]))
    return graphs.loaded(net.model(y=net.op("MatMul", kept, net.normal(16, 16))))


@pytest.mark.parametrize(
    ("rows", "lengths", "runs"),
    [
        (lambda net, x: net.op("Tanh", x), [5, 7, 9, 11, 6], 7),
        # Its size follows the input's up to 8, so a longer batch is predicted wrong.
        (lambda net, x: net.op("Slice", x, np.array([0]), np.array([8]), np.array([1])), [5, 7, 6, 11, 12], 10),
    ],
)
def test_a_batch_of_a_new_size_runs_once_if_its_shapes_can_be_predicted(rows, lengths, runs, monkeypatch):
    model, random = rows_then_product(rows), np.random.default_rng(0)
    batches = [{"x": random.standard_normal((2, length, 16), np.float32)} for length in lengths]
    predicted, count = collected_and_runs(model, batches, monkeypatch)
    monkeypatch.setattr(ShapePredictor, "predict", lambda self, feed: None)
    measured, every_twice = collected_and_runs(model, batches, monkeypatch)
    assert (count, every_twice) == (runs, 10)
    assert_same_statistics(predicted, measured)
