"""Graphs of the kinds that bug reports against quantisers and FP16 converters show."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from calibration import half
from optimizer.runtime.errors import GateError, InputError
from tests.support import graphs
from tests.support.graphs import Net

INT8 = "[simplify, shapes, calibrate, int8, build, inspect]"


def run(project, model, samples, passes=INT8, **recipe):
    """The engine's entry in the manifest. `samples` gets a count and a generator."""
    onnx.save(model, project.folder / "model.onnx")
    for seed, name in enumerate(("calibration", "validation")):
        np.savez(project.folder / f"{name}.npz", **samples(48, np.random.default_rng(seed)))
    data = {name: {"npz": f"{name}.npz"} for name in ("calibration", "validation")}
    return project.run(passes, data=data, **recipe)["engines"][0]


def normal(*shape, dtype=np.float32):
    return lambda count, random: {"x": random.standard_normal((count, *shape)).astype(dtype)}


def test_an_fp16_model_is_widened_and_quantised(project):
    narrow = half.convert(graphs.loaded(graphs.cnn())).model
    assert run(project, graphs.ir.to_proto(narrow), normal(3, 16, 16))["precision"] == {"int8": 1}


def test_an_fp16_transpose_of_leading_axes_before_a_matmul_loads(project):
    net = Net()
    turned = net.op("Transpose", net.op("Tanh", net.input("x", [4, 6, 16])), perm=[1, 0, 2])
    model = net.model(y=net.op("Transpose", net.linear(turned, 16, 16), perm=[1, 0, 2]))
    assert run(project, model, normal(6, 16), "[fp16, build]")["asked"] == "fp16"


def test_a_constant_on_the_border_of_external_data_survives_a_change_of_opset(project):
    net = Net()
    model = net.model(17, y=net.linear(net.op("Relu", net.linear(net.input("x", ["n", 4, 256]), 256, 256)), 256, 256))
    passes = "[calibrate, int8, build: {validate: deferred}]"
    assert run(project, model, normal(4, 256), passes, target="tensorrt-rtx")["asked"] == "int8"


def test_an_output_that_a_later_layer_reads_too_is_computed_in_integers(project):
    net = Net()
    inner = net.op("MatMul", net.input("x", ["n", 6, 32]), net.normal(32, 32, fan=32))
    assert run(project, net.model(y=net.linear(inner, 32, 32), inner=inner), normal(6, 32))["precision"] == {"int8": 1}


def test_litert_flattens_integers(project):
    net = Net()
    flat = net.op("Flatten", net.op("Relu", net.conv(net.input("x", ["n", 3, 8, 8]), 3, 16)))
    assert run(project, net.model(y=net.linear(flat, 1024, 16)), normal(3, 8, 8), target="litert")["asked"] == "int8"


def test_openvino_gives_a_vector_for_a_vector(project):
    net = Net()
    model = net.model(y=net.linear(net.op("Relu", net.linear(net.input("x", [64]), 64, 64)), 64, 32))
    assert run(project, model, normal(64), target="openvino")["precision"] == {"int8": 1}


def test_nan_in_rows_that_a_mask_removes_is_passed_over(project):
    net = Net()
    x = net.input("x", ["n", 6, 32])
    real = net.op("Greater", net.op("Slice", x, [0], [1], [2]), -1.0)
    y = net.linear(net.op("Where", real, net.linear(x, 32, 32), np.nan), 32, 32)
    assert run(project, net.model(y=net.op("Where", real, y, 0.0)), normal(6, 32))["asked"] == "int8"


def test_calibration_passes_over_sequences(project):
    net = Net()
    parts = net.op("SplitToSequence", net.linear(net.input("x", ["n", 32]), 32, 32), axis=1)
    model = net.model(y=net.linear(net.op("ConcatFromSequence", parts, axis=1), 32, 32))
    assert run(project, model, normal(32))["precision"] == {"int8": 1}


def test_strings_are_inputs_like_any_other(project):
    net = Net()
    net.inputs.append(helper.make_tensor_value_info("city", TensorProto.STRING, ["n"]))
    same = net.op(
        "Unsqueeze", net.op("Cast", net.op("Equal", "city", np.array("a", object)), to=TensorProto.FLOAT), [1]
    )
    model = net.model(19, y=net.linear(net.op("Add", net.input("x", ["n", 32]), same), 32, 16))
    engine = run(project, model, lambda n, random: normal(32)(n, random) | {"city": random.choice(["a", "b"], n)})
    assert engine["precision"] == {"int8": 1}


def test_shares_of_a_stage_that_only_real_samples_reach_are_honest(project):
    net = Net()
    x = net.linear(net.input("x", [1, 16, 32]), 32, 32)
    positive = net.op("Less", net.op("Gather", net.op("Squeeze", "x", [0]), 0, axis=1), 0.5)
    model = net.model(y=net.linear(net.op("Compress", x, positive, axis=1), 32, 64))
    with pytest.raises(GateError, match=r"int8_share is 0\.[34]"):
        run(project, model, normal(16, 32), "[calibrate, int8, build, inspect: {min_share: {int8: 0.95}}]")


def test_angles_stay_in_fp32_up_to_their_sine():
    net = Net()
    positions = net.op("Cast", net.input("positions", ["n", 8, 1], np.int64), to=TensorProto.FLOAT)
    angles = net.op("MatMul", positions, np.geomspace(1, 1e-3, 16)[None], name="angles")
    kept = half.convert(graphs.loaded(net.model(y=net.linear(net.op("Sin", angles), 16, 16, "mix")))).kept
    assert ("angle of Sin" in kept["angles"], "mix" in kept) == (True, False)


def test_a_zipmap_is_refused_by_name(project):
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[0, 1])
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    output = helper.make_value_info("y", helper.make_sequence_type_proto(scores))
    made = helper.make_graph([node], "g", [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 2])], [output])
    with pytest.raises(InputError, match="zipmap=False"):
        run(project, helper.make_model(made), normal(2))
