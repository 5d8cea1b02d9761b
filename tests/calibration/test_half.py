import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibration import half
from calibration.graphs import precision
from calibration.graphs.session import Session
from calibration.rewrites import widen
from calibration.statistics.collect import collect
from optimizer.core.tensors.comparison import distance
from tests.support import graphs
from tests.support.models import overflowing, vectors


def converted(proto, feed, *, calibrated=True, **options):
    """The model in FP16, why each node that is not stayed FP32, and its error under real rounding."""
    model = graphs.loaded(proto)
    peaks = collect(model, half.needs(model), [feed]).peaks() if calibrated else None
    result, kept = half.convert(model, peaks=peaks, **options)
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    assert [(v.name, v.dtype) for v in result.graph.outputs] == [(v.name, v.dtype) for v in model.graph.outputs]
    rounded = Session(widen.widen(result, keep_rounding=True), optimize=False).run(feed)
    return result, kept, distance(Session(model).run(feed), rounded)


@pytest.mark.parametrize(("dtype", "limit"), [("fp16", 0.003), ("bf16", 0.03)])
def test_a_plain_network_needs_two_casts(dtype, limit):
    model, kept, error = converted(graphs.cnn(), graphs.images(8, 0), dtype=dtype)
    assert not kept
    assert sum(node.op_type == "Cast" for node in model.graph) == 2
    assert 0 < error < limit


def test_what_overflows_stays_fp32_and_says_why():
    _, kept, error = converted(overflowing(), vectors())
    assert "reaches" in kept["large"]
    assert error < 0.003
    assert converted(overflowing(), vectors(), calibrated=False)[2] == np.inf


def test_a_large_mask_constant_is_safe_without_statistics():
    model, _, error = converted(graphs.transformer(), graphs.tokens(8, 0), calibrated=False)
    assert set(precision.node_precisions(model).values()) == {"fp16"}
    assert error < 0.01


def test_a_decomposed_normalisation_is_safe_without_statistics():
    net = graphs.Net()
    x = net.op("Mul", net.linear(net.input("x", ["batch", 32]), 32, 32), 2000.0)
    power = net.op("ReduceMean", net.op("Pow", x, 2.0, name="square"), [-1])
    normed = net.op("Div", x, net.op("Sqrt", net.op("Add", power, 1e-6)))
    _, kept, error = converted(net.model(y=net.linear(normed, 32, 32)), vectors(), calibrated=False)
    assert "normalisation" in kept["square"]
    assert error < 0.003


def test_long_sums_and_resize_scales_stay_fp32():
    net = graphs.Net()
    image = net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 16)
    total = net.op("ReduceSum", net.op("Resize", image, "", [1.0, 1, 2, 2], name="resize"), [1, 2, 3], name="sum")
    model, kept, error = converted(net.model(y=total), graphs.images(2, 0), calibrated=False)
    assert "reduction" in kept["sum"]
    assert model.graph.node("resize").inputs[2].dtype == ir.DataType.FLOAT
    assert error < 0.01


def test_subgraphs_are_converted():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
    choice (float[N, 32] x, bool flag) => (float[N, 32] y) {
        y = If(flag) <then_branch = a () => (float[N, 32] p) { [inner] p = MatMul(x, w) },
                      else_branch = b () => (float[N, 32] q) { q = Neg(x) }> }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(vectors(32)["x"], "w"))
    result, _, error = converted(model, vectors() | {"flag": np.array(True)})
    assert precision.node_precisions(result) == {"inner": "fp16"}
    assert 0 < error < 0.003


@pytest.mark.parametrize("bias_scale", [0.25, 1e-8])
def test_the_tiny_scales_of_a_model_quantised_elsewhere_survive(bias_scale):
    proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 19]>
    quantised (float[8, 2] x) => (float[8, 2] y)
    <float[2, 2] w = {{1.0, 0.5, 1e-9, 0.0}}, float[2] s = {{0.01, 1e-11}}, int8[2] z = {{0, 0}},
     int32[2] b = {{{round(2 / bias_scale)}, 0}}, float t = {{{bias_scale:.1e}}}> {{
        q = QuantizeLinear <axis = 0> (w, s, z)
        [weights] d = DequantizeLinear <axis = 0> (q, s, z)
        [bias] c = DequantizeLinear(b, t)
        y = Gemm <transB = 1> (x, d, c)
    }}""")
    result, kept, error = converted(proto, {"x": vectors()["x"][:, :2]}, calibrated=False)
    assert next(node for node in result.graph if node.name == "weights").inputs[1].const_value.numpy().min() > 0
    assert ("bias" in kept) == (bias_scale < 1e-4)
    assert error < 0.003
