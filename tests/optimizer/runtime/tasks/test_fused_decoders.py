"""Decoders whose attention ONNX Runtime fuses, and whose cache is written in place."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import optimizer
from calibration.graphs.graph import Editor, tidy
from calibration.rewrites import fusable
from optimizer import GateError
from optimizer.backends.onnxruntime.decoders import products
from optimizer.runtime.engines import onnxruntime
from optimizer.runtime.engines.onnxruntime_cache import InPlaceCache
from tests.support.generative import export, greedy, predict, texts

pytestmark = pytest.mark.xdist_group("generation")


def operators(project, manifest):
    return [node.op_type for node in onnx.load(project.out / manifest["engines"][0]["path"]).graph.node]


def cache_note(manifest):
    return next(step["notes"]["cache"] for step in manifest["steps"] if step["pass"] == "build")


@pytest.mark.parametrize(("name", "layers"), [("gpt2", 2), ("llama", 2), ("t5", 1)])
def test_every_layer_is_fused_and_its_precision_known(project, run, name, layers):
    manifest = run(name)
    found = operators(project, manifest)
    assert (found.count("GroupQueryAttention"), found.count("Cos"), cache_note(manifest)) == (
        layers,
        0,
        "written in place",
    )
    assert manifest["engines"][0]["precision"] == {"fp32": 1}


def test_int4_products_of_one_tensor_share_a_kernel_and_compute_the_same(project, run, monkeypatch):
    def logits(build):
        manifest = run("llama", f"[simplify, calibrate, int4: {{max_8_bit: 0}}, {build}, parity: {{within: 99%}}]")
        session = ort.InferenceSession(project.out / manifest["engines"][0]["path"])
        past = {t.name: np.zeros((1, 2, 0, 16), np.float32) for t in session.get_inputs() if "past" in t.name}
        tokens = {"input_ids": [[9, 20, 31]], "attention_mask": [[1, 1, 1]], "position_ids": [[0, 1, 2]]}
        return session.run(["logits"], tokens | past)[0], operators(project, manifest)

    joined, fewer = logits("build")
    monkeypatch.setattr(products, "join_blocks", lambda model, merged: model)
    apart, more = logits("build: {threads: 2}")
    # In each of two layers, attention's three become one, and so do the gate and its partner.
    assert more.count("MatMulNBits") - fewer.count("MatMulNBits") == 6
    # Attention reads its three as they lie.
    assert fewer.count("Split") == 2
    assert np.allclose(joined, apart, atol=1e-5)


def test_a_decoder_for_cuda_gets_a_lean_graph_for_its_steps_that_computes_the_same(project, run, monkeypatch):
    passes = "[simplify, fp16, build: {validate: deferred}]"
    found = operators(project, run("llama", passes, target="onnxruntime-cuda"))
    assert [found.count(name) for name in ("SwiGLU", "Sigmoid", "Reshape", "MatMul")] == [2, 0, 0, 9]
    # The CPU has no kernel for it.
    monkeypatch.setattr(products, "GATED", "None")
    manifest = run("llama", passes.replace("}", ", tf32: true}"), target="onnxruntime-cuda")
    path = project.out / manifest["engines"][0]["path"]
    whole, step = (ort.InferenceSession(each) for each in (path, path.with_name("step.onnx")))
    ids, mask = np.array([[9, 20, 31], [0, 40, 12]]), np.array([[1, 1, 1], [0, 1, 1]])
    past = {tensor.name: np.zeros((2, 2, 0, 16), np.float16) for tensor in whole.get_inputs() if "past" in tensor.name}

    def feed(start, end):
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, start:end]
        return {"input_ids": ids[:, start:end], "position_ids": positions, "attention_mask": mask[:, :end]} | past

    past = dict(zip(past, whole.run(None, feed(0, 2))[1:], strict=True))
    assert np.allclose(step.run(None, feed(2, 3))[0], whole.run(None, feed(2, 3))[0], atol=1e-2)
    lean = onnx.load(path.with_name("step.onnx")).graph
    assert not {"CumSum", "ScatterElements", "GatherElements"} & {node.op_type for node in lean.node}
    weights = json.loads(path.with_name("weights.json").read_text())
    assert len(weights) > 8
    for tensor in (tensor for tensor in lean.initializer if tensor.name in weights):
        offset, dtype, shape = weights[tensor.name]
        stored = np.fromfile(f"{path}.data", dtype, np.prod(shape), offset=offset).reshape(shape)
        assert np.array_equal(stored, onnx.numpy_helper.to_array(tensor))


def test_a_decoder_that_comes_as_onnx_is_simplified(project, run):
    export("llama", folder := project.folder / "llama")
    manifest = run("llama", model=str(folder))
    assert next(step["notes"] for step in manifest["steps"] if step["pass"] == "simplify")["relative_error"] < 1e-5


def test_a_sliding_window_and_prompts_of_several_chunks(project, saved, run):
    assert cache_note(run("mistral")) == "written in place"
    prompts = [" ".join(texts(40, 1)).split(" ")[:count] for count in (300, 2, 257, 290)]
    prompts = list(map(" ".join, prompts))
    assert predict(project, prompts, max_new_tokens=9) == greedy(saved, "mistral", prompts, 9)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_beams_move_within_the_buffer(project, saved, run, name):
    run(name)
    with optimizer.load(project.out) as engine:
        engine.predictor = replace(engine.predictor, generation=replace(engine.predictor.generation, num_beams=3))
        assert engine.predict(texts(4, 5), max_new_tokens=8) == greedy(saved, name, texts(4, 5), 8, num_beams=3)


def test_a_program_that_pads_on_any_side_and_passes_the_cache_on_gets_the_plain_graphs_logits(project, run):
    ids = np.random.default_rng(0).integers(8, 96, (4, 7))
    mask = np.array([[1] * 7, [0, 0, 0, 0, 0, 1, 1], [1, 1, 1, 0, 0, 1, 1], [1, 0, 1, 0, 1, 0, 1]])
    positions, found = np.maximum(mask.cumsum(axis=1) - 1, 0), []
    for tune in ("false", "true"):
        run("llama", f"[simplify, build: {{tune: {tune}}}, parity]")
        with optimizer.load(project.out) as engine:
            past, logits = {}, []
            for start, end in ((0, 4), (4, 6), (6, 7)):
                new = {"input_ids": ids[:, start:end], "position_ids": positions[:, start:end]}
                outputs = engine.run(new | past | {"attention_mask": mask[:, :end]})
                logits.append(outputs.pop("logits"))
                past = {name.replace("present", "past_key_values"): array for name, array in outputs.items()}
        found.append(np.concatenate(logits, axis=1)[mask != 0])
    assert np.allclose(*found, atol=1e-4)


def test_attention_that_is_not_only_causal_keeps_its_graph_and_still_spares_the_logits(project, run, monkeypatch):
    def tilt(model):
        editor = Editor(model)
        mask = next(node for node in model.graph if node.op_type == "Where").outputs[0]
        editor.redirect_uses(mask, editor.add("Add", [mask, editor.constant("tilt", np.float32(0.5))], "tilted"))
        return tidy(model)

    monkeypatch.setattr(fusable, "rewrite", tilt)
    manifest = run("gpt2", "[simplify: {tolerance: 0.5}, build, parity]")
    assert "its mask is not a plain causal one" in cache_note(manifest)
    shapes, call = [], onnxruntime.SessionRunner.run
    monkeypatch.setattr(
        onnxruntime.SessionRunner, "run", lambda *given: shapes.append((out := call(*given))["logits"].shape) or out
    )
    predict(project, texts(1, 5), max_new_tokens=2)
    assert shapes == [(1, 1, 96)] * 2


def test_a_buffer_that_loses_its_tokens_fails_the_gate(run, monkeypatch):
    step = InPlaceCache.step

    def forgetful(cache, feed):
        next(iter(cache._past.values()))[:] = 0
        return step(cache, feed)

    monkeypatch.setattr(InPlaceCache, "step", forgetful)
    # The failure stays in the cache that these tests share, so no other may build with these options.
    with pytest.raises(GateError, match="decoding through the cache differs"):
        run("llama", "[simplify, build: {threads: 1}, parity]")


def test_a_server_with_a_runtime_of_its_own_gets_the_plain_graph(project, run):
    assert "GroupQueryAttention" not in operators(
        project, run("llama", "[simplify, build, parity, package: {format: triton}]")
    )


def test_genai_gets_the_same_settings_and_the_shared_buffer(project, run):
    manifest = run("llama")
    search = json.loads((project.out / manifest["engines"][0]["path"]).with_name("genai_config.json").read_text())[
        "search"
    ]
    wanted = {"top_p": 0.95, "top_k": 0, "do_sample": False, "past_present_share_buffer": True}
    assert wanted.items() <= search.items()


def test_a_table_that_both_halves_read_is_stored_once_and_not_read_again(project, saved, run):
    folder = (project.out / run("t5")["engines"][0]["path"]).parent
    table = saved[1]["t5"].shared.weight.detach().numpy().tobytes()
    assert sum(path.read_bytes().count(table) for path in folder.rglob("*") if path.is_file()) == 1
    with optimizer.load(project.out) as engine:
        (folder / "encoder/shared.data").write_bytes(bytes(len(table)))
        assert engine.predict(texts(3, 5), max_new_tokens=8) == greedy(saved, "t5", texts(3, 5), 8)
