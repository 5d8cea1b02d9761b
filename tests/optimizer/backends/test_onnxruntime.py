"""The forms that graphs take for a GPU compute the same as the plain ones, which a CPU can show."""

import numpy as np
import pytest

from calibration import half
from calibration.graphs import graph
from calibration.rewrites import one_token
from optimizer.backends.onnxruntime import cuda_biases, cuda_kernels, fusion, optimized_graph
from tests.support import graphs
from tests.support.checks import count, rewrite_error


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("packed", "op_type", "replaced"),
    [(True, "Attention", ["query0", "key0", "value0"]), (False, "MultiHeadAttention", [])],
)
def test_fused_attention(packed, op_type, replaced, masked, narrow):
    model = graphs.loaded(graphs.transformer(masked=masked))
    fused, merged = fusion.fuse(one_token.narrow(model) if narrow else model, packed=packed)
    assert (count(fused, op_type), count(fused, "SkipLayerNormalization")) == (2, 3)
    assert [*replaced, "scores0", "mix0"] in merged.values()
    assert rewrite_error(model, fused) < 1e-5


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
    assert rewrite_error(model, cuda_biases.split_conv_biases(model, carry=carry)[0], graphs.images(3, 0)) < 1e-5


def test_biases_are_carried_in_fp16():
    model = half.convert(graphs.loaded(bottlenecks()))[0]
    carried = cuda_biases.split_conv_biases(model, carry=True)[0]
    assert count(carried, "Sub") == 3
    assert rewrite_error(model, carried, graphs.images(3, 0)) < 2e-3


def test_a_carried_bias_is_paid_before_it_dwarfs_the_values():
    net = graphs.Net()
    x = net.input("x", ["batch", 3, 16, 16])
    for _ in range(6):
        x = net.op("Relu", net.op("Conv", x, np.full((3, 3, 1, 1), -3.0), np.ones(3)))
    carried = cuda_biases.split_conv_biases(graphs.loaded(net.model(y=net.op("Neg", x))), carry=True)[0]
    assert max(np.abs(graph.constant(node.inputs[1])).max() for node in carried.graph if node.op_type == "Max") <= 2


@pytest.mark.parametrize(("carry", "payments"), [(False, 8), (True, 3)])
def test_biases_stay_apart_when_the_runtime_optimises_the_graph(tmp_path, carry, payments):
    graph.save(cuda_biases.split_conv_biases(graphs.loaded(bottlenecks()), carry=carry)[0], tmp_path / "apart.onnx")
    optimized, _ = optimized_graph._optimized(tmp_path / "apart.onnx", tmp_path, None)
    assert [len(node.inputs) for node in optimized.graph if "Conv" in node.op_type] == [2] * 8
    assert count(optimized, "Sub") == payments


@pytest.mark.parametrize(("strides", "rewritten"), [([4, 2], True), ([2, 2], False)])
def test_patches_become_a_product_unless_they_overlap(strides, rewritten):
    net = graphs.Net()
    x = net.input("x", ["batch", 3, 16, 16])
    conv = net.op("Conv", x, net.normal(8, 3, 4, 2), net.normal(8), strides=strides, name="embed")
    tokens = net.op("Transpose", net.op("Reshape", conv, [0, 8, -1]), perm=[0, 2, 1])
    model = graphs.loaded(net.model(y=net.op("Relu", tokens)))
    result = cuda_kernels.patch_conv_to_matmul(model)
    assert bool(result) == rewritten
    if result:
        assert (count(result[0], "Conv"), list(result[1].values())) == (0, [["embed"]])
        assert rewrite_error(model, result[0], graphs.images(3, 0)) < 1e-5


@pytest.mark.parametrize(("lowering", "allowed"), [("fp16, ", 1), ("fp16: {exclude: [Conv]}, ", 0), ("", 0)])
def test_tf32_is_barred_only_where_a_layer_is_fp32(project, lowering, allowed):
    project.use(graphs.cnn(), graphs.images)
    manifest = project.run(f"[{lowering}build: {{validate: deferred}}]", target="onnxruntime-cuda")
    assert manifest["engines"][0]["settings"]["provider"]["use_tf32"] == allowed
