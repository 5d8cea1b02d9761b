import numpy as np
import onnx
import pytest

from optimizer import GateError, InputError
from optimizer.tensors.comparison import Comparison
from tests.support import graphs


def test_metrics_match_their_definitions():
    wanted = np.array([[2.0, 1, 0], [0, 1, 2], [1, 2, 0], [3, 0, 0]])
    got = np.array([[2.0, 1, 0], [0, 2, 1], [1, 2, 0.5], [3, 0, 0]])
    found = Comparison([wanted[:3], wanted[3:]], [got[:3], got[3:]], [3, 1], [np.array([0, 2, 0]), np.array([0])])
    assert found.agreements.tolist() == [1, 0, 1, 1]
    assert found.hits(1).tolist() == [1, 0, 0, 1]
    assert found.hits(2).tolist() == [1, 1, 1, 1]
    assert found.largest_errors.tolist() == [0, 1, 0.5, 0]
    assert found.cosines[1] == pytest.approx(4 / 5)
    assert found.relative_error == pytest.approx(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def test_the_threshold_that_a_failure_suggests_passes(project):
    for metric, key in (("max_abs_error: {max: %s}", "max"), ("allclose: {rtol: 0, atol: %s}", "atol")):
        passes = "[fp16, build, parity: {metrics: {" + metric + "}}]"
        message = str(project.fails(GateError, "would have passed", passes % 0))
        assert project.run(passes % message.partition(f"`{key}: ")[2].partition("`")[0])["status"] == "validated"


def test_defaults_follow_the_engines_precision(project):
    assert project.gates(project.run("[build]"))["cosine"]["threshold"] == 0.99999
    assert project.gates(project.run("[fp16, build]"))["cosine"]["threshold"] == 0.999


def test_nan_fails_whatever_the_thresholds(project):
    net = graphs.Net()
    project.use(net.model(y=net.op("Sqrt", net.op("Flatten", net.input("x", ["batch", 3, 16, 16])))), graphs.images)
    project.fails(GateError, "NaN", "[build, parity: {metrics: {cosine: {min: -1}}}]")


def test_each_output_can_have_its_own_limit(project):
    net = graphs.Net()
    x = net.op("Flatten", net.input("x", ["batch", 3, 16, 16]))
    project.use(
        net.model(small=net.linear(x, 768, 8), large=net.op("Mul", net.linear(x, 768, 8), 1000.0)), graphs.images
    )
    limits = "[fp16, build, parity: {metrics: {max_abs_error: [{output: small, max: 0.1}, {output: %s, max: %s}]}}]"
    assert {"max_abs_error[small]", "max_abs_error[large]"} <= project.gates(
        project.run(limits % ("large", 100))
    ).keys()
    project.fails(GateError, r"max_abs_error\[large\]", limits % ("large", 0.1))
    project.fails(InputError, "Did you mean `large`", limits % ("lage", 1))


def test_the_reference_can_be_another_model_or_stored_outputs(project):
    np.savez(project.folder / "stored.npz", **project.expected)
    assert project.run("[build, parity: {reference: stored.npz}]")["status"] == "validated"
    other = graphs.cnn()
    weights = onnx.numpy_helper.to_array(other.graph.initializer[0])
    other.graph.initializer[0].raw_data = (-weights).tobytes()
    onnx.save(other, project.folder / "other.onnx")
    project.fails(GateError, "cosine", "[build, parity: {reference: other.onnx}]")


def test_gating_on_calibration_samples_and_on_random_data_is_said(project):
    passes = "[calibrate, fp16, build, parity: {data: calibration}]"
    assert any("64 of the samples" in caveat for caveat in project.run(passes)["engines"][0]["caveats"])
    manifest = project.run("[build]", data=None)
    assert manifest["data"]["validation"]["random"]
    assert "random data" in manifest["engines"][0]["caveats"][0]
    project.fails(
        InputError,
        "allow_random",
        "[calibrate, int8, build]",
        data="{calibration: {random: 8}, validation: {random: 8}}",
    )


def test_an_fp32_model_at_chance_draws_a_warning(project):
    np.savez(
        project.folder / "validation.npz",
        x=project.samples["x"].clip(0, 1) * 255,
        label=project.expected["y"].argmin(axis=1),
    )
    assert any("0 to 255" in caveat for caveat in project.run("[build]")["engines"][0]["caveats"])
