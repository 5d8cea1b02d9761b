"""A sample's result does not depend on the others in its batch."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import optimizer
from calibration.rewrites import fusable
from optimizer import GateError
from tests.support import graphs

OPEN = "parity: {metrics: {cosine: {min: 0}}}"


def two_layers(opset=18, *, centred=False):
    net = graphs.Net()
    x = net.input("x", ["batch", 64])
    x = net.op("Sub", x, net.op("ReduceMean", x, [0])) if centred else x
    return net.model(opset, y=net.linear(net.op("Relu", net.linear(x, 64, 256, "first")), 256, 10, "second"))


def rows(count, seed):
    random = np.random.default_rng(seed)
    return {"x": (random.normal(size=(count, 64)) * np.exp(random.normal(size=(count, 1)))).astype(np.float32)}


def beside_a_spike(run, x):
    return run(np.vstack([x, np.full_like(x[:1], 999)]))[:-1]


@pytest.mark.parametrize("opset", [13, 18])
def test_dynamic_int8_has_a_range_for_each_row(project, opset):
    manifest = project.use(two_layers(opset), rows, 256).run(
        "[calibrate, int8, build, inspect, parity: {metrics: {cosine: {min: 0.999}}}]"
    )
    assert project.step(manifest, "int8")["notes"]["dynamic"] == ["first", "second"]
    assert (manifest["engines"][0]["precision"], project.gates(manifest)["neighbour_error"]["value"]) == (
        {"int8": 1},
        0,
    )
    x = np.vstack([project.samples["x"][:6], np.zeros((1, 64), np.float32)])
    with optimizer.load(project.out) as engine:
        alone = np.vstack([engine.run({"x": row[None]})["y"] for row in x])
        np.testing.assert_allclose(beside_a_spike(lambda x: engine.run({"x": x})["y"], x), alone, atol=1e-5)


@pytest.mark.parametrize(("model", "samples"), [(two_layers, rows), (graphs.transformer, graphs.tokens)])
def test_one_range_over_a_batch_fails_whatever_the_metrics(project, monkeypatch, model, samples):
    def quantise(graph):
        onnx.save(model(), path := project.folder / "dynamic.onnx")
        quantize_dynamic(path, path, op_types_to_quantize=["MatMul"])
        return graphs.loaded(onnx.load(path))

    monkeypatch.setattr(fusable, "rewrite", quantise)
    passes = f"[simplify: {{tolerance: 1}}, build, {OPEN}]"
    project.use(model(), samples).fails(GateError, "when others share its batch", passes)


def test_a_model_that_mixes_its_samples_has_no_such_gate(project):
    project.use(two_layers(centred=True), rows)
    assert "neighbour_error" not in project.gates(project.run(f"[build, {OPEN}]"))


def test_a_model_that_came_with_one_range_over_a_batch_gets_items_alone(project):
    project.use(two_layers(), rows)
    quantize_dynamic(project.folder / "model.onnx", project.folder / "model.onnx")
    manifest = project.run("[build, package]", task="none")
    assert (
        "dynamic_batching"
        not in next((project.out / manifest["packages"][0]["path"]).glob("*/config.pbtxt")).read_text()
    )
    with optimizer.load(project.out) as engine:
        x = project.samples["x"][:3]
        assert beside_a_spike(engine.predict, x) == engine.predict(x)
