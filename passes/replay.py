"""`replay`: a published engine's outputs on this host, for `optimize verify --run`."""

from __future__ import annotations

from contextlib import closing

from optimizer.api import Context, Options, Pass
from optimizer.tensors import arrays, feeds


def run(options: Options, context: Context) -> None:
    engine, samples = context.inputs["engine"].engine, context.facts["samples"]
    if samples:
        feed = next(arrays.read(samples))
    else:
        feed = feeds.typical(next(feeds.trial_feeds(engine.inputs)), engine.inputs, engine.profiles)
    with closing(engine.load()) as runner, arrays.writing(context.output("outputs") / "outputs") as write:
        write(engine.fitted(runner)(feed))


PASS = Pass(Options, run, takes=("engine",), gives=("outputs",), internal=True)
