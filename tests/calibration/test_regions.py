import pytest

from calibration.graphs.cost import measure_shapes
from calibration.search.regions import INPUT, Regions
from tests.support import graphs
from tests.support.models import Bench

LAYERS = ["a", "b", "c", "d"]
# The values that each layer hands the next.
SIZE = 8 * 16 * 16


def chain():
    net = graphs.Net()
    x = net.op("Tanh", net.input("x", ["batch", 8, 16, 16]), name="before")
    for name in LAYERS:
        x = net.op("Relu", net.conv(x, 8, 8, 1 if name == "d" else 3, name=name), name=f"after {name}")
    return net.model(y=x)


@pytest.fixture
def regions():
    model = graphs.loaded(chain())
    return Regions(model, LAYERS, measure_shapes(model, {"x": [1, 8, 16, 16]}))


def test_regions_of_the_same_operators_and_sizes_are_of_one_kind(regions):
    assert regions.kinds["a"] == regions.kinds["c"] != regions.kinds["d"]


def test_a_slow_region_stays_in_integers_while_converting_around_it_costs_more(regions):
    gains = {"a": 10, "b": -3, "c": 10, "d": 10}
    assert regions.fastest(LAYERS, gains, 1 / SIZE) == ["a", "c", "d"]
    assert regions.fastest(LAYERS, gains, 2 / SIZE) == LAYERS
    assert regions.border(["a", "c", "d"]) == 3 * SIZE


def test_a_gain_that_does_not_pay_for_its_conversions_is_not_taken(regions):
    gains = {"a": -9, "b": 3, "c": -9, "d": -9}
    assert regions.fastest(LAYERS, gains, 1 / SIZE) == ["b"]
    assert regions.fastest(LAYERS, gains, 2 / SIZE) == []


def test_a_region_that_must_stay_in_float_costs_its_neighbours_a_conversion(regions):
    assert regions.fastest(["a", "c", "d"], {"a": 1.5, "c": 5, "d": 5}, 1 / SIZE) == ["c", "d"]


def test_each_kernel_counts_for_the_region_that_needs_it():
    quantizer = Bench(chain(), lambda count, seed: graphs.images(count, seed, (8, 16, 16))).quantizer()
    regions, model = Regions(quantizer.model, LAYERS, quantizer.statistics.shapes), quantizer.emit(LAYERS)
    first = next(node.name for node in model.graph if node.op_type == "QuantizeLinear")
    kernels = [(["before"], 1), ([first], 2), ([], 4), (["after a", "b"], 8), (["after b"], 16), (["unknown"], 32)]
    assert regions.times(model, kernels) == {INPUT: 1, "a": 6, "b": 56, "c": 0, "d": 0}
