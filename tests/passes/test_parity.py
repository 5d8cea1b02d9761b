import tracemalloc

import numpy as np
import onnx
import pytest

from calibration.graphs.session import Session
from optimizer import GateError, InputError
from optimizer.evaluation import corners, tolerances
from optimizer.evaluation.evaluation import Corner
from tests.support import graphs
from tests.support.judging import evaluated


def test_metrics_match_their_definitions():
    wanted = np.array([[2.0, 1, 0], [0, 1, 2], [1, 2, 0], [3, 0, 0]])
    got = np.array([[2.0, 1, 0], [0, 2, 1], [1, 2, 0.5], [3, 0, 0]])
    found = evaluated(wanted, got, [0, 2, 0, 0], size=3).comparisons["y"]
    assert found.agreements.tolist() == [1, 0, 1, 1]
    assert found.engine.top1.tolist() == [1, 0, 0, 1]
    assert found.engine.top5.tolist() == [1, 1, 1, 1]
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


def test_labels_that_cannot_show_chance_draw_a_warning(project):
    labels = project.expected["y"].argmax(axis=1)
    np.savez(
        project.folder / "validation.npz", **project.samples, label=np.full_like(labels, np.bincount(labels).argmin())
    )
    assert any("near chance" in caveat for caveat in project.run("[build]")["engines"][0]["caveats"])


def test_a_threshold_of_ones_own_can_stand_beside_the_other_defaults(project):
    found = project.gates(project.run("[fp16, build, parity: {keep_defaults: true, metrics: {cosine: {min: 0.5}}}]"))
    assert (found["cosine"]["threshold"], found["scaled_error"]["threshold"]) == (0.5, 0.1)


def test_few_samples_unused_labels_and_outliers_are_said(project):
    np.savez(project.folder / "validation.npz", x=project.samples["x"][:3], label=[0.5, 1.5, 2.5])
    caveats = project.run("[build]")["engines"][0]["caveats"]
    assert ["labels were not used" in caveats[0], "only 3 samples" in caveats[1]] == [True, True]
    samples = graphs.images(400, 1)
    np.savez(project.folder / "validation.npz", **samples)
    stored = Session(project.folder / "model.onnx").run(samples)["y"]
    stored[7] += stored.std(axis=0) * 0.07
    np.savez(project.folder / "stored.npz", y=stored)
    passes = "[build, parity: {reference: stored.npz, keep_defaults: true, metrics: {relative_error: {max: 0.1}}}]"
    (caveat,) = project.run(passes, data="{validation: {npz: validation.npz}}")["engines"][0]["caveats"]
    assert "1 of 400 samples are far more wrong in `y` than the rest: sample 7" in caveat


def test_the_closing_table_shows_what_was_gated(project):
    project.write("[fp16, build, parity: {metrics: {kl: {max: 1}, max_abs_error: {max: 0}}}]")
    row = project.main("run", project.path, "--out", project.out)[1]
    assert ("max_abs_error " in row, "kl " in row, "top-1" in row) == (True, True, False)


def test_a_random_operator_is_named_as_the_cause(project):
    net = graphs.Net()
    x = net.op("Flatten", net.input("x", ["batch", 3, 16, 16]))
    project.use(net.model(y=net.op("Add", x, net.op("RandomNormalLike", x, name="noise"))), graphs.images)
    message = str(
        project.fails(GateError, r"RandomNormalLike \(node noise\) makes .* differ from run to run", "[build]")
    )
    assert "would have passed" not in message
    assert "diagnose" not in message


def test_text_outputs_are_compared_and_replayed(project):
    net = graphs.Net()
    top = net.op("ArgMax", net.op("Flatten", net.input("x", ["batch", 3, 16, 16])), axis=1)
    onnx.save(net.model(y=net.op("Cast", top, to=onnx.TensorProto.STRING)), project.folder / "model.onnx")
    assert (
        project.gates(project.run("[simplify, build]", data="{validation: {npz: validation.npz}}"))["agreement"][
            "value"
        ]
        == 1
    )
    assert project.main("verify", project.out, "--run")[0] == 0


CACHED = """
import numpy as np
def load_data():
    random = np.random.default_rng(0)
    for new, past in [(12, 0), (1, 14), (1, 15), (9, 2), (1, 11)]:
        x, cache, mask = (random.standard_normal((2, n, 4), "f") for n in (new, past, new + past))
        yield {"x": x, "past": cache, "weights": mask}
"""


def test_where_inputs_depend_on_each_other_real_batches_stand_for_the_corners(project):
    net = graphs.Net()
    x, past, weights = (net.input(name, ["batch", f"{name}_length", 4]) for name in ("x", "past", "weights"))
    onnx.save(net.model(y=net.op("Mul", net.op("Concat", past, x, axis=1), weights)), project.folder / "model.onnx")
    project.file("load.py", CACHED)
    manifest = project.run("[shapes, build, benchmark: {seconds: 0.1}]", data="{validation: {loader: load.py}}")
    assert sum(name.startswith("corner") for name in project.gates(manifest)) == 3
    (untried,) = [caveat for caveat in manifest["engines"][0]["caveats"] if "ran in its place" in caveat]
    assert untried.startswith("the corner profile 0 max was not tried")


def test_an_output_that_is_wrong_only_at_a_corner_fails_beside_one_that_is_noisy_everywhere(project):
    def model(gain, noise):
        net = graphs.Net()
        x = net.op("Flatten", net.input("x", ["batch", 3, 16, 16]))
        alone = net.op("Cast", net.op("Equal", net.op("Shape", x, end=1), [1]), to=onnx.TensorProto.FLOAT)
        wrong = net.op("Add", net.op("Mul", x, net.op("Add", net.op("Mul", alone, gain), 1.0)), 1e4)
        return net.model(y=wrong, z=net.op("Mul", x, noise))

    onnx.save(model(0.0, 1.0), project.folder / "right.onnx")
    passes = "[shapes, build, parity: {reference: right.onnx, metrics: {cosine: {min: 0.9}}}]"
    error = project.use(model(-1.0, 2.5), graphs.images).fails(
        GateError, "at profile 0 min, `y` has a scaled error", passes
    )
    assert "the corners of `z` were only checked for NaN" in error.manifest["engines"][0]["caveats"][-1]


@pytest.mark.parametrize(("seen", "limit"), [(0, 0.2), (0.1, 0.3), (0.45, 0.5)])
def test_a_corners_limit_follows_the_real_samples_only_so_far(seen, limit):
    errors = {"relative": 0.6, "scaled": 0, "worst_relative": seen, "worst_scaled": 0}
    corner = Corner(label="min", output="y", misshapen=False, **errors)
    evaluation = evaluated(np.ones((1, 1)), np.ones((1, 1))).model_copy(update={"corners": [corner]})
    (gate,), _ = corners.judge(evaluation, tolerances.TOLERANCES["int8"], ["y"])
    assert (gate.passed, gate.threshold) == (False, pytest.approx(limit))


@pytest.mark.parametrize(
    "own", ["", "postprocess: 'own.py:same', metrics: {custom: {function: 'own.py:error', max: 1}}"]
)
def test_large_outputs_stream_and_are_stored_once(project, monkeypatch, own):
    monkeypatch.setattr("optimizer.evaluation.recording._KEPT_BYTES", 2**20)
    monkeypatch.setattr("optimizer.evaluation.functions._HELD_BYTES", 2**20)
    net, peaks = graphs.Net(), []
    onnx.save(net.model(y=net.conv(net.input("x", ["batch", 1, 32, 32]), 1, 64, 1)), project.folder / "model.onnx")
    project.file(
        "own.py", "def same(o):\n    return o\ndef error(o, r, _):\n    return (o['y'] - r['y']).max((1, 2, 3))\n"
    )
    for count in (8, 24, 240):
        np.savez(project.folder / "v.npz", **graphs.images(count, 0, (1, 32, 32)))
        tracemalloc.start()
        cache = project.folder / f"cache{count}"
        project.run(f"[build, parity: {{{own}}}]", {"cache_dir": cache}, data="{validation: {npz: v.npz}}")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.1 * peaks[1]
    assert sum(path.stat().st_size for path in cache.rglob("*") if path.is_file()) < 1.2 * 240 * 2**18
