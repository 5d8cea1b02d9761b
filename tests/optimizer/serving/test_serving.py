import configparser
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from PIL import Image

from optimizer import GateError, InputError
from optimizer.backends import Engine
from optimizer.backends.description import EngineDescription
from optimizer.serving.triton import TritonOptions, configure
from optimizer.tensors import arrays
from tests.support import graphs
from tests.support.programs import free_ports, serving, tool, wait_for
from tests.support.project import ROOT

PROFILE = "shapes: {profiles: [{x: {min: 1x3x16x16, opt: 4x3x16x16, max: 16x3x16x16}}]}"


def parsed(text):
    return text_format.Parse(text, triton.model_config_pb2.ModelConfig())


def packaged(project, manifest):
    return project.out / manifest["packages"][0]["path"]


def config(project, manifest):
    return parsed(next(packaged(project, manifest).glob("*/config.pbtxt")).read_text())


@pytest.mark.parametrize(
    ("target", "backend", "file"),
    [
        ("onnxruntime-cpu", "onnxruntime", "model.onnx"),
        ("openvino", "openvino", "model.bin"),
        ("litert", "armnn_tflite", "model.tflite"),
    ],
)
def test_a_repository_for_each_backend(project, target, backend, file):
    manifest = project.run(f"[{PROFILE}, build: {{threads: 1}}, package: {{instances: 2}}]", target=target)
    found = config(project, manifest)
    assert (found.backend, found.max_batch_size, found.instance_group[0].count) == (backend, 16, 2)
    assert (list(found.input[0].dims), found.model_warmup[0].batch_size) == ([3, 16, 16], 4)
    assert "1" in [parameter.string_value for parameter in found.parameters.values()]
    assert (packaged(project, manifest) / "recipe" / "1" / file).exists()


def test_gpu_settings_reach_the_configuration(project):
    described = project.run(f"[{PROFILE}, build]")["engines"][0]
    cuda = {"backend": "onnxruntime-cuda", "settings": {"provider": {"prefer_nhwc": 1}, "graphs": [{}]}}
    text, warnings = configure(
        Engine(project.out, EngineDescription.model_validate(described | cuda)), "m", TritonOptions()
    )
    assert (
        parsed(text).optimization.execution_accelerators.gpu_execution_accelerator[0].parameters["prefer_nhwc"] == "1"
    )
    assert "CUDA graphs" in warnings[0]
    large = {"x": dict.fromkeys(("min", "opt", "max"), (64, 3, 16, 16))}
    plan = {"backend": "tensorrt", "file": "model.plan", "profiles": [*described["profiles"], large]}
    text, warnings = configure(
        Engine(project.out, EngineDescription.model_validate(described | plan | {"settings": {"capture": True}})),
        "m",
        TritonOptions(),
    )
    found = parsed(text)
    assert "CUDA graphs" in warnings[0]
    assert (found.backend, found.max_batch_size, list(found.instance_group[0].profile)) == ("tensorrt", 16, ["0", "1"])


def test_a_fixed_batch_is_not_batched_and_names_stay_text(project):
    net, name = graphs.Net(), 'y"}\n\\ 输出'
    project.use(net.model(**{name: net.op("Relu", net.input("x", ["batch", 3, 16, 16]))}), graphs.images)
    found = config(project, project.run("[shapes: {fix: 'x:2x3x16x16'}, build, package]"))
    assert (found.max_batch_size, found.HasField("dynamic_batching"), found.output[0].name) == (0, False, name)
    project.fails(InputError, "batches of 1 to 16", f"[{PROFILE}, build, package: {{max_batch_size: 32}}]")


def test_only_an_engine_that_passed_and_won_is_packaged(project):
    failing = "fp16, build: {id: half}, parity: {metrics: {max_abs_error: {max: 0}}}"
    error = project.fails(GateError, "max_abs_error", f"[{failing}, package]")
    assert "failed its gates" in project.step(error.manifest, "package")["reason"]
    manifest = project.run(
        f"[{failing}, build: {{id: full, needs: export}}, select: {{needs: [half, full], seconds: 0.1}}, package]"
    )
    assert [package["engine"] for package in manifest["packages"]] == ["full@onnxruntime-cpu"]


def test_the_real_server_batches_requests_and_gives_the_engines_outputs(project):
    home = tool("triton-python", "triton/bin").parents[1]
    site = next(home.glob("lib/python*/site-packages"))
    server, backends = site / "pytriton" / "tritonserver", project.folder / "backends"
    shutil.copytree(server / "backends" / "python", backends / "python")
    shutil.copy(next(server.glob("python_backend_stubs/%d.%d/*" % sys.version_info[:2])), backends / "python")  # noqa: UP031
    shutil.copytree(ROOT / "tests" / "data" / "triton", backends / "onnxruntime")
    manifest = project.run(f"[{PROFILE}, build, package: {{queue_delay_us: 500000}}]")
    (port,) = free_ports(1)
    command = [
        server / "bin" / "tritonserver",
        f"--model-repository={packaged(project, manifest)}",
        f"--backend-directory={backends}",
    ]
    command += ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
    environment = os.environ | {"PATH": f"{home / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": str(site)}
    environment["LD_LIBRARY_PATH"] = f"{sys.base_prefix}/lib:{site / 'nvidia_pytriton.libs'}"
    log = project.folder / "triton.log"

    def ready():
        assert process.poll() is None, log.read_text()
        with suppress(triton.InferenceServerException), triton.InferenceServerClient(f"127.0.0.1:{port}") as fresh:
            return fresh.is_model_ready("recipe")

    def infer(row):
        given = triton.InferInput("x", [1, 3, 16, 16], "FP32").set_data_from_numpy(project.samples["x"][row : row + 1])
        return client.infer("recipe", [given]).as_numpy("y")

    with serving(command, log, env=environment) as process, ThreadPoolExecutor(16) as pool:
        wait_for(ready)
        client = triton.InferenceServerClient(f"127.0.0.1:{port}")
        np.testing.assert_allclose(
            np.concatenate(list(pool.map(infer, range(32)))), project.expected["y"][:32], atol=1e-4
        )
        counts = client.get_inference_statistics("recipe").model_stats[0]
        assert counts.execution_count < counts.inference_count / 2


@pytest.fixture
def pictures(project):
    for number, name in enumerate(("cat", "dog;s")):
        (project.folder / "images" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16), (200, 90 * number, 10)).save(project.folder / "images" / name / "a.png")
    return lambda **options: {"validation": {"images": "images", **options}}


def test_deepstreams_formula_gives_the_pixels_that_were_validated(project, pictures):
    data = pictures(resize=[16, 16], mean=[0.4, 0.5, 0.6], std=0.25, color="bgr")
    manifest = project.run(f"[{PROFILE}, build, package: {{format: deepstream}}]", data=data)
    (read := configparser.ConfigParser()).read(packaged(project, manifest) / "config_infer.txt")
    found = read["property"]
    assert [found[key] for key in ("model-color-format", "infer-dims", "batch-size", "network-type")] == [
        "1",
        "3;16;16",
        "16",
        "1",
    ]
    pixel = float(found["net-scale-factor"]) * (np.array([10, 0, 200]) - np.array(found["offsets"].split(";"), float))
    validated = next(arrays.read(project.out / manifest["engines"][0]["samples"]))["x"]
    np.testing.assert_allclose(pixel, validated[0, :, 0, 0], atol=1e-5)
    assert (packaged(project, manifest) / found["labelfile-path"]).read_text() == "cat;dog,s\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"std": [0.229, 0.224, 0.225]}, "one scale"), ({"resize": 20, "crop": 16}, "crop"), ({"letterbox": 16}, "black")],
)
def test_preprocessing_that_nvinfer_cannot_repeat_is_refused(project, pictures, options, message):
    project.fails(InputError, message, "[build, package: {format: deepstream}]", data=pictures(**options))
