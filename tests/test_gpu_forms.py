"""The forms that graphs take for a GPU compute the same as the plain ones, which a CPU can show."""

import graphs
import numpy as np
import onnx
import pytest
from test_int8 import MODELS, Bench

from calibration import graph, half, int8, one_token, rewrites, widen
from calibration.collect import collect
from calibration.session import Session
from optimizer import metrics
from optimizer.backends import ort_cuda_biases, ort_cuda_kernels, ort_fusion, ort_graph

TOKENS = graphs.tokens(4, 0)


def count(model, op_type):
    return sum(node.op_type == op_type for node in model.graph)


def distance(model, changed, feed=TOKENS):
    sessions = (Session(widen.widen(m, keep_rounding=False), simulate=True, optimize=False) for m in (model, changed))
    return metrics.distance(*(session.run(feed) for session in sessions))


def on_one_token(model):
    return [node.name for node in model.graph if node.op_type == "MatMul" and node.outputs[0].shape[1] == 1]


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("packed", "op_type", "replaced"),
    [(True, "Attention", ["query0", "key0", "value0"]), (False, "MultiHeadAttention", [])],
)
def test_fused_attention(packed, op_type, replaced, masked, narrow):
    model = graphs.loaded(graphs.transformer(masked=masked))
    fused, merged = ort_fusion.fuse(one_token.narrow(model) if narrow else model, packed=packed)
    assert (count(fused, op_type), count(fused, "SkipLayerNormalization")) == (2, 3)
    assert [*replaced, "scores0", "mix0"] in merged.values()
    assert distance(model, fused) < 1e-5


def bottlenecks():
    net = graphs.Net()
    x = net.op("Relu", net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 8))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
    for skipped in (True, False):
        inner = net.op("Relu", net.conv(net.op("Relu", net.conv(x, 8, 4, 1)), 4, 4))
        x = net.op("Relu", net.op("Add", net.conv(inner, 4, 8, 1), net.conv(x, 8, 8, 1) if skipped else x))
    return net.model(y=net.op("GlobalAveragePool", x))


def awkward_readers():
    """Each convolution is read by something that a bias may be wrongly carried through."""
    net = graphs.Net()
    x = net.input("x", ["batch", 3, 16, 16])
    first, narrow = net.op("Relu", net.conv(x, 3, 4)), net.conv(x, 3, 1)
    read = {
        "same": net.op("Conv", first, net.normal(4, 4, 3, 3), auto_pad="SAME_UPPER"),
        "valid": net.op("Conv", net.conv(x, 3, 4), net.normal(4, 4, 3, 3), dilations=[2, 2]),
        "grouped": net.conv(first, 4, 4, 1, group=2),
        "spread": net.op("Add", net.conv(x, 3, 4), narrow),
        "twice": net.op("Add", narrow, narrow),
        "shifted": net.op("Add", narrow, net.normal(16)),
        "placed": net.op("Add", narrow, net.normal(1, 1, 16, 16)),
        "averaged": net.op("AveragePool", narrow, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    }
    return net.model(**{name: net.op("Neg", value) for name, value in read.items()}, last=net.conv(narrow, 1, 2, 1))


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("make", [graphs.cnn, graphs.mobile, bottlenecks, awkward_readers])
def test_biases_taken_out_of_convolutions_change_no_output(make, carry):
    model = graphs.loaded(make())
    assert distance(model, ort_cuda_biases.apart(model, carry=carry)[0], graphs.images(3, 0)) < 1e-5


def test_biases_are_carried_in_fp16():
    model = half.convert(graphs.loaded(bottlenecks()))[0]
    carried = ort_cuda_biases.apart(model, carry=True)[0]
    assert count(carried, "Sub") == 3
    assert distance(model, carried, graphs.images(3, 0)) < 2e-3


def test_a_carried_bias_is_paid_before_it_dwarfs_the_values():
    net = graphs.Net()
    x = net.input("x", ["batch", 3, 16, 16])
    for _ in range(6):
        x = net.op("Relu", net.op("Conv", x, np.full((3, 3, 1, 1), -3.0), np.ones(3)))
    carried = ort_cuda_biases.apart(graphs.loaded(net.model(y=net.op("Neg", x))), carry=True)[0]
    assert max(np.abs(graph.constant(node.inputs[1])).max() for node in carried.graph if node.op_type == "Max") <= 2


@pytest.mark.parametrize(("carry", "payments"), [(False, 8), (True, 3)])
def test_biases_stay_apart_when_the_runtime_optimises_the_graph(tmp_path, carry, payments):
    graph.save(ort_cuda_biases.apart(graphs.loaded(bottlenecks()), carry=carry)[0], tmp_path / "apart.onnx")
    optimized, _ = ort_graph._optimized(tmp_path / "apart.onnx", tmp_path, None)
    assert [len(node.inputs) for node in optimized.graph if "Conv" in node.op_type] == [2] * 8
    assert count(optimized, "Sub") == payments


@pytest.mark.parametrize(("strides", "rewritten"), [([4, 2], True), ([2, 2], False)])
def test_patches_become_a_product_unless_they_overlap(strides, rewritten):
    net = graphs.Net()
    x = net.input("x", ["batch", 3, 16, 16])
    conv = net.op("Conv", x, net.normal(8, 3, 4, 2), net.normal(8), strides=strides, name="embed")
    tokens = net.op("Transpose", net.op("Reshape", conv, [0, 8, -1]), perm=[0, 2, 1])
    model = graphs.loaded(net.model(y=net.op("Relu", tokens)))
    result = ort_cuda_kernels.patches_as_product(model)
    assert bool(result) == rewritten
    if result:
        assert (count(result[0], "Conv"), list(result[1].values())) == (0, [["embed"]])
        assert distance(model, result[0], graphs.images(3, 0)) < 1e-5


@pytest.mark.parametrize("lowering", ["fp32", "fp16", "int8"])
def test_the_layers_after_the_last_attention_compute_one_token(lowering):
    model = graphs.loaded(graphs.transformer())
    if lowering == "int8":
        quantizer = Bench(graphs.transformer(), graphs.tokens).quantizer("tensorrt")
        model = quantizer.finish(quantizer.chosen)[0]
    model = half.convert(model)[0] if lowering == "fp16" else model
    narrow = one_token.narrow(model)
    assert on_one_token(narrow) == ["out1", "up1", "down1"]
    assert distance(model, narrow) < 1e-4


@pytest.mark.parametrize("token", [0, 3, -1])
def test_a_token_is_picked_no_earlier_than_where_others_are_read(token):
    net = graphs.Net()
    shared = net.linear(net.input("x", ["batch", 5, 8]), 8, 8, "shared")
    placed = net.op("Add", net.linear(shared, 8, 8, "own"), net.normal(1, 5, 8))
    model = graphs.loaded(net.model(y=net.op("Gather", placed, token, axis=1), z=net.op("Relu", shared)))
    narrow = one_token.narrow(model)
    assert on_one_token(narrow) == ["own"]
    assert distance(model, narrow, {"x": net.normal(3, 5, 8).astype("f")}) < 1e-6


def test_no_token_is_picked_before_a_layer_that_mixes_them():
    net = graphs.Net()
    mixed = net.op("Softmax", net.linear(net.input("x", ["batch", 5, 8]), 8, 8), axis=1)
    assert one_token.narrow(graphs.loaded(net.model(y=net.op("Gather", mixed, 0, axis=1)))) is None


@pytest.mark.parametrize(("start", "left"), [(0, 0), (-4, 1)])
def test_a_mask_that_is_indexed_in_order_is_read_whole(start, left):
    net = graphs.Net()
    places = [
        net.op("Unsqueeze", net.op("Expand", net.op("Unsqueeze", net.op("Range", *span, 1), axes), [4, 1, 1, 6]), [-1])
        for span, axes in (((start, start + 4), [1, 2, 3]), ((0, 6), [0, 1, 2]))
    ]
    proto = net.model(y=net.op("GatherND", net.input("x", [4, 6]), net.op("Concat", *places, axis=-1)))
    rewritten = rewrites.rewrite(graphs.loaded(proto))
    assert count(rewritten, "GatherND") == left
    assert distance(graphs.loaded(proto), rewritten, {"x": net.normal(4, 6).astype("f")}) == 0


def test_simplify_makes_no_operator_that_one_runtime_alone_has(project, monkeypatch):
    project.use(graphs.transformer(masked=False), graphs.tokens)
    for harmful, warned in ((None, False), (("fuse_matmul_add_bias_into_gemm_batched", "fuse_qkv"), True)):
        if harmful:
            monkeypatch.setattr("passes.simplify._HARMFUL", harmful)
        options = {"cache_dir": project.folder / f"cache-{warned}"}
        manifest = project.run("[simplify, build]", options)
        assert {node.domain for node in onnx.load(project.out / manifest["engines"][0]["path"]).graph.node} == {""}
        assert ("onnxsim made Attention" in str(manifest)) == warned


def assert_same_statistics(wanted, got):
    assert (got.channels.keys(), got.moments.keys()) == (wanted.channels.keys(), wanted.moments.keys())
    for tensor, channels in wanted.channels.items():
        other = got.channels[tensor]
        np.testing.assert_allclose(other.high, channels.high, rtol=1e-3, atol=1e-3)
        # Zero has a sign for NumPy alone, and a value at a bin's edge may fall either way.
        moved = np.abs(other.histogram.counts.astype(int) - channels.histogram.counts)[..., 1:].sum()
        assert other.histogram.top == channels.histogram.top
        assert moved < 2e-3 * channels.histogram.counts.sum() == 2e-3 * other.histogram.counts.sum()
    for key, moments in wanted.moments.items():
        other = got.moments[key]
        assert other.rows == moments.rows
        np.testing.assert_allclose(other.total, moments.total, atol=1e-3 * np.abs(moments.total).max())
        np.testing.assert_allclose(other.products, moments.products, atol=1e-3 * np.abs(moments.products).max())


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
