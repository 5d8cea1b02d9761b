"""What can be shown of the GPU targets with no GPU. TensorRT for RTX builds real plans here."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import optimizer
from calibration import half
from calibration.graphs.session import Session
from calibration.quantize import trt_cache
from optimizer import GateError, InputError, SetupError
from optimizer.backends.tensorrt import inspector, versions
from optimizer.core.system import tools
from optimizer.core.tensors.comparison import distance
from optimizer.runtime import packages
from optimizer.runtime.engines import cuda
from optimizer.runtime.engines.tensorrt_library import import_tensorrt
from optimizer.runtime.errors import StepError
from optimizer.runtime.packages import too_new_for
from tests.support import graphs
from tests.support.checks import on_one_token
from tests.support.models import MODELS, OPEN, Bench
from tests.support.programs import tool
from tests.support.project import ROOT

DATA = ROOT / "tests" / "data" / "tensorrt"
DEFERRED = "build: {validate: deferred}"
rtx = pytest.mark.skipif(not tools.version("tensorrt-rtx"), reason="needs tensorrt-rtx")


@rtx
@pytest.mark.parametrize("lowering", ["fp16", "int8"])
@pytest.mark.parametrize("name", MODELS)
def test_rtx_builds_a_plan_of_every_graph_that_we_emit(project, name, lowering):
    make, samples = MODELS[name]
    manifest = project.use(make(), samples).run(
        f"[simplify, calibrate, {lowering}, {DEFERRED}, inspect]", target="tensorrt-rtx"
    )
    engine = manifest["engines"][0]
    assert (manifest["status"], engine["asked"]) == ("unvalidated", lowering)
    assert (project.out / engine["path"]).stat().st_size > 10_000
    assert "--maxShapes=" in project.step(manifest, "build")["notes"]["trtexec"]


@rtx
def test_builder_options_and_several_profiles_reach_the_builder(project, monkeypatch):
    polygraphy, seen = versions.polygraphy(found := import_tensorrt("tensorrt-rtx")), {}
    build = polygraphy.engine_bytes_from_network

    def watched(network, config, *more):
        seen["profiles"], seen["level"] = config.num_optimization_profiles, config.builder_optimization_level
        seen["workspace"] = config.get_memory_pool_limit(found.trt.MemoryPoolType.WORKSPACE)
        seen["sparse"] = config.get_flag(found.trt.BuilderFlag.SPARSE_WEIGHTS)
        return build(network, config, *more)

    monkeypatch.setattr(polygraphy, "engine_bytes_from_network", watched)
    options = "{validate: deferred, workspace: 256M, optimization_level: 1, sparsity: true}"
    manifest = project.run(
        f"[shapes: {{profiles: ['x:1x3x16x16', 'x:8x3x16x16']}}, build: {options}]", target="tensorrt-rtx"
    )
    assert seen == {"profiles": 2, "level": 1, "workspace": 2**28, "sparse": True}
    command = project.step(manifest, "build")["notes"]["trtexec"]
    assert all(
        word in command
        for word in ("--profile=1", "workspace:256", "--builderOptimizationLevel=1", "--sparsity=enable")
    )


@rtx
def test_an_int8_model_that_cannot_be_built_with_pins_is_built_without_and_says_so(project, monkeypatch):
    # RTX stands in for 8.6 here: it too fails when it is told to obey precisions.
    monkeypatch.setattr(versions, "lower", lambda model, found: versions.LoweredModel(model, pinned={"absent": "fp32"}))
    project.fails(StepError, "could not build", f"[fp16, {DEFERRED}]", target="tensorrt-rtx")
    manifest = project.run(f"[calibrate, int8, {DEFERRED}]", target="tensorrt-rtx")
    assert "so it chose them itself" in str(manifest["warnings"])
    assert "obey" not in project.step(manifest, "build")["notes"]["trtexec"]


@rtx
def test_a_deferred_transformer_has_safe_scales_and_a_profile_of_one_shape(project):
    project.use(graphs.transformer(), graphs.tokens)
    manifest = project.run(f"[simplify, calibrate, int8, {DEFERRED}]", target="tensorrt-rtx")
    assert project.step(manifest, "build")["notes"]["scales"] == "fp32"
    ranged, fixed = (profile["input_ids"] for profile in manifest["engines"][0]["profiles"])
    assert fixed["min"] == fixed["max"] == ranged["opt"] != ranged["min"]


def test_a_driver_that_is_too_old_is_told_which_package_to_install(monkeypatch):
    monkeypatch.setattr(packages, "installed", {"tensorrt-cu13": "11.4"}.get)
    assert "pip install tensorrt-cu12" in too_new_for("tensorrt", "12.8")
    assert too_new_for("tensorrt", "13.0") is None


@rtx
def test_the_graph_that_the_trtexec_command_names_can_be_published(project):
    passes = "[fp16, build: {validate: deferred, keep_onnx: true}]"
    manifest = project.use(graphs.transformer(), graphs.tokens).run(passes, target="tensorrt-rtx")
    engine, command = manifest["engines"][0], project.step(manifest, "build")["notes"]["trtexec"]
    plan = project.out / engine["path"]
    parsed = plan.with_name(re.search(r"--onnx=(\S+)", command)[1])
    assert on_one_token(ir.load(parsed)) == ["out1", "up1", "down1"]
    assert distance(project.expected, Session(parsed).run(project.samples)) < 0.03
    assert engine["bytes"] == plan.stat().st_size
    assert project.main("verify", project.out)[0] == 0
    project.run(passes.replace("true", "false"), target="tensorrt-rtx")
    assert not list(project.out.rglob(parsed.name))


@rtx
def test_unsupported_operators_are_listed_all_at_once(project):
    net = graphs.Net()
    x = net.op("Reshape", net.input("x", [1, 3, 16, 16]), [3, 16, 16])
    y = net.op(
        "Hardmax",
        net.op(
            "Inverse", net.op("Inverse", x, name="first", domain="com.microsoft"), name="second", domain="com.microsoft"
        ),
    )
    model = net.model(y=y)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3, 16, 16]))
    onnx.save(model, project.folder / "model.onnx")
    project.fails(
        InputError, "Inverse at first, second", f"[{DEFERRED}]", target="tensorrt-rtx", data="{validation: {random: 1}}"
    )


def test_a_deferred_release_is_whole_and_is_not_loaded_unasked(project):
    manifest = project.run(f"[fp16, {DEFERRED}, parity: {{device: cpu}}]", target="onnxruntime-cuda")
    assert manifest["status"] == "unvalidated"
    assert project.main("verify", project.out)[0] == 0
    with pytest.raises(GateError, match="has not been validated"):
        optimizer.load(project.out)
    if not cuda.gpus():
        assert project.main("verify", project.out, "--run")[0] == 3
    project.fails(InputError, "cannot be replayed", f"[{DEFERRED}, benchmark]", target="onnxruntime-cuda")


@pytest.mark.skipif(bool(cuda.gpus()), reason="this host has a GPU")
def test_full_tensorrt_cannot_build_without_a_gpu(project):
    project.fails(SetupError, "Only `tensorrt-rtx` builds plans without a GPU", f"[{DEFERRED}]", target="tensorrt")


@pytest.mark.parametrize("name", MODELS)
def test_the_form_for_tensorrt_8_is_opset_17_and_computes_the_same(name):
    make, samples = MODELS[name]
    bench = Bench(make(), samples)
    quantizer = bench.quantizer("tensorrt")
    lowered = versions.lower_to_weak_typing(quantizer.finish(quantizer.chosen)[0])
    onnx.checker.check_model(ir.to_proto(lowered.model), full_check=True)
    assert (lowered.model.opset_imports[""], lowered.flags) == (17, ("fp16", "int8"))
    assert distance(bench.expected, Session(lowered.model, simulate=True).run(bench.unseen)) < 0.08


def test_nodes_kept_in_fp32_are_pinned_for_tensorrt_8():
    model, _ = half.convert(graphs.loaded(graphs.cnn()), exclude=["reduce"])
    pinned = versions.lower_to_weak_typing(model).pinned
    assert pinned["reduce"] == "fp32"
    assert "expand" not in pinned


@pytest.mark.parametrize(("masked", "softmax"), [(False, "fp16"), (True, "fp32")])
def test_attention_beside_int8_is_pinned_to_fp16_for_tensorrt_8_where_that_is_safe(masked, softmax):
    model = graphs.transformer(masked=masked)
    quantizer = Bench(model, graphs.tokens).quantizer("tensorrt")
    pinned = versions.lower_to_weak_typing(quantizer.finish(quantizer.chosen)[0]).pinned
    assert {pinned[name] for name in ("scores0", "mix0", "scores1", "mix1")} == {"fp16"}
    assert {pinned[node.name] for node in model.graph.node if node.op_type == "Softmax"} == {softmax}
    assert "up0" not in pinned
    assert "fp16" not in versions.lower_to_weak_typing(half.convert(graphs.loaded(model))[0]).pinned.values()


def test_inspector_output_of_real_engines(project):
    found = {path.stem: inspector.inspect(inspector.parse(path.read_text())).precisions for path in DATA.glob("*.json")}
    convolutions = {name: {p for node, p in nodes.items() if node.endswith("Conv")} for name, nodes in found.items()}
    assert convolutions == {"resnet50_fp16": {"fp16"}, "resnet50_qdq": {"int8"}, "vit_fp16": {"fp16"}}
    opaque = [line for line in project.main("inspect", DATA / "vit_fp16.json")[1].split("\n") if "Myelin" in line]
    assert opaque
    assert all("unknown" in line for line in opaque)


@pytest.mark.parametrize("without", ["TacticName", "Weights", "nothing"])
@pytest.mark.parametrize("path", sorted(DATA.glob("*.json")), ids=lambda path: path.stem)
def test_an_engine_of_dynamic_shapes_states_no_tensor_types_and_is_read_by_its_kernels(path, without):
    stated = path.read_text()
    dynamic = re.sub(r'(?<="Format/Datatype": ")[^"]*', "N/A due to dynamic shapes", stated)
    wanted, got = (inspector.parse(text) for text in (stated, dynamic.replace(f'"{without}"', '"Other"')))
    multiplying = [(a, b) for a, b in zip(wanted, got, strict=True) if "Conv" in a.kind]
    assert multiplying
    assert all(a.precision == b.precision for a, b in multiplying)
    assert all(layer.precision == "unknown" for layer in got if "Conv" not in layer.kind)


def test_inspector_output_of_a_real_engine_of_dynamic_shapes():
    text = (DATA / "dynamic" / "resnet50_int8.json").read_text()
    assert "N/A due to dynamic shapes" in text
    found = inspector.inspect(inspector.parse(text)).precisions
    assert [precision for node, precision in found.items() if node.endswith("/Conv")] == ["int8"] * 53
    assert found["fc/Gemm"] == "fp16"


def test_a_calibration_cache_goes_out_and_comes_back(project):
    manifest = project.run(f"[calibrate, int8: {{write_cache: true, equalize: false}}, build, {OPEN}]")
    written = next(name for name in manifest["engines"][0]["files"] if name.endswith(".cache"))
    project.file("scales.cache", (project.out / written).read_text().replace("\n", "\r\n").encode("utf-16"))
    again = project.run(f"[int8: {{scales: scales.cache}}, build, {OPEN}]")
    assert project.step(again, "int8")["notes"]["scales_coverage"] == 1


def test_a_calibration_cache_for_another_model_is_refused(project):
    real = next(DATA.glob("*.cache"))
    assert len(trt_cache.parse(real.read_text(), real.name)) > 100
    project.fails(InputError, "for another model", f"[int8: {{scales: {real}}}, build]")
    project.file("scales.cache", "x 0.5\n")
    project.fails(
        InputError, "scales.cache:1: this is not a TensorRT calibration cache", "[int8: {scales: scales.cache}, build]"
    )


def test_other_peoples_caches_and_layer_files(project, shared):
    texts = {path.name: path.read_text(errors="replace") for path in (shared / "tensorrt" / "calibration").iterdir()}
    parsed = [trt_cache.parse(text, name) for name, text in texts.items() if text.startswith("TRT-")]
    assert len(parsed) >= 3
    assert all(np.isfinite(list(peaks.values())).all() for peaks in parsed)
    for path in (shared / "tensorrt" / "layers").glob("*.json"):
        assert json.loads(project.main("inspect", path, "--json")[1])[0]["layers"]


@pytest.mark.network
@pytest.mark.parametrize("version", ["10.16.1.11", "11.4.0.106"])
def test_every_call_exists_in_the_bindings_of_tensorrt_10_and_11(tmp_path, version):
    install = ["-m", "pip", "install", "--no-deps", "--target", tmp_path, f"tensorrt-cu13-bindings=={version}"]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)
    tool("gcc")
    done = subprocess.run(
        [sys.executable, ROOT / "tests" / "support" / "trt_bindings.py", tmp_path, version[:2]],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_a_cast_that_rtx_names_after_a_convolution_is_not_its_precision():
    def layer(name, kind, given):
        tensors = {"Inputs": [{"Datatype": given}], "Outputs": [{"Datatype": "Half"}]}
        return {"Name": name, "LayerType": kind, "TacticName": "", "Metadata": "[ONNX Layer: stem]"} | tensors

    cast, product = "__myl_CastReplConc_myl0_1", "__myl_CorrSilu_myl0_2"
    for given, wanted in (("Half", "fp16"), ("Float", "fp32")):
        text = json.dumps([layer(cast, "kgen", "Float"), layer(product, "runtime_fusion", given)])
        assert inspector.inspect(inspector.parse(text)).precisions == {"stem": wanted}
