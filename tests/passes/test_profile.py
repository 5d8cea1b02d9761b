import json

import pytest

from optimizer import InputError
from tests.support.models import OPEN


@pytest.mark.parametrize("precision", ["", "calibrate, int8: {check: false}, "])
@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_each_layer_is_timed_under_its_onnx_name(project, target, precision):
    engine = project.run(f"[{precision}build, {OPEN}, profile: {{runs: 3}}]", target=target)["engines"][0]
    assert {"stem", "expand", "reduce"} <= {
        node for layer in engine["profile"] if layer["ms"] for node in layer["nodes"]
    }
    events = json.loads((project.out / engine["trace"]).read_text())["traceEvents"]
    assert sum(event["dur"] for event in events) == pytest.approx(
        1000 * sum(layer["ms"] for layer in engine["profile"])
    )
    assert engine["trace"] in (project.out / "report.html").read_text()
    assert project.main("verify", project.out)[0] == 0


def test_a_runtime_with_no_profiler_is_refused(project):
    project.fails(InputError, "does not tell", "[build, profile]", target="litert")
