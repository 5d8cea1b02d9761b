import json
import tracemalloc
from dataclasses import replace

import graphs
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from calibration import graph, half, int8, precision
from calibration.collect import collect
from calibration.schemes import SCHEMES
from calibration.session import Session
from calibration.statistics import Statistics
from optimizer import GateError, InputError, metrics

MODELS = {
    "cnn": (graphs.cnn, graphs.images),
    "mobile": (graphs.mobile, graphs.images),
    "transformer": (graphs.transformer, graphs.tokens),
}
OPEN = "parity: {metrics: {cosine: {min: 0.9}}}"


class Bench:
    def __init__(self, model, samples):
        self.model, self.unseen = graphs.loaded(model), samples(64, 1)
        self.statistics = collect(
            self.model, int8.needs(self.model) | half.needs(self.model), graphs.batched(samples(128, 0))
        )
        self.expected = Session(self.model).run(self.unseen)

    def quantizer(self, scheme="cpu", **settings):
        return int8.Quantizer(self.model, self.statistics, SCHEMES[scheme], int8.Settings(**settings))

    def error(self, scheme="cpu", **settings):
        quantizer = self.quantizer(scheme, **settings)
        return metrics.distance(self.expected, quantizer.session(quantizer.chosen, "cpu").run(self.unseen))

    def typical_error(self, scheme, **settings):
        """The median sample's, which leaves out the few that lie beyond all that calibration saw."""
        quantizer = self.quantizer(scheme, **settings)
        got = quantizer.session(quantizer.chosen, "cpu").run(self.unseen)["y"]
        return np.median(np.linalg.norm(got - self.expected["y"], axis=1))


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
    assert metrics.distance(bench.expected, Session(bench.quantizer().model).run(bench.unseen)) < 1e-5
    assert bench.typical_error("tensorrt") < bench.typical_error("tensorrt", equalize=False) * 0.8


def test_compensated_rounding_and_bias_correction_each_help(benches):
    coarse = replace(SCHEMES["tensorrt"], weight_limit=7)
    bench, errors = benches["cnn"], []
    for settings in ({"compensate": False, "correct_bias": False}, {"compensate": False}, {}):
        quantizer = int8.Quantizer(bench.model, bench.statistics, coarse, int8.Settings(**settings))
        errors.append(metrics.distance(bench.expected, quantizer.session(quantizer.chosen, "cpu").run(bench.unseen)))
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


def test_cpu_weights_cannot_saturate_without_vnni(benches):
    quantizer = benches["mobile"].quantizer()
    arrays = [value.const_value.numpy() for value in quantizer.emit(quantizer.chosen).graph.initializers.values()]
    assert max(np.abs(array.astype(int)).max() for array in arrays if array.dtype == np.int8) == 64


def test_tensorrt_placement(benches):
    quantizer = benches["cnn"].quantizer("tensorrt")
    nodes = {node.name: node for node in quantizer.emit(quantizer.chosen).graph}
    assert [value.producer().op_type for value in nodes["residual"].inputs] == ["Conv", "DequantizeLinear"]
    assert nodes["reduce"].inputs[2].const_value.dtype == ir.DataType.FLOAT
    assert all(
        not graph.constant(node.inputs[2]).any() for node in nodes.values() if node.op_type == "DequantizeLinear"
    )
    assert "head" in quantizer.floating


@pytest.mark.parametrize("scheme", SCHEMES)
def test_masks_and_indices_are_never_quantised_and_attention_is_on_request(benches, scheme):
    quantizer = benches["transformer"].quantizer(scheme, include=("scores*", "mix*"))
    model = quantizer.finish(quantizer.chosen)[0]
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    scales = [graph.constant(node.inputs[1]) for node in model.graph if node.op_type == "QuantizeLinear"]
    assert max(scales) < 1
    assert precision.asked(model)["scores0"] == "int8"
    assert benches["transformer"].error(scheme, include=("scores*", "mix*")) < 0.12


@pytest.mark.parametrize(
    ("name", "mode"), [("cnn", "auto"), ("mobile", "auto"), ("transformer", "static"), ("transformer", "dynamic")]
)
def test_onnx_runtime_fuses_all_that_is_asked(project, name, mode):
    make, samples = MODELS[name]
    engine = project.use(make(), samples).run(f"[simplify, calibrate, int8: {{mode: {mode}}}, build, {OPEN}]")[
        "engines"
    ][0]
    assert all(layer["built"] == layer["asked"] for layer in engine["layers"])
    assert engine["precision"]["int8"] > 0.8


def test_a_transformer_of_fixed_shape_fuses_too(project):
    fix = "shapes: {fix: 'input_ids:8x12,attention_mask:8x12'}"
    engine = project.use(graphs.transformer(), graphs.tokens).run(f"[{fix}, simplify, calibrate, int8, build, {OPEN}]")[
        "engines"
    ][0]
    assert engine["precision"]["int8"] > 0.8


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
    again = int8.Quantizer(bench.model, Statistics.load(tmp_path / "statistics.npz"), SCHEMES["cpu"], int8.Settings())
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


def fragile():
    """One layer whose result is a small difference of large inputs, which no scaling can save."""
    net = graphs.Net()
    x = net.input("x", ["batch", 32])
    for index in range(3):
        x = net.op("Tanh", net.linear(x, 32, 32, f"before{index}"))
    noise = net.op("Mul", net.op("Sin", net.op("Mul", "x", 50.0)), 20.0)
    both = net.op("Concat", net.op("Add", x, noise), noise, axis=1)
    x = net.op("MatMul", both, np.concatenate([np.eye(32), -np.eye(32)]), name="fragile")
    return net.model(y=net.linear(net.op("Tanh", net.linear(x, 32, 256, "after")), 256, 10, "head"))


def vectors(count, seed):
    return {"x": np.random.default_rng(seed).standard_normal((count, 32)).astype(np.float32)}


def test_a_budget_spares_only_the_fragile_layer_and_then_holds_on_unseen_data(project):
    limit = "{relative_error: {max: 0.06}}"
    project.use(fragile(), vectors, 256).fails(
        GateError, "optimize diagnose", f"[calibrate, int8, build, parity: {{metrics: {limit}}}]"
    )
    layers = project.run(f"[calibrate, int8: {{budget: {limit}}}, build, parity: {{metrics: {limit}}}]")["engines"][0][
        "layers"
    ]
    assert [layer["name"] for layer in layers if layer["built"] != "int8"] == ["fragile"]


def test_a_budget_that_cannot_be_met_fails_with_the_best_reached(project):
    project.use(fragile(), vectors).fails(
        GateError,
        "cannot be met. The best reached",
        "[calibrate, int8: {budget: {relative_error: {max: 1e-9}}}, build]",
    )
    project.fails(
        InputError, "which a gate reads", "[calibrate, int8: {data: validation, budget: {cosine: {min: 0.9}}}, build]"
    )


def test_diagnose_names_the_layer_and_its_advice_works(project):
    code, output, _ = project.main(
        "diagnose", project.use(fragile(), vectors, 256).write("[calibrate, int8, build]").path
    )
    lines = output.split("\n")
    assert code == 0
    assert lines[next(i for i, line in enumerate(lines) if "Layer" in line) + 1].endswith("fragile")
    excluded = json.loads(output.partition("exclude: ")[2].partition("\n")[0])
    assert (
        project.run(
            f"[calibrate, int8: {{exclude: {excluded}}}, build, parity: {{metrics: {{relative_error: {{max: 0.06}}}}}}]"
        )["status"]
        == "validated"
    )


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_an_excluded_layer_between_quantised_ones_runs_in_float(project, target):
    engine = project.run(f"[calibrate, int8: {{exclude: expand}}, build, {OPEN}]", target=target)["engines"][0]
    built = {layer["name"]: layer["built"] for layer in engine["layers"]}
    assert (built["expand"], built["reduce"]) == ("fp32", "int8")


def test_a_quantised_model_keeps_its_scales(project):
    first = project.run(f"[calibrate, int8, build, {OPEN}]")
    project.file("quantised.onnx", (project.out / first["engines"][0]["path"]).read_bytes())
    manifest = project.run("[simplify, calibrate, int8, build]", model="quantised.onnx")
    assert manifest["engines"][0]["metrics"]["relative_error"] < 1e-6
    assert manifest["engines"][0]["precision"] == first["engines"][0]["precision"]
