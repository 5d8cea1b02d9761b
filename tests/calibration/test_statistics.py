import numpy as np
import pytest

from calibration import half
from calibration.quantize import int8
from calibration.statistics.collect import collect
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
