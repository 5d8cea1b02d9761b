"""`select`: the fastest of the engines that passed their gates, across precisions and targets."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from statistics import median

from pydantic import PositiveFloat, PositiveInt

from optimizer.api import Context, Options, Pass, Setting, Uses
from optimizer.backends import timing
from optimizer.tensors import feeds


class SelectOptions(Options):
    batch_size: PositiveInt | None = None
    """The batch to time. The default is each engine's first `opt` shape, or else the data's batch."""
    seconds: PositiveFloat | None = None
    """For the whole comparison. The default is 1 s, or as long as 20 runs of each engine take."""
    data: str | None = None
    """The data set whose first batch is timed. The default is `tuning`, `calibration` or `validation`."""


def prepare(options: SelectOptions, setting: Setting) -> Uses:
    return replace(setting.engine_uses(sample=options.data or setting.tuning_data or "validation"), alone=True)


def run(options: SelectOptions, context: Context) -> None:
    engines = {name: artifact.engine for name, artifact in context.inputs.items()}
    # Copies count only when a CPU is in the race, which makes none.
    resident = all(engine.target.runtime.gpu for engine in engines.values())
    timers, sizes = [], []
    with ExitStack() as stack:
        for engine in engines.values():
            sample = next(context.data["sample"].batches(engine.inputs)).feed
            feed = feeds.typical(sample, engine.inputs, engine.profiles, options.batch_size)
            runner = stack.enter_context(closing(engine.load()))
            on_device = runner.resident(feed) if resident else None
            timers.append(on_device or timing.wall_clock(partial(runner.run, feed)))
            sizes.append(feeds.batch_size(feed))
        samples = timing.take_turns(timers, seconds=options.seconds, warmup=3)
    times = {name: 1000 * median(seconds) / size for name, seconds, size in zip(engines, samples, sizes, strict=True)}
    context.unchanged["engine"] = min(times, key=times.__getitem__)
    # By digest, since a cached result must hold whatever the engines are called next time.
    context.notes["milliseconds"] = {context.inputs[name].digest: time for name, time in times.items()}
    context.notes["timed"] = "on the device" if resident else "end to end"


PASS = Pass(SelectOptions, run, gives=("engine",), gathers=True, prepare=prepare)
