import onnx
import pytest

from calibration.graphs import graph
from optimizer import GateError, InputError
from tests.support import graphs
from tests.support.models import MODELS

WIDE = "parity: {may_lose: '*', metrics: {relative_error: {max: 2}}}"


def weights(project, manifest):
    model = onnx.load(project.out / manifest["engines"][0]["path"])
    return [onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer]


@pytest.mark.parametrize("how", ['pattern: "2:4"', "channels: 25%"])
@pytest.mark.parametrize("name", MODELS)
def test_solving_again_beats_magnitude(project, name, how):
    project.use(MODELS[name][0](), MODELS[name][1], 256)
    ours, magnitude = (
        project.run(f"[simplify, calibrate, prune: {{{how}, method: {method}}}, build, {WIDE}]")["engines"][0]
        for method in ("compensated", "magnitude")
    )
    assert ours["metrics"]["relative_error"] < 0.9 * magnitude["metrics"]["relative_error"]


def test_the_pattern_survives_int8_and_turns_sparse_kernels_on(project):
    passes = "[calibrate, prune: {pattern: 2:4}, int8: {check: false}, build: {validate: deferred, keep_onnx: true}]"
    manifest = project.run(passes, target="tensorrt-rtx")
    assert "--sparsity=enable" in project.step(manifest, "build")["notes"]["trtexec"]
    model = graph.load(next(project.out.rglob("parsed.onnx")))
    kernels = [v.const_value.numpy() for v in model.graph.initializers.values() if tuple(v.shape) == (32, 32, 3, 3)]
    assert len(kernels) == 2
    assert all((kernel.reshape(32, 8, 4, 9) != 0).sum(axis=2).max() == 2 for kernel in kernels)


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_channels_go_through_a_residual_and_speed_is_against_the_whole_model(project, target):
    whole = project.run("[build]", target=target)["engines"][0]
    manifest = project.run(
        f"[calibrate, prune: {{channels: 25%}}, build, {WIDE}, benchmark: {{seconds: 0.1}}]", target=target
    )
    assert manifest["engines"][0]["bytes"] < 0.7 * whole["bytes"]
    assert project.step(manifest, "baseline")["inputs"]["fp32"] != project.step(manifest, "build")["inputs"]["model"]
    if target == "onnxruntime-cpu":
        assert [array.shape for array in weights(project, manifest) if array.ndim == 4].count((24, 24, 3, 3)) == 2


def test_a_depthwise_pair_loses_its_channels_together(project):
    net = graphs.Net()
    wide = net.op("Relu", net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 64, 1))
    project.use(net.model(y=net.conv(net.op("Relu", net.conv(wide, 64, 64, group=64)), 64, 8, 1)), graphs.images)
    shapes = [
        array.shape for array in weights(project, project.run(f"[calibrate, prune: {{channels: 25%}}, build, {WIDE}]"))
    ]
    assert {(48, 3, 1, 1), (48, 1, 3, 3), (8, 48, 1, 1)} <= set(shapes)


def test_ruinous_pruning_fails_the_default_gates_and_a_budget_spares_layers(project):
    project.use(graphs.transformer(), graphs.tokens, 256)
    project.fails(GateError, "parity failed", "[calibrate, prune: {channels: 90%}, build]")
    whole = project.step(project.run(f"[calibrate, prune: {{pattern: 2:4}}, build, {WIDE}]"), "prune")["notes"]
    budget = "budget: {relative_error: {max: 0.15}}"
    manifest = project.run(f"[calibrate, prune: {{pattern: 2:4, {budget}}}, build, {WIDE}]")
    assert 0 < len(project.step(manifest, "prune")["notes"]["pruned"]) < len(whole["pruned"])
    assert manifest["engines"][0]["metrics"]["relative_error"] < 0.2


@pytest.mark.parametrize(
    ("passes", "message"),
    [("prune", "either"), ("prune: {pattern: 2:4, channels: 25%}", "either"), ("fp16, prune: {channels: 25%}", "undo")],
)
def test_what_cannot_be_done_is_refused(project, passes, message):
    project.fails(InputError, message, f"[calibrate, {passes}, build]")
