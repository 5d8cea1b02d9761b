"""INT8 for what deployed models have and plain classifiers lack: gated activations, tables and shared weights."""

import numpy as np
import onnx
import pytest

from calibration import half
from calibration.graphs import embedding_tables, graph, precision
from calibration.graphs.activations import activation_of
from calibration.quantize import int8
from optimizer.core.tensors.comparison import distance
from tests.support import graphs
from tests.support.models import Bench

ACTIVATIONS = {
    "hard-swish": lambda net, x: net.op("HardSwish", x),
    "written hard-swish": lambda net, x: net.op("Mul", net.op("HardSigmoid", x, alpha=1 / 6), x),
    "silu": lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)),
    "gelu": lambda net, x: net.op(
        "Mul", net.op("Mul", x, net.op("Add", net.op("Erf", net.op("Div", x, 2**0.5)), 1.0)), 0.5
    ),
}


def separable(activation, uneven):
    """The channels into its depthwise convolution differ in size by a factor of `uneven`."""
    net, gains = graphs.Net(), np.geomspace(1, uneven, 32)
    x = ACTIVATIONS[activation](net, net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 32, gains=gains, name="first"))
    x = net.op("Conv", x, net.normal(32, 1, 3, 3, fan=9) / gains[:, None, None, None], group=32, name="depthwise")
    return net.model(y=net.conv(ACTIVATIONS[activation](net, x), 32, 32, 1, name="last"))


def stored_bytes(model):
    return sum(graph.weight_sizes(model).values())


@pytest.mark.parametrize("scheme", ["cpu", "openvino"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_uneven_channels_get_scales_of_their_own_through_any_activation(activation, scheme):
    bench = Bench(separable(activation, uneven=300), graphs.images)
    assert activation_of(next(node for node in bench.model.graph if node.name == "first").outputs[0])
    assert bench.error(scheme) < 0.05 < bench.error(scheme, equalize=False) / 2


@pytest.mark.parametrize("activation", ["hard-swish", "written hard-swish", "silu"])
def test_a_gate_between_integer_convolutions_is_in_integers_too(activation):
    bench = Bench(separable(activation, uneven=1), graphs.images)
    quantizer = bench.quantizer()
    products = [node for node in quantizer.emit(quantizer.chosen).graph if node.op_type == "Mul"]
    assert [[value.producer().op_type for value in node.inputs] for node in products] == [["DequantizeLinear"] * 2] * 2
    assert bench.error() < 0.05


def test_openvino_rounds_nothing_before_an_activation_or_the_output():
    quantizer = Bench(separable("silu", uneven=1), graphs.images).quantizer("openvino")
    rounded = [
        node.inputs[0].producer() for node in quantizer.emit(quantizer.chosen).graph if node.op_type == "QuantizeLinear"
    ]
    assert [node and node.op_type for node in rounded] == [None, "Mul", "Mul"]


def test_zeros_survive_rounding():
    net = graphs.Net()
    weights = net.normal(64, 64) * (np.arange(64)[:, None] % 4 < 2)
    mixing = net.normal(4, 64)
    model = net.model(y=net.op("MatMul", net.input("x", ["batch", 64]), weights))
    bench = Bench(
        model, lambda count, seed: {"x": (np.random.default_rng(seed).normal(size=(count, 4)) @ mixing).astype("f")}
    )
    quantizer = bench.quantizer("tensorrt", include=("MatMul",))
    (integers,) = (
        a for v in quantizer.emit(quantizer.chosen).graph.initializers.values() if (a := graph.constant(v)).ndim == 2
    )
    assert not integers[weights == 0].any()


def test_weights_that_layers_share_are_stored_once():
    net = graphs.Net()
    x, shared = net.input("x", ["batch", 4, 128]), net.constant(net.normal(128, 128, fan=128))
    for _ in range(6):
        x = net.op("Tanh", net.op("MatMul", x, shared))
    bench = Bench(
        net.model(y=x), lambda count, seed: {"x": np.random.default_rng(seed).normal(size=(count, 4, 128)).astype("f")}
    )
    quantizer = bench.quantizer()
    assert stored_bytes(quantizer.emit(quantizer.chosen)) < 0.35 * stored_bytes(bench.model)


def language_model():
    """Its head has a copy of the table, as exporters write it, and reads two channels that dwarf the others."""
    net = graphs.Net()
    table, offsets = net.normal(2000, 64), np.where(np.arange(64) % 32 == 0, 200.0, 0)
    table[:, ::32] = 0.5 + table[:, ::32] / 200
    x = net.linear(net.op("Gather", table, net.input("input_ids", ["batch", "sequence"], np.int64)), 64, 64)
    return net.model(y=net.op("MatMul", net.op("Add", net.op("Tanh", x), offsets), table.T, name="head"))


def test_calibration_does_not_take_a_tied_table_for_an_activation():
    tied = embedding_tables.tie(graphs.loaded(language_model()))
    rows, table = (value.name for value in tied.graph.node("head").inputs)
    needs = int8.needs(tied) | half.needs(tied)
    assert needs.histograms[rows] == -1
    assert table not in {*needs.histograms, *needs.ranges}


def test_nor_does_it_take_any_other_transposed_weight_for_one():
    net = graphs.Net()
    weight = net.op("Transpose", net.normal(8, 16))
    model = graphs.loaded(net.model(y=net.op("MatMul", net.input("x", ["batch", 16]), weight)))
    needs = int8.needs(model) | half.needs(model)
    assert {*needs.histograms, *needs.ranges} == {"x", "y"}


def test_a_tied_table_is_stored_once_in_8_bits_and_outliers_do_not_ruin_its_head():
    tied = embedding_tables.tie(graphs.loaded(language_model()))
    bench = Bench(graph.ir.to_proto(tied), graphs.tokens)
    quantizer = bench.quantizer()
    model = quantizer.emit(quantizer.chosen)
    assert stored_bytes(model) < 0.32 * stored_bytes(tied) < 0.17 * stored_bytes(graphs.loaded(language_model()))
    assert precision.node_precisions(model)["head"] == "int8"
    assert model.graph.initializers["head/outliers/weight"].dtype == graph.ir.DataType.FLOAT16
    got = quantizer.session(quantizer.chosen, "cpu").run(bench.unseen)
    assert distance({"y": bench.expected["y"] - 200}, {"y": got["y"] - 200}) < 0.04


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_an_engine_keeps_its_table_in_8_bits(project, target):
    project.use(language_model(), graphs.tokens)
    np.savez(project.folder / "validation.npz", **project.samples)
    data = {name: {"npz": f"{name}.npz"} for name in ("calibration", "validation")}
    engine = project.run("[simplify, calibrate, int8, build, inspect, parity]", data=data, target=target)["engines"][0]
    assert engine["bytes"] < 0.2 * onnx.load(project.folder / "model.onnx").ByteSize()
