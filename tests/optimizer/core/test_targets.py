import json

import pytest

from optimizer.core.system import host, targets
from optimizer.runtime import packages
from optimizer.runtime.engines import cuda


@pytest.mark.parametrize(
    ("gpu", "cpu", "installed", "wanted"),
    [
        ("NVIDIA L4", "AMD", {"tensorrt", "polygraphy", "onnxruntime-gpu"}, "tensorrt"),
        ("NVIDIA L4", "AMD", {"tensorrt-rtx", "polygraphy", "onnxruntime-gpu"}, "onnxruntime-cuda"),
        ("NVIDIA L4", "AMD", {"openvino"}, "onnxruntime-cpu"),
        (None, "Intel Xeon", {"openvino"}, "openvino"),
        (None, "Intel Xeon", set(), "onnxruntime-cpu"),
    ],
)
def test_auto_follows_the_hardware_and_what_is_installed(monkeypatch, gpu, cpu, installed, wanted):
    monkeypatch.setattr(cuda, "gpus", lambda: (cuda.Gpu(gpu, "8.9", "13.0"),) if gpu else ())
    monkeypatch.setattr(host, "cpu", lambda: cpu)
    monkeypatch.setattr(packages, "installed", lambda name: "1" if name in installed else None)
    assert targets.automatic()[0] == wanted


def test_auto_says_why(project):
    code, output, errors = project.main(
        "run", project.write("[build]", target="auto").path, "--out", project.out, "--json"
    )
    (target,) = json.loads(output)["targets"]
    assert (code, f"auto chose {target['backend']}: {target['reason']}" in errors) == (0, True)
