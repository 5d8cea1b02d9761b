import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibration import GraphError
from calibration.graphs import graph, precision
from calibration.graphs.session import Session
from calibration.precisions import FP16, INT8, UINT8
from calibration.quantize import int8
from calibration.quantize.schemes import SCHEMES, Encoding, PerBlock, PerChannel, PerTensor
from calibration.statistics import Statistics
from calibration.statistics.collect import collect
from optimizer.core.tensors.comparison import distance
from tests.support import graphs
from tests.support.models import MODELS, Bench


@pytest.fixture(scope="module")
def benches():
    return {name: Bench(make(), samples) for name, (make, samples) in MODELS.items()}


@pytest.mark.parametrize("method", ["mse", "minmax", "percentile", "entropy"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", MODELS)
def test_every_method_and_scheme_stays_close_on_unseen_data(benches, name, scheme, method):
    assert 0 < benches[name].error(scheme, method=method) < 0.12


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_equalisation_keeps_the_float_outputs_and_cuts_the_error(benches, name):
    bench = benches[name]
    assert distance(bench.expected, Session(bench.quantizer().model).run(bench.unseen)) < 1e-5
    assert bench.typical_error("tensorrt") < bench.typical_error("tensorrt", equalize=False) * 0.8


def test_compensated_rounding_and_bias_correction_each_help(benches):
    coarse = replace(SCHEMES["tensorrt"], weights=Encoding(replace(INT8, largest=7), PerChannel()))
    bench, errors = benches["cnn"], []
    for settings in ({"compensate": False, "correct_bias": False}, {"compensate": False}, {}):
        quantizer = int8.Quantizer(bench.model, bench.statistics, coarse, int8.Int8Settings(**settings))
        errors.append(distance(bench.expected, quantizer.session(quantizer.chosen, "cpu").run(bench.unseen)))
    assert errors[0] > errors[1] > errors[2]


def test_channels_that_were_quiet_by_chance_are_not_clipped_later():
    def rare(count, seed):
        random = np.random.default_rng(seed)
        x = random.random((count, 256, 1, 1)) + 30 * random.random((count, 256, 1, 1)) * (
            random.random((count, 256, 1, 1)) < 0.01
        )
        return {"x": x.astype(np.float32)}

    net = graphs.Net()
    passed = net.op(
        "Relu", net.op("Conv", net.input("x", ["batch", 256, 1, 1]), np.eye(256)[..., None, None], name="copy")
    )
    assert Bench(net.model(y=net.conv(passed, 256, 32, 1)), rare).error("tensorrt", exclude=("copy",)) < 0.08


@pytest.mark.parametrize("compensate", [True, False])
@pytest.mark.parametrize("scheme", ["cpu", "openvino"])
@pytest.mark.parametrize("name", MODELS)
def test_no_two_cpu_weights_that_a_kernel_adds_can_saturate(benches, name, scheme, compensate):
    largest = 0
    for weights in benches[name].quantizer(scheme, compensate=compensate)._weights.values():
        integers = weights.integers.astype(int)
        largest = max(largest, abs(integers).max())
        pairs = 2 * integers if integers.shape[2] % 4 else integers[:, :, ::2] + integers[:, :, 1::2]
        assert 126 <= abs(pairs).max() <= 128
    assert 100 < largest <= 127


@pytest.mark.parametrize("name", ["cpu", "tensorrt"])
@pytest.mark.parametrize(("granularity", "shape"), [(PerTensor(), ()), (PerChannel(), (32,))])
def test_weights_get_the_schemes_granularity(benches, name, granularity, shape):
    bench = benches["cnn"]
    scheme = replace(SCHEMES[name], weights=replace(SCHEMES[name].weights, granularity=granularity))
    quantizer = int8.Quantizer(bench.model, bench.statistics, scheme, int8.Int8Settings())
    layer = next(node for node in quantizer.emit(quantizer.chosen).graph if node.name == "reduce")
    assert graph.constant(layer.inputs[1].producer().inputs[1]).shape == shape
    assert distance(bench.expected, quantizer.session(quantizer.chosen, "cpu").run(bench.unseen)) < 0.12


@pytest.mark.parametrize(
    ("kind", "encoding"),
    [
        ("weights", Encoding(INT8, PerBlock(32))),
        ("weights", Encoding(UINT8, PerChannel())),
        ("activations", Encoding(INT8, PerChannel())),
        ("activations", Encoding(FP16, PerTensor())),
        ("activations", Encoding(UINT8, PerTensor(), reduced_range=True)),
    ],
)
def test_an_encoding_that_cannot_be_written_is_refused(benches, kind, encoding):
    scheme = replace(SCHEMES["cpu"], **{kind: encoding})
    with pytest.raises(GraphError, match=f"{kind} cannot be"):
        int8.Quantizer(benches["cnn"].model, benches["cnn"].statistics, scheme, int8.Int8Settings())


def test_tensorrt_placement(benches):
    quantizer = benches["cnn"].quantizer("tensorrt")
    nodes = {node.name: node for node in quantizer.emit(quantizer.chosen).graph}
    assert [value.producer().op_type for value in nodes["residual"].inputs] == ["Conv", "DequantizeLinear"]
    assert nodes["reduce"].inputs[2].const_value.dtype == ir.DataType.FLOAT
    assert all(
        not graph.constant(node.inputs[2]).any() for node in nodes.values() if node.op_type == "DequantizeLinear"
    )
    assert "head" in quantizer.kept_in_float


@pytest.mark.parametrize("scheme", SCHEMES)
def test_masks_and_indices_are_never_quantised_and_attention_is_on_request(benches, scheme):
    quantizer = benches["transformer"].quantizer(scheme, include=("scores*", "mix*"))
    model = quantizer.finish(quantizer.chosen)[0]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    scales = [graph.constant(node.inputs[1]) for node in model.graph if node.op_type == "QuantizeLinear"]
    assert max(scales) < 1
    assert precision.node_precisions(model)["scores0"] == "int8"
    assert benches["transformer"].error(scheme, include=("scores*", "mix*")) < 0.12


def test_dynamic_quantisation_is_chosen_where_batches_differ_in_range():
    net = graphs.Net()
    model = net.model(y=net.linear(net.input("x", ["batch", 64]), 64, 64, "only"))

    def samples(spread):
        def make(count, seed):
            sizes = np.where(np.arange(count) < 8, spread, 1)[:, None]
            return {"x": (np.random.default_rng(seed).standard_normal((count, 64)) * sizes).astype(np.float32)}

        return make

    assert not Bench(model, samples(1)).quantizer().dynamic
    assert Bench(model, samples(50)).quantizer().dynamic == {"only"}


def test_statistics_survive_their_file(benches, tmp_path):
    bench = benches["cnn"]
    bench.statistics.save(tmp_path / "statistics.npz")
    again = int8.Quantizer(
        bench.model, Statistics.load(tmp_path / "statistics.npz"), SCHEMES["cpu"], int8.Int8Settings()
    )
    first = bench.quantizer()
    assert ir.to_proto(again.emit(again.chosen)) == ir.to_proto(first.emit(first.chosen))


def test_calibration_holds_no_samples(benches):
    model, peaks = benches["cnn"].model, []
    for count in (20, 200):
        tracemalloc.start()
        collect(model, int8.needs(model), (graphs.images(8, seed) for seed in range(count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
