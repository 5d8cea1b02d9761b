from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import optimizer
from calibration.graphs.session import Session
from optimizer import InputError
from optimizer.core.tensors.comparison import distance
from tests.support import graphs
from tests.support.models import MODELS, OPEN

CASES = [("openvino", name) for name in MODELS] + [("litert", "cnn"), ("litert", "mobile")]


@pytest.mark.parametrize(("target", "name"), CASES)
def test_each_precision_is_built_as_asked_and_validates(project, target, name):
    make, samples = MODELS[name]
    fixed = "shapes: {fix: 'x:8x3x16x16'}" if (target, name) == ("litert", "mobile") else "shapes"
    passes = f"""[simplify, {fixed}, calibrate, build: {{id: fp32}}, inspect, fp16, build: {{id: half}}, inspect,
                  int8: {{needs: calibrate}}, build: {{id: small}}, inspect, {OPEN}, benchmark: {{seconds: 0.1}}]"""
    full, half, small = project.use(make(), samples).run(passes, target=target)["engines"]
    assert full["precision"] == {"fp32": 1}
    assert half["bytes"] < full["bytes"]
    assert "emulated" in half["caveats"][0]
    assert small["precision"]["int8"] > 0.75
    assert small["metrics"]["relative_error"] < 0.1
    with optimizer.load(project.out, "fp32") as engine:
        feed, wanted = ({n: a[:8] for n, a in arrays.items()} for arrays in (project.samples, project.expected))
        assert distance(wanted, engine.run(feed)) < 1e-4


def test_the_runtimes_load_the_engines_by_themselves_and_another_cache_gives_the_same_bytes(project):
    import openvino
    from ai_edge_litert.interpreter import Interpreter

    project.write(f"[calibrate, int8, build: {{hint: throughput}}, {OPEN}]", target="[openvino, litert]")
    again, manifest = project.run(options={"cache_dir": project.folder / "other"}), project.run()
    assert [engine["files"] for engine in again["engines"]] == [engine["files"] for engine in manifest["engines"]]
    ir, flat = (project.out / engine["path"] for engine in manifest["engines"])
    assert manifest["engines"][0]["settings"]["config"]["PERFORMANCE_HINT"] == "THROUGHPUT"
    for run in (
        lambda feed: openvino.compile_model(ir, "CPU")(feed),
        lambda feed: Interpreter(str(flat)).get_signature_runner()(**feed),
    ):
        assert distance(project.expected, {"y": run(project.samples)["y"]}) < 0.1


def test_litert_converts_the_other_operators_of_image_models(project):
    net = graphs.Net()
    x = net.op("Pad", net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 8), [0, 0, 1, 0, 0, 0, 1, 2])
    x = net.op("BatchNormalization", x, *(np.abs(net.normal(8)) + 0.5 for _ in range(4)))
    x = net.op("MaxPool", net.op("PRelu", x, net.normal(8, 1, 1)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = net.op("Mul", net.conv(x, 8, 8, group=2), net.op("HardSigmoid", net.op("GlobalAveragePool", x)))
    x = net.op("Resize", net.op("Clip", net.op("LeakyRelu", x), -1.0, 2.0), "", [1.0, 1, 2, 2], mode="linear")
    x = net.op("Resize", x, "", [1.0, 1, 2, 2], coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    x = net.op("Softmax", net.op("AveragePool", net.op("Sub", 1.0, x), kernel_shape=[4, 4], strides=[4, 4]), axis=1)
    rows = net.op("Transpose", net.op("Reshape", x, [0, 8, 81]), perm=[0, 2, 1])
    model = net.model(y=net.op("Tanh", net.linear(rows, 8, 4)), z=net.op("ReduceMean", x, [2, 3], keepdims=0))
    assert (
        project.use(model, graphs.images).run("[build]", target="litert", data=None)["engines"][0]["metrics"][
            "relative_error"
        ]
        < 1e-4
    )


def test_litert_resizes_from_the_pixels_that_onnx_names_or_refuses(project):
    def resizing(*ways):
        net = graphs.Net()
        x = net.input("x", ["batch", 3, 16, 16])
        for scale, placing, rounding in ways:
            how = {"mode": "linear"} if rounding == "linear" else {"nearest_mode": rounding}
            x = net.op("Resize", x, "", [1.0, 1, scale, scale], coordinate_transformation_mode=placing, **how)
        return project.use(net.model(y=x), graphs.images)

    ways = [(0.5, "half_pixel", "round_prefer_floor"), (1.5, "align_corners", "linear"), (0.5, "half_pixel", "ceil")]
    (engine,) = resizing(*ways).run("[build]", target="litert", data=None)["engines"]
    assert engine["metrics"]["relative_error"] < 1e-5
    resizing((2, "asymmetric", "ceil")).fails(InputError, "Resize by asymmetric and ceil", "[build]", target="litert")


def test_what_a_converter_lacks_is_refused_by_name(project):
    project.use(graphs.transformer(), graphs.tokens).fails(
        InputError, "(?s)Gather, at .*LayerNormalization, at", "[build]", target="litert"
    )
    project.use(graphs.mobile(), graphs.images).fails(
        InputError, "ConvTranspose with a dynamic size.*at up", "[build]", target="litert"
    )
    net = graphs.Net()
    model = net.model(y=net.op("Det", net.input("x", ["batch", 3, 16, 16])))
    onnx.save(model, project.folder / "model.onnx")
    project.fails(InputError, "Det", "[build]", target="openvino", data=None)


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino", "litert"])
def test_threads_share_an_engine(project, target):
    project.run("[build]", target=target)
    with optimizer.load(project.out) as engine, ThreadPoolExecutor(8) as pool:
        got = pool.map(lambda row: engine.run({"x": project.samples["x"][row : row + 1]})["y"], range(64))
        np.testing.assert_allclose(np.concatenate(list(got)), project.expected["y"], atol=1e-3)


@pytest.mark.parametrize("sides", [(16, 16), ("height", "width")])
def test_convolutions_of_a_single_point_are_right_for_one_sample_on_openvino(project, sides):
    """Only a CPU with AVX-512 gets the kernel that is wrong there, so the poolings that avoid it are counted too."""
    net, gains = graphs.Net(), np.geomspace(1, 100, 32)
    x = net.op("GlobalAveragePool", net.op("Relu", net.conv(net.input("x", ["batch", 3, *sides]), 3, 32)))
    x = net.op("HardSwish", net.conv(x, 32, 32, 1, gains=gains))
    x = net.op("PRelu", net.conv(x, 32, 32, 1, reads=1 / gains), net.normal(32, 1, 1))
    project.use(net.model(y=net.conv(x, 32, 32, 1)), graphs.images)
    (built,) = project.run(f"[calibrate, int8: {{check: false}}, build, {OPEN}]", target="openvino")["engines"]
    with optimizer.load(project.out) as engine:
        for size in (1, 8):
            got = engine.run({"x": project.samples["x"][:size]})
            assert distance({"y": project.expected["y"][:size]}, got) < 0.1
    assert (project.out / built["path"]).read_text().count('type="MaxPool"') == 2


def test_an_input_that_shrinks_to_a_single_point_is_right_on_openvino(project):
    net, gains = graphs.Net(), np.geomspace(1, 100, 32)
    x = net.op("Relu", net.conv(net.input("x", ["batch", 3, "height", "width"]), 3, 32))
    x = net.op("HardSwish", net.conv(net.op("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4]), 32, 32, 1, gains=gains))
    x = net.op("PRelu", net.conv(x, 32, 32, 1, reads=1 / gains), net.normal(32, 1, 1))
    project.use(net.model(y=net.conv(x, 32, 32, 1)), graphs.images)
    project.run(f"[calibrate, int8: {{check: false}}, build, {OPEN}]", target="openvino")
    reference = Session(project.folder / "model.onnx")
    with optimizer.load(project.out) as engine:
        for size, height, width in ((8, 4, 4), (1, 16, 16), (1, 4, 8), (1, 8, 4), (1, 4, 4), (1, 7, 5), (2, 4, 4)):
            feed = {"x": project.samples["x"][:size, :, :height, :width]}
            assert distance(reference.run(feed), engine.run(feed)) < 0.1, (size, height, width)


@pytest.mark.parametrize("sides", [(16, 16), ("height", "width")])
def test_transposed_convolutions_are_int8_on_openvino_where_it_has_a_right_kernel(project, sides):
    net = graphs.Net()
    signed = net.conv(net.input("x", ["batch", 3, *sides]), 3, 32)
    positive = net.op("Relu", signed)

    def up(name, x=positive, size=2, bias=(), **attributes):
        weights = net.normal(32, 8, size, size, fan=32)
        return net.op("ConvTranspose", x, weights, *bias, strides=[2, 2], name=name, **attributes)

    moments = net.normal(8), net.normal(8), net.normal(8), np.ones(8)
    branches = {
        "plain": up("plain"),
        "overlapping": up("overlapping", size=3, bias=[net.normal(8)], pads=[1] * 4, output_padding=[1, 1]),
        "normalised": net.op("BatchNormalization", up("normalised"), *moments),
        "signed": up("signed", signed),
        "gaps": up("gaps", size=1, bias=[net.normal(8)]),
        "margin": up("margin", bias=[net.normal(8)], output_padding=[1, 1]),
    }
    outputs = {f"{name}_y": net.conv(net.op("Relu", y), 8, 8, 1) for name, y in branches.items()}
    passes = f"[calibrate, int8: {{check: false}}, build, inspect, {OPEN}]"
    (built,) = project.use(net.model(**outputs), graphs.images).run(passes, target="openvino")["engines"]
    layers = {layer["name"]: layer["built"] for layer in built["layers"]}
    assert [layers[name] for name in branches] == ["int8"] * 3 + ["fp32"] * 3
    with optimizer.load(project.out) as engine:
        for size in (1, 8):
            got = engine.run({"x": project.samples["x"][:size]})
            assert all(distance({name: project.expected[name][:size]}, {name: got[name]}) < 0.05 for name in outputs)


def test_a_head_that_is_decoded_on_whole_rows_is_right_on_openvino(project):
    """The root of the other columns is NaN, and must not reach the result."""

    def rows(count, seed):
        values = np.random.default_rng(seed).standard_normal((count, 6, 12), np.float32)
        values[..., :2] = np.exp(values[..., :2])
        return {"x": values}

    (built,) = project.use(graphs.split_head((64, 6, 12)), rows).run("[build, parity]", target="openvino")["engines"]
    assert built["metrics"]["relative_error"] < 1e-6
    assert "Split" not in (project.out / built["path"]).read_text()


def test_a_depthwise_network_runs_in_int8_at_every_batch_size_on_openvino(project):
    """With AMX it gets the kernel for which each shape is compiled."""
    net = graphs.Net()
    x = net.op("HardSwish", net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 8))
    for inputs, outputs in ((8, 8), (8, 16), (16, 16), (16, 32)):
        x = net.op("HardSwish", net.conv(x, inputs, inputs, group=inputs))
        x = net.op("HardSwish", net.conv(x, inputs, outputs, 1))
    project.use(net.model(y=x), graphs.images)
    project.run(f"[calibrate, int8: {{check: false}}, build, {OPEN}, profile: {{runs: 1}}]", target="openvino")
    with optimizer.load(project.out) as engine:
        for size in (1, 8, 3, 1):
            got = engine.run({"x": project.samples["x"][:size]})
            assert distance({"y": project.expected["y"][:size]}, got) < 0.25
