"""A backend is one module and one row."""

import shutil
import subprocess
import sys

from tests.support import graphs
from tests.support.project import ROOT

ROW = '"toy": Runtime(backend="optimizer.backends.toy:BACKEND", needs=(Tool("onnx"),)),'


def test_a_new_backend_builds_validates_and_packages(isolated):
    source = isolated.folder / "source"
    for package in ("optimizer", "calibration", "passes"):
        shutil.copytree(ROOT / package, source / package)
    shutil.copy(ROOT / "tests" / "support" / "toy_backend.py", source / "optimizer" / "backends" / "toy.py")
    rows = source / "optimizer" / "system" / "runtimes.py"
    rows.write_text(rows.read_text().replace("all_backends() = {", "all_backends() = {" + ROW))
    net = graphs.Net()
    isolated.use(net.model(y=net.op("Relu", net.input("x", ["batch", 3, 16, 16]))), graphs.images)

    def run(decimals):
        parity = "parity: {metrics: {max_abs_error: {max: 0.001}}}"
        isolated.write(f"[build: {{decimals: {decimals}}}, {parity}, package]", target="toy")
        return isolated.spawn(cwd=source, env=isolated.environment(source))

    done = run(5)
    assert done.returncode == 0, done.stderr
    manifest = isolated.manifest()
    (engine,) = manifest["engines"]
    assert (engine["backend"], engine["status"], engine["settings"]) == ("toy", "validated", {"decimals": 5})
    entry = isolated.out / manifest["packages"][0]["path"] / "recipe"
    assert (entry / "1" / "model.toy.onnx").exists()
    assert all(words in (entry / "config.pbtxt").read_text() for words in ('backend: "toy"', 'string_value: "5"'))
    # An installation without the backend can still check the files.
    assert isolated.main("verify", isolated.out)[0] == 0
    assert "max_abs_error is" in run(0).stderr


def test_describing_the_backends_imports_no_runtime():
    script = "import sys, passes.build; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "optimizer.backends.openvino" in imported
    heavy = {"onnx", "onnx_ir", "onnxruntime", "openvino", "ai_edge_litert", "polygraphy", "tensorrt", "tensorrt_rtx"}
    assert not heavy.intersection(imported)
