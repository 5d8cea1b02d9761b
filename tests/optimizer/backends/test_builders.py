import subprocess
import sys


def test_describing_the_backends_imports_no_runtime():
    script = "import sys, passes.build; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "optimizer.backends.openvino" in imported
    heavy = {"onnx", "onnx_ir", "onnxruntime", "openvino", "ai_edge_litert", "polygraphy", "tensorrt", "tensorrt_rtx"}
    assert not heavy.intersection(imported)
