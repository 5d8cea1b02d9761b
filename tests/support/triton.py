"""A real Triton server on loopback. It lacks NVIDIA's backends, so one in Python stands in for each."""

import os
import shutil
import socket
import sys
from contextlib import contextmanager, suppress

import tritonclient.grpc as triton

from tests.support.programs import free_ports, serving, tool, wait_for
from tests.support.project import ROOT


def listens(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def server(folder, repositories, http_port=None):
    """Yields a client for gRPC, once every model has loaded."""
    home = tool("triton-python", "triton/bin").parents[1]
    site = next(home.glob("lib/python*/site-packages"))
    root, backends, log = site / "pytriton" / "tritonserver", folder / "backends", folder / "triton.log"
    shutil.copytree(root / "backends" / "python", backends / "python")
    shutil.copy(next(root.glob("python_backend_stubs/%d.%d/*" % sys.version_info[:2])), backends / "python")  # noqa: UP031
    for name in ("onnxruntime", "openvino", "tensorrt", "armnn_tflite"):
        shutil.copytree(ROOT / "tests" / "data" / "triton", backends / name)
    (port,) = free_ports(1)
    command = [root / "bin" / "tritonserver", f"--backend-directory={backends}"]
    command += [f"--model-repository={path}" for path in repositories]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-metrics=false"]
    command += ["--http-address=127.0.0.1", f"--http-port={http_port}"] if http_port else ["--allow-http=false"]
    environment = os.environ | {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(site)}
    environment["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib:{site / 'nvidia_pytriton.libs'}"

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(triton.InferenceServerException), triton.InferenceServerClient(f"127.0.0.1:{port}") as fresh:
            return fresh.is_server_ready() and (not http_port or listens(http_port))

    with serving(command, log, env=environment, cwd=folder) as process:
        wait_for(ready)
        with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
            yield client
