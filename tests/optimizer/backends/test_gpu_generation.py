"""Models that generate, on a GPU. `tests/run_gpu.sh` runs these."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import optimizer
from optimizer import EngineError, GateError
from tests.support.server import serve

TARGET = os.environ.get("OPTIMIZE_GPU_TARGET")
pytestmark = pytest.mark.gpu
fused = pytest.mark.skipif(TARGET != "onnxruntime-cuda", reason="for onnxruntime-cuda")
DATA = {name: {"text": "texts.txt"} for name in ("calibration", "validation")}
TEXTS = [" ".join(f"w{(7 * n + k * k) % 88}" for k in range(1 + n % 17)) for n in range(32)]
# Random weights leave many near ties.
PARITY = "parity: {metrics: {token_kl: {max: 0.01}}}"


@pytest.fixture
def run(project):
    project.file("texts.txt", "\n".join(TEXTS))

    def build(name, passes, target=TARGET, **options):
        if not (folder := Path(os.environ.get("OPTIMIZE_TEST_MODELS", project.folder), name)).exists():
            from tests.support import generative

            generative.export(name, folder)
        return project.run(passes, options, model=str(folder), data=DATA, target=target)

    return build


def predict(project, items=TEXTS, **options):
    with optimizer.load(project.out) as engine:
        return engine.predict(items, **options)


def agreement(got, wanted):
    return np.mean([ours == theirs for ours, theirs in zip(got, wanted, strict=True)])


@pytest.mark.parametrize(("name", "beams"), [("llama", 1), ("gpt2", 3), ("t5", 3)])
def test_an_fp16_decoder_writes_what_fp32_does(project, run, monkeypatch, name, beams):
    from optimizer.runtime.engines import streams

    export = f"export: {{generation: {{num_beams: {beams}}}}}, simplify"
    run(name, f"[{export}, build, parity]", "onnxruntime-cpu")
    wanted = predict(project, max_new_tokens=12)
    manifest = run(name, f"[{export}, calibrate, fp16, build, {PARITY}]")
    assert manifest["engines"][0]["settings"].get("in_place", True)
    fetched, to_host = [], streams.to_host
    monkeypatch.setattr(streams, "to_host", lambda array: fetched.append(array.shape) or to_host(array))
    assert agreement(predict(project, max_new_tokens=12), wanted) > 0.7
    # Keys and values have four axes, and stay on the device.
    assert not [shape for shape in fetched if len(shape) == 4]


@fused
def test_the_device_samples_what_the_host_would_and_runs_one_graph(project, run, monkeypatch):
    from optimizer.runtime.engines import streams

    run("llama", f"[simplify, fp16, build, {PARITY}]")
    ways = [{}, {"temperature": 0.8}, {"temperature": 1.5, "top_k": 7}, {"temperature": 1, "top_k": 30, "top_p": 0.6}]
    launches, launch = [], streams.Graph.launch
    monkeypatch.setattr(streams.Graph, "launch", lambda graph: launches.append(graph) or launch(graph))
    with optimizer.load(project.out) as engine:
        got = [engine.predict(TEXTS[:5], seed=1, max_new_tokens=30, **way) for way in ways]
        assert len(launches) > 29 and len(set(map(id, launches))) == 1
        monkeypatch.setattr("optimizer.runtime.generation.decoder.has_rules", lambda settings: True)
        assert got == [engine.predict(TEXTS[:5], seed=1, max_new_tokens=30, **way) for way in ways]
        next(unfinished := engine.stream(TEXTS[3], max_new_tokens=60))
    with pytest.raises(EngineError, match="closed"):
        list(unfinished)


@fused
def test_texts_that_end_early_leave_no_trace_in_the_next_call(project, run):
    run("llama", f"[simplify, fp16, build, {PARITY}]")
    with optimizer.load(project.out) as engine:
        wanted = engine.predict(TEXTS[4:5], max_new_tokens=50)
        for most in (1, 2, 5, 6):
            next(engine.stream(TEXTS[9], max_new_tokens=60))
            (start,) = engine.predict(TEXTS[4:5], max_new_tokens=most)
            assert start.split() == wanted[0].split()[: len(start.split())] and len(start.split()) <= most
        assert engine.predict(TEXTS[4:5], max_new_tokens=50) == wanted


@fused
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_an_encrypted_decoder_loads_and_reads_no_file_again(project, run, name):
    key = project.file("release.key", "5e" * 32)
    run(name, f"[simplify, fp16, build, {PARITY}]", encrypt=key)
    with optimizer.load(project.out, key=key) as engine:
        shutil.rmtree(project.out)
        assert any(engine.predict(TEXTS[:5], max_new_tokens=9))


@fused
def test_a_device_that_chooses_otherwise_fails(run, monkeypatch):
    from optimizer.runtime.engines import next_token

    monkeypatch.setattr(
        next_token, "SOURCE", next_token.SOURCE.replace("entry(logits[token],", "entry(-logits[token],")
    )
    with pytest.raises(GateError, match="decoding through the cache differs"):
        run("llama", f"[simplify, fp16, build, {PARITY}]")


@fused
def test_an_fp32_decoder_keeps_its_plain_graph_on_the_device(project, run):
    run("llama", "[simplify, build, parity]", "onnxruntime-cpu")
    wanted = predict(project, max_new_tokens=12)
    assert not run("llama", "[simplify, build, parity]")["engines"][0]["settings"]["in_place"]
    assert agreement(predict(project, max_new_tokens=12), wanted) > 0.9


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_the_server_writes_for_many_clients_what_predict_does(project, run, name):
    run(name, f"[simplify, calibrate, fp16, build, {PARITY}]")
    with optimizer.load(project.out) as engine:
        wanted = [engine.predict([text], max_new_tokens=4 + n % 13)[0] for n, text in enumerate(TEXTS)]
    with serve(project, project.out) as server, ThreadPoolExecutor(6) as pool:
        got = pool.map(lambda n: server.predict("recipe", [TEXTS[n]], max_new_tokens=4 + n % 13)[0], range(len(TEXTS)))
        assert agreement(list(got), wanted) > 0.8
        assert server.metric("optimize_batch_size_sum") > server.metric("optimize_batch_size_count")
        optimizer.verify(project.out, url=server.url)
