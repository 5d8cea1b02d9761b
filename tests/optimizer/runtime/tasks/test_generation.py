"""Releases of models that generate, and their gates."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx
import pytest
import soundfile
import transformers

from optimizer.release.reading import published_engine, read_manifest
from optimizer.runtime.errors import GateError, InputError
from optimizer.runtime.generation import with_empty_cache
from tests.support import generative
from tests.support.generative import PLAIN, greedy, predict, texts

pytestmark = pytest.mark.xdist_group("generation")
ROUGH = "parity: {metrics: {token_kl: {max: 0.5}}}"


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_a_padded_batch_is_continued_as_transformers_continues_each_text(project, saved, run, name, target):
    manifest = run(name, target=target)
    assert manifest["task"]["name"] == ("text-to-text" if name == "t5" else "text-generation")
    assert {"token_kl", "token_agreement", "continuation_agreement", "cache_error", "neighbour_error"} <= project.gates(
        manifest
    ).keys()
    assert not manifest["warnings"]
    assert predict(project, texts(3, 5), max_new_tokens=8) == greedy(saved, name, texts(3, 5), 8)


def test_a_plain_llama_engine_copies_no_heads_and_divides_as_the_runtimes_fusion_needs(project, run):
    nodes = onnx.load(project.out / run("llama", "[simplify, build: {tune: false}]")["engines"][0]["path"]).graph.node
    operators = [node.op_type for node in nodes]
    assert (operators.count("Sqrt"), operators.count("Reciprocal"), operators.count("Softmax")) == (5, 0, 2)
    assert not [node for node in nodes if node.op_type == "Unsqueeze" and node.input[0].startswith("present")]


def test_perplexity_is_the_frameworks_and_no_logits_are_kept(project, saved, run):
    manifest = run("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved[0] / "gpt2")
    rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts(32, 1)]
    loss = sum(saved[1]["gpt2"](ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
    assert project.gates(manifest)["perplexity"]["value"] == pytest.approx(
        np.exp(loss / sum(r.numel() - 1 for r in rows)), 1e-4
    )
    assert [tensor["name"] for tensor in manifest["engines"][0]["inputs"]][2:4] == [
        "position_ids",
        "past_key_values.0.key",
    ]


def test_whisper_hears_what_transformers_hears_and_runs_its_encoder_apart(project, saved, run):
    clips = [np.sin(np.arange(4000 + 900 * n) * (n + 1) / 9).astype(np.float32) for n in range(6)]
    for number, clip in enumerate(clips):
        soundfile.write(project.file(f"clips/{number}.wav", b""), clip, 16000, "FLOAT")
    task = {"name": "speech-recognition", "language": "german"}
    engine = run("whisper", data={"validation": {"audio": "clips"}}, task=task)["engines"][0]
    assert not any(node.op_type == "Conv" for node in onnx.load(project.out / engine["path"]).graph.node)
    features = transformers.WhisperFeatureExtractor(chunk_length=1)(clips, sampling_rate=16000, return_tensors="pt")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(saved[0] / "whisper")
    for theirs, ours in (({"language": "de"}, {}), ({"language": "en", "task": "translate"},) * 2):
        wanted = saved[1]["whisper"].generate(features.input_features, max_new_tokens=8, **theirs)[:, :8]
        assert predict(project, clips, max_new_tokens=8, **ours) == tokenizer.batch_decode(
            wanted, skip_special_tokens=True
        )


def test_whisper_builds_for_a_gpu_although_its_encoders_length_is_named_by_a_formula(project, run):
    soundfile.write(project.file("clips/0.wav", b""), np.sin(np.arange(4000) / 9), 16000)
    passes, data = "[shapes, build: {validate: deferred}]", {"validation": {"audio": "clips"}}
    (engine,) = run("whisper", passes, data=data, target="onnxruntime-cuda")["engines"]
    assert 50 in engine["graphs"]["."]["profiles"][0]["encoded.0"]["max"]


@pytest.mark.parametrize("passes", [PLAIN, f"[simplify, calibrate, int4, build, {ROUGH}]"])
def test_onnxruntime_genai_opens_the_engines_folder(project, run, passes):
    import onnxruntime_genai as genai

    model = genai.Model(str((project.out / run("llama", passes)["engines"][0]["path"]).parent))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens([8, 9, 10])
    for _ in range(6):
        generator.generate_next_token()
    words = [generative.WORDS[token] for token in generator.get_sequence(0)[3:] if token >= 8]
    assert predict(project, ["w0 w1 w2"], max_new_tokens=6) == [" ".join(words)]


def test_onnxruntime_genai_gets_the_engines_threads(project, run):
    folder = (project.out / run("llama", "[simplify, build: {threads: 3}, parity]")["engines"][0]["path"]).parent
    config = json.loads((folder / "genai_config.json").read_text())
    assert config["model"]["decoder"]["session_options"]["intra_op_num_threads"] == 3


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_int4_is_reported_from_the_built_engine(project, run, target):
    plain = run("llama", target=target)["engines"][0]["bytes"]
    passes = f"[simplify, calibrate, int4, build, inspect: {{min_share: {{int4: 0.7}}}}, {ROUGH}]"
    assert run("llama", passes, target=target)["engines"][0]["bytes"] < plain - 200_000


def in_whole_groups(manifest):
    """Whether some layers that share an input have 8 bits, and with each, all the others that read it."""
    wide = next(step for step in manifest["steps"] if step["pass"] == "int4")["notes"]["in_8_bits"]
    layers = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
    together = {name.replace(a, b) for name in wide for group in layers for a in group for b in group if a in name}
    return together and together <= set(wide)


def test_layers_that_read_one_tensor_get_8_bits_together(run):
    assert in_whole_groups(run("llama", f"[simplify, calibrate, int4: {{max_8_bit: 50%}}, build, {ROUGH}]"))


def test_fitted_rounding_beats_nearest_and_a_budget_takes_8_bits(project, run):
    def build(options):
        parity = "parity: {metrics: {token_kl: {max: 9}}}"
        return run("llama", f"[simplify, calibrate, int4: {options}, build, {parity}]")

    def divergence(manifest):
        return project.gates(manifest)["token_kl"]["value"]

    fitted = divergence(build("{max_8_bit: 0}"))
    assert fitted < divergence(build("{max_8_bit: 0, zero_points: false}"))
    assert fitted < divergence(build("{max_8_bit: 0, scaling: false, rounding: nearest}"))
    budgeted = build(f"{{budget: {{token_kl: {{max: {0.75 * fitted}}}}}}}")
    assert divergence(budgeted) < 0.75 * fitted and in_whole_groups(budgeted)


@pytest.mark.parametrize(("name", "lowering"), [("llama", "int4"), ("gpt2", "fp16"), ("t5", "fp16")])
def test_the_graphs_build_for_tensorrt(run, name, lowering):
    manifest = run(name, f"[simplify, calibrate, {lowering}, build: {{validate: deferred}}]", target="tensorrt-rtx")
    assert manifest["engines"][0]["asked"] == lowering


def third_party(project, monkeypatch, change):
    """`simplify` stands in for a pass that edits one graph, and knows nothing of generating."""
    from calibration.rewrites import fusable

    monkeypatch.setattr(fusable, "rewrite", change)
    return "[simplify: {tolerance: 1e9}, build, parity]"


def test_a_cache_that_forgets_fails_although_one_full_pass_is_right(project, run, monkeypatch):
    from calibration.graphs.graph import Editor, tidy

    def forget(model):
        editor, past = Editor(model), model.graph.inputs[-1]
        editor.redirect_uses(past, editor.add("Mul", [past, editor.constant("nothing", np.float32(0))], "forgotten"))
        return tidy(model)

    with pytest.raises(GateError, match="decoding through the cache differs") as raised:
        run("gpt2", third_party(project, monkeypatch, forget))
    assert "perplexity rose" not in str(raised.value)


def test_the_cache_of_a_long_context_is_checked_on_a_bounded_text_and_at_its_last_positions(project, run):
    manifest = run("llama", "[simplify, build: {tune: false}, parity]")
    engine = published_engine(project.out, read_manifest(project.out).engines[0])
    with closing(engine.load()) as runner:
        seen = []
        decoder = engine.description.decoder(lambda feed: seen.append(feed["position_ids"]) or runner.run(feed))
        decoder = replace(decoder, settings=replace(decoder.settings, context=131_072))
        feed = with_empty_cache({"input_ids": np.arange(8, 24).reshape(2, 8)}, engine.inputs)
        assert decoder.cache_error(feed) < project.gates(manifest)["cache_error"]["threshold"]
    assert (max(each.shape[1] for each in seen), max(each.max() for each in seen)) == (1024, 131_071)


def test_a_decoder_is_calibrated_on_texts_sorted_by_length(run, monkeypatch):
    from calibration.statistics import collect

    lengths, own = [], collect.collect

    def watching(model, needs, feeds, *more):
        feeds = list(feeds)
        lengths.extend(int(length) for feed in feeds for length in feed["attention_mask"].sum(axis=1))
        return own(model, needs, feeds, *more)

    monkeypatch.setattr(collect, "collect", watching)
    run("llama", "[simplify, calibrate, build, parity]", options={"rerun": ["calibrate"]})
    assert len(set(lengths)) > 1 and lengths == sorted(lengths, reverse=True)


def test_a_ruined_decoder_fails_on_each_score(run):
    with pytest.raises(GateError) as raised:
        run("gpt2", "[simplify, calibrate, int4: {rounding: nearest, max_8_bit: 0}, build, parity: {within: 0.001%}]")
    assert all(f"{name} is" in str(raised.value) for name in ("token_kl", "token_agreement"))


def test_the_speed_of_generating_is_gated(project, run):
    with pytest.raises(GateError, match=r"(?s)first_token_ms is.*tokens_per_second is"):
        run(
            "gpt2",
            "[simplify, build, benchmark: {min_tokens_per_second: 1e9, max_first_token_ms: 1e-9, baseline: false}]",
        )


def test_a_prompt_that_leaves_no_room_is_refused(project, run):
    run("gpt2")
    with pytest.raises(InputError, match="more than the 96 that the engine holds"):
        predict(project, ["w1 " * 90], max_new_tokens=20)
    with pytest.raises(InputError, match="a prompt of 200 tokens"):
        predict(project, ["w1 " * 200])
    with pytest.raises(InputError, match="it has no tokens"):
        predict(project, ["w1", " "])
    run("t5")
    with pytest.raises(InputError, match="is 99, and the engine writes at most 24"):
        predict(project, ["w1"], max_new_tokens=99)
    with pytest.raises(InputError, match=r"`max_length`, 24\."):
        predict(project, ["w1 " * 99])


def test_a_recipe_that_gates_the_logits_keeps_one_plain_call(run):
    engine = run("gpt2", "[build, parity: {metrics: {cosine: {min: 0.999}}}]")["engines"][0]
    assert [tensor["name"] for tensor in engine["inputs"]] == ["input_ids", "attention_mask"]
