import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

import optimizer
from calibration import half
from calibration.quantize import int8
from calibration.statistics.collect import collect
from optimizer import InputError, SetupError
from optimizer.core.tensors.comparison import distance
from optimizer.runtime import StepError
from tests.support import graphs
from tests.support.checks import assert_same_statistics
from tests.support.models import MODELS, OPEN, overflowing, vectors

TARGET = os.environ.get("OPTIMIZE_GPU_TARGET")
pytestmark = pytest.mark.gpu


def only(*targets):
    return pytest.mark.skipif(TARGET not in targets, reason=f"for {targets}")


def test_doctor_proves_the_target(isolated):
    code, output, errors = isolated.main("doctor", "--json", "--target", TARGET)
    assert code == 0, errors
    assert json.loads(output)["host"]["GPU"]


@pytest.mark.parametrize("name", MODELS)
def test_fp16_engines_validate_and_load(project, name):
    make, samples = MODELS[name]
    manifest = project.use(make(), samples).run("[simplify, calibrate, fp16, build, inspect]", target=TARGET)
    with optimizer.load(project.out) as engine:
        for size in (8, 1, 3, 8):
            feed, wanted = (
                {n: a[size : 2 * size] for n, a in arrays.items()} for arrays in (project.samples, project.expected)
            )
            assert distance(wanted, engine.run(feed)) < 0.03
    (built,) = manifest["engines"]
    assert built["precision"].keys() <= {"fp16", "unknown"}, json.dumps(built["layers"])


@only("tensorrt")
@pytest.mark.parametrize("name", MODELS)
def test_int8_engines_are_built_as_asked(project, name):
    make, samples = MODELS[name]
    engine = project.use(make(), samples).run(f"[simplify, calibrate, int8, build, inspect, {OPEN}]", target=TARGET)[
        "engines"
    ][0]
    assert engine["metrics"]["relative_error"] < 0.1
    opaque = engine["precision"].get("unknown", 0) if name == "transformer" else 0
    assert engine["precision"].get("int8", 0) + opaque > 0.85


@only("tensorrt", "tensorrt-rtx")
@pytest.mark.parametrize("lowering", ["int8"] + (["fp8"] if TARGET == "tensorrt-rtx" else []))
def test_sums_do_not_overflow_at_a_real_depth(project, lowering):
    project.use(graphs.transformer(width=768, heads=12, blocks=1), graphs.tokens)
    manifest = project.run(f"[simplify, calibrate, {lowering}: {{check: false}}, build, {OPEN}]", target=TARGET)
    assert manifest["engines"][0]["metrics"]["relative_error"] < 0.15
    assert project.step(manifest, "build")["notes"]["trials"]


@only("tensorrt-rtx")
def test_a_lack_of_int8_convolutions_is_named(project):
    error = project.fails(optimizer.OptimizeError, "an INT8 convolution", "[calibrate, int8, build]", target=TARGET)
    assert "start from" not in str(error)


def test_a_timestep_is_not_bound_to_the_values_that_were_seen(project):
    net = graphs.Net()
    step = net.op("Cast", net.input("step", [1], np.int64), to=onnx.TensorProto.FLOAT)
    onnx.save(net.model(y=net.op("Mul", net.input("x", ["batch", 4]), step)), project.folder / "model.onnx")
    project.run("[build]", target=TARGET, data="{validation: {random: 4}}")
    with optimizer.load(project.out) as engine:
        assert engine.run({"x": np.ones((1, 4), np.float32), "step": np.array([999])})["y"].max() == 999


def test_threads_device_arrays_and_the_profiler(project):
    from optimizer.runtime.engines import streams

    built = project.run("[fp16, build, profile: {runs: 3}]", target=TARGET)["engines"][0]
    assert sum(layer["ms"] for layer in built["profile"]) > 0
    images, wanted = project.samples["x"], project.expected["y"]
    with optimizer.load(project.out) as engine, ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda part: engine.run({"x": part})["y"], np.split(images, 8) * 8)
        assert distance({"y": np.tile(wanted, (8, 1))}, {"y": np.concatenate(list(got))}) < 0.03
        results = [engine.run({"x": streams.Stream(0).to_device(part)})["y"] for part in np.split(images, 8)]
        assert all(result.__dlpack_device__() == (2, 0) for result in results)
        assert distance({"y": wanted}, {"y": np.concatenate(list(map(np.asarray, results)))}) < 0.03


def test_a_result_on_the_device_is_whole_for_any_reader_and_its_input_may_be_overwritten(project):
    from optimizer.runtime.engines import streams

    project.run("[shapes: {batch_size: 4}, fp16, build]", target=TARGET)
    parts, wanted = (
        array[:32].reshape(8, 4, *array.shape[1:]) for array in (project.samples["x"], project.expected["y"])
    )
    other, results = streams.Stream(0), []
    reused = other.to_device(parts[0])
    with optimizer.load(project.out) as engine:
        for part in parts:
            other.copy_to(reused.address, part)
            other.wait()
            result = engine.run({"x": reused})["y"]
            result.__dlpack__(stream=other.address)
            # The stream alone now knows what to wait for.
            other.upload(replace(result, wait=lambda _: None), buffer := streams.Buffer())
            results.append(other.duplicate(buffer, result.shape, result.dtype))
    assert distance({"y": wanted}, {"y": np.stack(list(map(np.asarray, results)))}) < 0.03


def test_layers_kept_in_fp32_stay_so(project):
    assert project.use(overflowing(), vectors).run("[calibrate, fp16, build]", target=TARGET)["status"] == "validated"
    layers = project.use(graphs.cnn(), graphs.images).run("[fp16: {exclude: reduce}, build]", target=TARGET)["engines"][
        0
    ]["layers"]
    built = next(layer["built"] for layer in layers if layer["name"] == "reduce")
    assert built == "fp32" or (built, TARGET) == ("unknown", "tensorrt-rtx")


def test_several_profiles_are_each_validated_and_bound_the_inputs(project):
    profiles = "['x:1x3x16x16', {x: {min: 4x3x8x8, opt: 8x3x16x16, max: 16x3x32x32}}]"
    project.use(graphs.cnn(("batch", 3, "height", "width")), graphs.images)
    manifest = project.run(f"[shapes: {{profiles: {profiles}}}, fp16, build]", target=TARGET)
    assert sum(name.startswith("corner") for name in project.gates(manifest)) == 4
    with optimizer.load(project.out) as engine, pytest.raises(InputError, match="outside every profile"):
        engine.run(graphs.images(2, 0))


@only("tensorrt")
def test_a_plan_that_does_not_start_is_built_without_the_added_profile_or_refused(project, monkeypatch):
    from optimizer.backends.tensorrt import profiles

    monkeypatch.setattr(profiles, "_starts", lambda plan, file: len(plan.profiles) == 1)
    net = graphs.Net()
    x = net.input("x", ["batch", 4, 4])
    project.use(
        net.model(y=net.op("MatMul", net.op("Softmax", x), x)),
        lambda count, seed: {"x": np.random.default_rng(seed).random((count, 4, 4), np.float32)},
    )
    manifest = project.run("[build, parity]", target=TARGET)
    assert len(manifest["engines"][0]["profiles"]) == 1
    assert "with a profile for fused attention" in json.dumps(manifest)
    with pytest.raises(StepError, match="Give `shapes` one profile"):
        project.run("[shapes: {profiles: ['x:1x4x4', 'x:8x4x4']}, build]", target=TARGET)


@only("tensorrt", "onnxruntime-cuda")
def test_a_shape_tensor_is_an_input_like_any_other(project):
    net = graphs.Net()
    model = net.model(y=net.op("Reshape", net.op("Relu", net.input("x", [4, 6])), net.input("size", [2], np.int64)))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["a", "b"]))
    onnx.save(model, project.folder / "model.onnx")
    project.file(
        "load.py",
        "import numpy as np\ndef load_data():\n    yield {'x': np.ones((4, 6), 'f'), 'size': np.array([3, 8])}\n",
    )
    assert (
        project.run(
            "[shapes, build]", target=TARGET, data="{validation: {loader: load.py}, tuning: {loader: load.py}}"
        )["status"]
        == "validated"
    )


def test_timing_on_the_device_and_select(project):
    passes = """[fp16, build: {id: half}, benchmark: {seconds: 0.1, batch_sizes: [1]},
                 build: {id: full, needs: export}, select: {needs: [half, full], seconds: 0.1}]"""
    manifest = project.run(passes, target=TARGET)
    timed = next(engine["benchmark"] for engine in manifest["engines"] + manifest["rejected"] if "benchmark" in engine)
    assert 0 < timed["device"]["p50_ms"] < 1.5 * timed["end_to_end"]["p50_ms"]
    assert "the fastest" in manifest["engines"][0]["selection"]


@only("tensorrt", "onnxruntime-cuda")
def test_deferred_validation_is_settled_by_verify(project):
    assert project.run("[fp16, build: {validate: deferred}, inspect]", target=TARGET)["status"] == "unvalidated"
    code, _, errors = project.main("verify", project.out, "--run", "--out", project.folder / "promoted")
    assert code == 0, errors
    with optimizer.load(project.folder / "promoted") as engine:
        assert engine.run(graphs.images(8, 0))["y"].shape == (8, 10)
    replayed = project.gates(optimizer.verify(project.folder / "promoted", run=True))
    assert (replayed["replay"]["passed"], replayed["neighbour_error"]["passed"]) == (True, True)


def test_another_gpu_model_is_refused(project):
    project.fails(SetupError, "needs an NVIDIA Z9000", "[build]", target={"other": {"backend": TARGET, "gpu": "Z9000"}})


@only("tensorrt")
def test_a_plan_is_inspected_and_its_timing_cache_recorded(project):
    manifest = project.run("[fp16, build: {workspace: 256M, optimization_level: 2}]", target=TARGET)
    assert len(project.step(manifest, "build")["notes"]["timing_cache"]) == 64
    assert "fp16" in project.main("inspect", project.out / manifest["engines"][0]["path"])[1]


@only("tensorrt")
def test_a_captured_graph_follows_its_inputs_and_their_shapes(project):
    project.run("[fp16, build]", target=TARGET)
    with optimizer.load(project.out) as engine:
        for start, size in enumerate([8] * 6 + [3] * 6 + [8]):
            part = slice(start, start + size)
            got = engine.run({"x": project.samples["x"][part]})
            assert distance({"y": project.expected["y"][part]}, got) < 0.03


def test_a_loaded_engine_reads_no_file_again_and_leaves_the_current_context(project):
    from cuda.bindings import driver

    key = project.file("release.key", "5e" * 32)
    project.run("[simplify, fp16, build]", {"encrypt": key}, target=TARGET)

    def serve():
        with optimizer.load(project.out, key=key) as engine:
            shutil.rmtree(project.out)
            for size in [8] * 6 + [3] * 6:
                got = engine.run({"x": project.samples["x"][:size]})
                assert distance({"y": project.expected["y"][:size]}, got) < 0.03
        return int(driver.cuCtxGetCurrent()[1])

    # A new thread has no context.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(serve).result() == 0


@only("onnxruntime-cuda")
def test_tuning_captures_a_graph(project):
    assert project.run("[simplify, fp16, build]", target=TARGET)["engines"][0]["settings"]["graphs"]


@only("onnxruntime-cuda")
@pytest.mark.parametrize("name", MODELS)
def test_statistics_are_the_same_on_the_gpu(name):
    make, samples = MODELS[name]
    model = graphs.loaded(make())
    cpu, gpu = (
        collect(model, int8.needs(model) | half.needs(model), graphs.batched(samples(32, 0)), d)
        for d in ("cpu", "cuda")
    )
    assert_same_statistics(cpu, gpu)


@only("tensorrt")
def test_a_folded_int8_engine_takes_pixels(project):
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(32, 16, 16, 3), dtype=np.uint8)):
        Image.fromarray(image).save(project.file(f"images/{number}.png", b""))
    data = {role: {"images": "images", "mean": 0.5, "std": 0.5} for role in ("calibration", "validation")}
    passes = f"[calibrate, int8: {{check: false}}, fold, build: {{tune: false}}, {OPEN}]"
    (engine,) = project.run(passes, target=TARGET, data=data, task="classification")["engines"]
    assert engine["inputs"][0]["dtype"] == "uint8"
    assert engine["metrics"]["relative_error"] < 0.05
