"""`profile`: each layer's time in the built engine, for the report and as a Chrome trace."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import accumulate

from pydantic import PositiveInt

from optimizer.api import TRACE, Artifact, Context, Options, Pass, Setting, Uses, Verdict
from optimizer.backends import builder_of
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import LayerTime
from optimizer.core.system.targets import Target
from optimizer.core.tensors import feeds
from optimizer.runtime import Feed, InputError
from optimizer.runtime.generation import with_decoder_mask


class ProfileOptions(Options):
    runs: PositiveInt = 20
    """How many runs each layer's time is taken from."""
    batch_size: PositiveInt | None = None
    """The batch to time. The default is the first profile's `opt`, or else the data's batch."""
    data: str = "validation"
    """The data set whose first batch is timed."""


def _require_profiler(target: Target) -> None:
    if builder_of(target.definition).profile is None:
        raise InputError(f"{target.backend} does not tell its layers' times. Give this entry a `target` that does.")


def prepare(options: ProfileOptions, setting: Setting) -> Uses:
    if setting.target:
        _require_profiler(setting.target)
    return replace(setting.engine_uses(validation=options.data), alone=True)


def _time_layers(engine: BuiltEngine, feed: Feed, runs: int) -> list[LayerTime]:
    """Return each layer's time: an encoder's first, and then its decoder's."""
    measure, found = builder_of(engine.definition).profile, []
    assert measure is not None
    for graph in engine.stages:
        own = {tensor.name: feed[tensor.name] for tensor in graph.inputs}
        found += measure(graph, own, runs)
        if graph.folder != engine.stages[-1].folder:
            with closing(graph.load()) as runner:
                feed = with_decoder_mask(feed) | runner.run(own)
    return found


def _chrome_trace(layers: Sequence[LayerTime], engine: BuiltEngine) -> str:
    """Return one typical run, with the layers end to end, in the format that Perfetto and chrome://tracing open."""
    built = {layer.name: layer.built for layer in engine.description.layers}
    starts = accumulate((layer.ms for layer in layers), initial=0.0)
    events = [
        {
            "name": layer.title,
            "cat": layer.kind,
            "ph": "X",
            "ts": 1000 * start,
            "dur": 1000 * layer.ms,
            "pid": 0,
            "tid": 0,
            "args": {"layer": layer.name, "precision": [built[node] for node in layer.nodes if node in built]},
        }
        for layer, start in zip(layers, starts, strict=False)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def run(options: ProfileOptions, context: Context) -> None:
    engine = context.inputs["engine"].engine
    _require_profiler(engine.target)
    sample = next(context.data["validation"].batches(engine.inputs)).feed
    feed = feeds.typical_feed(sample, engine.inputs, engine.profiles, options.batch_size)
    layers = _time_layers(engine, feed, options.runs)
    (context.output("gate") / TRACE).write_text(_chrome_trace(layers, engine), encoding="utf-8")
    context.describe("gate", profile=[layer.to_json() for layer in layers])


def judge(options: ProfileOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    return Verdict([], artifacts["gate"].meta)


PASS = Pass(ProfileOptions, run, takes=("engine",), gives=("gate",), prepare=prepare, judge=judge, unkeyed=("data",))
