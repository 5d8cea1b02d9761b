"""Each test times a model once. It then writes timings of its own into the cache, so that no outcome needs luck."""

import json
from itertools import combinations

import onnx
import pytest

from optimizer import InputError
from optimizer.runtime import digests
from passes.autotune import Autotuner
from tests.support import graphs
from tests.support.models import OPEN

SLOWER_LAYERS = Autotuner.slower_layers
TUNED = f"[calibrate, int8: {{autotune: true, check: false}}, build, {OPEN}]"


@pytest.fixture
def timed(project, monkeypatch):
    monkeypatch.setattr(Autotuner, "slower_layers", SLOWER_LAYERS)
    monkeypatch.setattr("passes.autotune._SECONDS", 0.05)
    return project


def rewrite_timings(project, gain, speedups):
    """`gain` gives the milliseconds that a kind of region saves, and `speedups` those of each choice of layers.

    Every other choice among those layers is slow, so that none is left to be timed.
    """
    every = max(speedups, key=len)
    speedups = {layers: 0.5 for count in range(len(every)) for layers in combinations(every, count + 1)} | speedups
    (path,) = project.cache.glob("hints/timings/*.json")
    regions = {kind: [10, 10 - gain(kind)] for kind in json.loads(path.read_text())["regions"]}
    trials = {digests.of_value(list(layers)): {"float_ms": 100, "speedup": own} for layers, own in speedups.items()}
    path.write_text(json.dumps({"regions": regions} | trials))


def in_int8(manifest):
    return tuple(layer["name"] for layer in manifest["engines"][0]["layers"] if layer["asked"] == "int8")


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino"])
def test_the_fastest_choice_of_regions_is_built(timed, target):
    every = in_int8(timed.run(f"[calibrate, int8: {{check: false}}, build, {OPEN}]", target=target))
    notes = timed.step(timed.run(TUNED, target=target), "int8")["notes"]["autotune"]
    assert notes["trials"][0]["layers"] == len(every)
    assert all(ms > 0 for times in notes["regions"].values() for ms in times)
    stem = next(iter(notes["regions"]))
    for speedups, wanted in (((0.9, 1.3), every[1:]), ((1.3, 1.31), every), ((0.9, 1.08), ())):
        choices = dict(zip((every, every[1:]), speedups, strict=True))
        rewrite_timings(timed, lambda kind: -5 if kind == stem else 9, choices)
        manifest = timed.run(options={"rerun": ["int8"]})
        assert in_int8(manifest) == wanted
        reasons = [layer.get("reason") for layer in manifest["engines"][0]["layers"] if layer["name"] == every[0]]
        assert (wanted == every[1:]) == ("gains nothing" in str(reasons))


def test_a_lead_that_one_load_showed_must_hold_when_the_two_choices_take_turns(timed):
    every = in_int8(timed.run(f"[calibrate, int8: {{check: false}}, build, {OPEN}]"))
    stem = next(iter(timed.step(timed.run(TUNED), "int8")["notes"]["autotune"]["regions"]))
    rewrite_timings(timed, lambda kind: -5 if kind == stem else 9, {every: 1.2, every[1:]: 1.3})
    (measured,) = timed.step(timed.run(options={"rerun": ["int8"]}), "int8")["notes"]["autotune"]["leads"]
    (path,) = timed.cache.glob("hints/timings/*.json")
    timings, pair = json.loads(path.read_text()), digests.of_value([every[1:], every])
    assert measured == {"layers": len(every) - 1, "over": len(every), "speedup": timings[pair]}
    for lead, wanted in ((1.01, every), (1.08, every[1:])):
        path.write_text(json.dumps(timings | {pair: lead}))
        assert in_int8(timed.run(options={"rerun": ["int8"]})) == wanted


def test_where_nothing_gains_the_default_pipeline_publishes_float_and_says_so_once(timed):
    every = in_int8(timed.run(f"[simplify, calibrate, int8: {{check: false}}, build, {OPEN}]"))
    timed.write().run()
    rewrite_timings(timed, lambda kind: -5, {every: 0.5})
    code, _, errors = timed.main("run", timed.path, "--out", timed.out, "--cache-dir", timed.cache, "--rerun", "int8")
    (engine,) = timed.manifest()["engines"]
    assert (code, engine["id"], engine["precision"]) == (0, "int8-engine@onnxruntime-cpu", {"fp32": 1})
    assert engine["benchmark"]["speedup"] == 1
    assert errors.count("INT8 is no faster here") == 1
    assert "warning" not in errors


def test_timings_serve_a_rerun_and_other_weights_until_the_cache_is_emptied(timed):
    first = timed.run(TUNED)
    again = timed.run(options={"rerun": ["int8", "build"]})
    assert again["engines"][0]["sha256"] == first["engines"][0]["sha256"]
    model = graphs.cnn()
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(1.01 * onnx.numpy_helper.to_array(weight), weight.name))
    retrained = timed.use(model, graphs.images).run()
    assert "int8" in timed.ran(retrained)
    assert timed.step(retrained, "int8")["notes"]["autotune"] == timed.step(first, "int8")["notes"]["autotune"]
    timed.main("cache", "prune", "--all", "--cache-dir", timed.cache)
    assert not list(timed.cache.glob("hints/timings/*"))


def test_a_decoder_is_timed_whole(timed, run):
    manifest = run("llama", "[simplify, calibrate, int8: {autotune: true, check: false}, build, parity: {within: 99%}]")
    notes = timed.step(manifest, "int8")["notes"]["autotune"]
    assert (len(notes["trials"]), "regions" in notes) == (1, False)


def test_layers_cannot_be_both_forced_and_timed(project):
    project.fails(InputError, "`include` does not go with", "[calibrate, int8: {autotune: true, include: Conv}, build]")
