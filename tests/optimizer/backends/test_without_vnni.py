"""INT8 engines on the kernels of x86 CPUs that have no VNNI, which add pairs of products in 16 bits."""

import os
import platform
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.models import OPEN
from tests.support.programs import tool

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="for x86")
# Each runtime has several kernels, and chooses by these: inputs of a group, groups, the kernel, and other attributes.
CONVS = {
    "depthwise": (1, 32, (3, 3), {}),
    "stem": (3, 1, (6, 6), {"strides": [2, 2]}),
    "four_channels": (4, 1, (5, 5), {"strides": [2, 2], "pads": [2] * 4}),
    "dilated": (12, 1, (3, 3), {"dilations": [2, 2]}),
    "odd": (17, 1, (3, 3), {}),
    "wide": (64, 1, (3, 3), {"pads": [1] * 4}),
    "pointwise": (116, 1, (1, 1), {}),
    "groups_of_odd_halves": (30, 32, (3, 3), {"pads": [2] * 4}),
    "odd_groups": (3, 4, (3, 3), {}),
    "groups": (8, 4, (3, 3), {}),
    "line": (20, 1, (5,), {}),
    "volume": (4, 1, (3, 3, 3), {}),
}
PRODUCTS = {"vector": (68,), "rows": (5, 1028), "halves": (7, 412), "odd_halves": (7, 410), "odd_rows": (5, 33)}
SHAPES = PRODUCTS | {name: (each * groups, *[8] * len(kernel)) for name, (each, groups, kernel, _) in CONVS.items()}
SATURATING = SHAPES.keys() - {"depthwise"}
RUN = """
import sys, numpy as np
engine, inputs, outputs = sys.argv[1:]
if engine.endswith(".xml"):
    import openvino
    compiled = openvino.compile_model(engine, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    run = lambda feed: {port.any_name: array for port, array in compiled(feed).items()}
else:
    import onnxruntime
    session = onnxruntime.InferenceSession(engine)
    run = lambda feed: dict(zip([output.name for output in session.get_outputs()], session.run(None, feed)))
one, rest = (run({n: a[rows] for n, a in np.load(inputs).items()}) for rows in (slice(1), slice(1, None)))
np.savez(outputs, **{name: np.concatenate([one[name], rest[name]]) for name in one})
"""


def signs(net, outputs, inputs, *kernel):
    """Weights of one size. In half of the outputs each two neighbours cancel, so they get all 8 bits."""
    weights = np.sign(net.normal(outputs, inputs, *kernel))
    weights[::2, 1::2] = -weights[::2, : inputs - 1 : 2]
    return weights


def layers():
    net, outputs = graphs.Net(), {}
    for name, shape in SHAPES.items():
        x = net.input(f"to_{name}", ["batch", *shape])
        if name in PRODUCTS:
            outputs[name] = net.op("MatMul", x, signs(net, 32, shape[-1]).T)
        else:
            inputs, groups, kernel, attributes = CONVS[name]
            outputs[name] = net.op("Conv", x, signs(net, 32, inputs, *kernel), group=groups, **attributes)
    return net.model(**outputs)


def extremes(count, seed):
    random = np.random.default_rng(seed)
    return {f"to_{name}": np.float32(random.random((count, *shape)) < 0.7) for name, shape in SHAPES.items()}


def build(project, target, options):
    lowering = f"int8: {{equalize: false, check: false, method: minmax, include: [Conv], {options}}}"
    # On a host without VNNI, 8 bits saturate in parity too, which would withhold the engine for its lost classes.
    gate = OPEN.replace("parity: {", "parity: {may_lose: '*', ") if options == "weight_bits: 8" else OPEN
    (engine,) = project.use(layers(), extremes).run(f"[calibrate, {lowering}, build, {gate}]", target=target)["engines"]
    assert engine["precision"] == {"int8": 1}
    return engine


def wrong_layers(project, target, options, wrapper=(), **variables):
    engine = build(project, target, options)
    inputs, outputs = project.folder / "inputs.npz", project.folder / "outputs.npz"
    np.savez(inputs, **{name: array[:4] for name, array in project.samples.items()})
    command = [*wrapper, sys.executable, "-c", RUN, project.out / engine["path"], inputs, outputs]
    subprocess.run(command, env=os.environ | variables, check=True)
    got = np.load(outputs)
    return {
        name
        for name, wanted in project.expected.items()
        if np.linalg.norm(got[name] - wanted[:4]) > 0.05 * np.linalg.norm(wanted[:4])
    }


@pytest.mark.parametrize("instructions", ["SSE41", "AVX2", "AVX512_CORE"])
def test_openvino_saturates_only_with_8_bits(project, instructions):
    assert not wrong_layers(project, "openvino", "", ONEDNN_MAX_CPU_ISA=instructions)
    assert wrong_layers(project, "openvino", "weight_bits: 8", ONEDNN_MAX_CPU_ISA=instructions) >= SATURATING


def test_onnxruntime_saturates_only_with_8_bits(project):
    # Valgrind's CPU has AVX2, and nothing later.
    older = [tool("valgrind"), "-q", "--tool=none"]
    assert not wrong_layers(project, "onnxruntime-cpu", "", older)
    assert wrong_layers(project, "onnxruntime-cpu", "weight_bits: 8", older) >= SATURATING


@pytest.mark.parametrize(("options", "largest"), [("", 127), ("weight_bits: 7", 64)])
def test_seven_bits_hold_for_every_weight_only_if_they_are_asked_for(project, options, largest):
    model = onnx.load(project.out / build(project, "onnxruntime-cpu", options)["path"])
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    assert max(abs(array.astype(int)).max() for array in arrays if array.dtype == np.int8) == largest
