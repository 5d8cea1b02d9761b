import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from google.protobuf import text_format
from PIL import Image

from optimizer import GateError, InputError
from optimizer.backends.engine import BuiltEngine
from optimizer.packaging import versions
from optimizer.packaging.triton import TritonOptions, configure
from tests.support import generative, graphs, raw
from tests.support.detector import IMAGES, detector, write_images
from tests.support.pairs import predict
from tests.support.triton import server

CUDA = {
    "backend": "onnxruntime-cuda",
    "settings": {"provider": {"prefer_nhwc": 1, "cudnn_conv_algo_search": "HEURISTIC"}, "graphs": [{}]},
}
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
    text, warnings = configure(BuiltEngine.at(project.out, described | CUDA), "m", TritonOptions())
    assert (
        parsed(text).optimization.execution_accelerators.gpu_execution_accelerator[0].parameters["prefer_nhwc"] == "1"
    )
    assert parsed(text).parameters["cudnn_conv_algo_search"].string_value == "1"
    assert "CUDA graphs" in warnings[0]
    large = {"x": dict.fromkeys(("min", "opt", "max"), (64, 3, 16, 16))}
    plan = {"backend": "tensorrt", "file": "model.plan", "profiles": [*described["profiles"], large]}
    text, warnings = configure(
        BuiltEngine.at(project.out, described | plan | {"settings": {"capture": True}}),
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


def test_openvino_takes_its_batches_as_a_free_axis(project):
    found = config(project, project.run(f"[{PROFILE}, build: {{threads: 1}}, package]", target="openvino"))
    assert (found.backend, found.max_batch_size, list(found.input[0].dims)) == ("openvino", 0, [-1, 3, 16, 16])
    assert list(found.model_warmup[0].inputs["x"].dims) == [4, 3, 16, 16]
    error = project.fails(
        InputError, "exactly `max_batch_size`", "[build, package: {max_batch_size: 4}]", target="openvino"
    )
    assert error.manifest is None


def with_a_scalar(project):
    net = graphs.Net()
    y = net.op("Mul", net.input("x", ["batch", 4]), net.op("Cast", net.input("step", [], np.int64), to=1))
    onnx.save(net.model(y=y, total=net.op("ReduceSum", y, keepdims=0)), project.folder / "model.onnx")
    return {"validation": {"random": 4}}


def test_a_scalar_is_one_value_or_is_refused_by_name(project):
    data = with_a_scalar(project)
    step = config(project, project.run("[build, package]", data=data)).input[1]
    assert (list(step.dims), step.HasField("reshape"), step.is_shape_tensor) == ([1], False, False)
    project.fails(InputError, "`step` is a scalar", "[build, package]", data=data, target="openvino")


def as_engine(project, described, **changes):
    return BuiltEngine.at(project.out, described | changes)


def test_a_plan_states_its_own_types_and_only_true_shape_tensors(project):
    net = graphs.Net()
    steps = net.op("Cast", net.input("step", [1], np.int64), to=onnx.TensorProto.DOUBLE)
    y = net.op("Cast", net.op("Mul", net.input("x", ["batch", 4], np.float64), steps), to=1)
    onnx.save(net.model(y=y), project.folder / "model.onnx")
    manifest = project.run("[build: {validate: deferred}]", data={"validation": {"random": 4}}, target="tensorrt-rtx")
    text, _ = configure(as_engine(project, manifest["engines"][0], backend="tensorrt"), "m", TritonOptions())
    assert [(port.data_type, port.is_shape_tensor) for port in parsed(text).input] == [
        (triton.model_config_pb2.TYPE_INT64, False),
        (triton.model_config_pb2.TYPE_FP32, False),
    ]


@pytest.mark.parametrize(
    ("runtime", "settings", "product", "release", "said"),
    [
        ("tensorrt 11.4.0.106", {}, "DeepStream", None, "no known release"),
        ("tensorrt 11.4.0.106", {}, "DeepStream", "9.2", "has tensorrt 10.16.0.72 on x86, and cannot load"),
        ("tensorrt 10.16.0.72", {}, "DeepStream", "9.2", None),
        ("tensorrt 10.8.0.43", {}, "Triton", "25.06", "cannot load"),
        ("tensorrt 10.8.0.43", {"version_compatible": True}, "Triton", "25.06", None),
        ("onnxruntime 1.32.0", {}, "Triton", "25.02", "may not load"),
        ("onnxruntime 1.32.0", {}, "Triton", "31.01", "unknown"),
    ],
)
def test_a_server_that_cannot_load_the_engine_is_warned_of(project, runtime, settings, product, release, said):
    engine = as_engine(project, project.run("[build]")["engines"][0], runtime=runtime, settings=settings)
    warning = versions.compatibility_warning(engine, product, release)
    assert said in warning if said else warning is None


def test_a_package_states_its_runtime(project):
    manifest = project.run("[build, package: {server: 25.10}]")
    assert manifest["packages"][0]["requires"] == manifest["engines"][0]["runtime"]
    assert "Triton 25.10" in manifest["warnings"][0]


def moved(project, manifest, name):
    return Path(shutil.copytree(packaged(project, manifest), project.folder / "repositories" / name))


def test_the_real_server_loads_every_form_of_configuration_and_batches_requests(project):
    manifest = project.run(f"[{PROFILE}, build, package: {{queue_delay_us: 500000}}]")
    repositories, described = [moved(project, manifest, "batched")], manifest["engines"][0]
    graph = (project.out / described["path"]).read_bytes()
    for name, target in (("vino", "openvino"), ("lite", "litert")):
        repositories.append(
            moved(project, project.run(f"[{PROFILE}, build, package: {{name: {name}}}]", target=target), name)
        )
        (repositories[-1] / name / "1" / "model.onnx").write_bytes(graph)
    for name, changes in {"cuda": CUDA, "plan": {"backend": "tensorrt", "settings": {}}}.items():
        text, _ = configure(as_engine(project, described, **changes), name, TritonOptions())
        # This host has no GPU to place them on.
        project.file(f"repositories/{name}/{name}/config.pbtxt", text.replace("KIND_GPU", "KIND_CPU"))
        repositories.append(project.file(f"repositories/{name}/{name}/1/model.onnx", graph).parents[2])
    scalar = project.run("[build, package: {name: scalar}]", data=with_a_scalar(project))
    repositories.append(moved(project, scalar, "scalar"))

    def infer(name, **arrays):
        types = {"float32": "FP32", "int64": "INT64"}
        given = [triton.InferInput(n, a.shape, types[a.dtype.name]).set_data_from_numpy(a) for n, a in arrays.items()]
        return client.infer(name, given).as_numpy("y")

    images, wanted = project.samples["x"], project.expected["y"]
    with server(project.folder, repositories) as client, ThreadPoolExecutor(16) as pool:
        got = pool.map(lambda row: infer("recipe", x=images[row : row + 1]), range(32))
        np.testing.assert_allclose(np.concatenate(list(got)), wanted[:32], atol=1e-4)
        counts = client.get_inference_statistics("recipe").model_stats[0]
        assert counts.execution_count < counts.inference_count / 2
        for name in ("vino", "lite", "cuda", "plan"):
            np.testing.assert_allclose(infer(name, x=images[:3]), wanted[:3], atol=1e-4)
        assert infer("scalar", x=np.ones((2, 4), np.float32), step=np.array([7])).max() == 7


def test_a_client_sends_a_jpeg_or_a_sentence_and_gets_what_predict_gives(project):
    repositories, items, wanted = [], {}, {}

    def add(name, passes, given, **recipe):
        manifest = project.run(f"[{passes}, package: {{name: {name}}}]", **recipe)
        repositories.append(moved(project, manifest, name))
        items[name], wanted[name] = given, predict(project, *given)

    write_images(project)
    onnx.save(detector(), project.folder / "model.onnx")
    Image.open(project.folder / "images/3.png").save(jpeg := project.folder / "photo.jpg")
    add("boxes", "fold, build", [jpeg, project.folder / "images/4.png"], task="detection", data={"validation": IMAGES})
    add("moods", "build", ["a good film", "bad, bad café"], task="classification", data=raw.use_moods(project))
    generative.save("t5", project.folder / "t5")
    project.file("texts.txt", "\n".join(generative.texts(8, 0)))
    data = {"validation": {"text": "texts.txt"}}
    add("words", "build", generative.texts(2, 1), model="t5", task="text-to-text", data=data)

    def infer(name, given):
        rows = np.array([[item.read_bytes() if isinstance(item, Path) else item.encode()] for item in given], object)
        response = client.infer(
            f"{name}-raw", [triton.InferInput("item", rows.shape, "BYTES").set_data_from_numpy(rows)]
        )
        return [json.loads(text) for (text,) in response.as_numpy("result")]

    with server(project.folder, repositories) as client:
        for name, given in items.items():
            assert rounded(infer(name, given)) == rounded(wanted[name])
            assert all(wanted[name])
        with pytest.raises(triton.InferenceServerException, match="cannot be read as an image"):
            infer("boxes", [str(jpeg)])


def rounded(results):
    return json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))


def test_raw_needs_raw_data(project):
    project.fails(InputError, "`raw` serves items", "[build, package: {raw: true}]")
