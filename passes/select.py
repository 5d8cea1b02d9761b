"""`select`: the fastest or the smallest of the engines that passed their gates, across precisions and targets."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from calibration.precisions import PRECISIONS
from optimizer.api import Context, Options, Pass, Setting, Uses
from optimizer.backends import timing
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import Timing
from optimizer.core.options import AnyCase
from optimizer.core.tensors import feeds
from optimizer.runtime.batching import batch_size


class SelectOptions(Options):
    minimize: Annotated[Literal["latency", "size"], AnyCase] = "latency"
    """A gain in latency that is within the timing noise goes to the more precise engine."""
    timing: Timing = "device"
    """Among GPU engines: whether to leave out the copies, or to time whole calls from NumPy arrays."""
    batch_size: PositiveInt | None = None
    """The batch to time. The default is each engine's first `opt` shape, or else the data's batch."""
    seconds: PositiveFloat | None = None
    """For the whole comparison. The default is 1 s, or as long as 20 runs of each engine take."""
    data: str | None = None
    """The data set whose first batch is timed. The default is `tuning`, `calibration` or `validation`."""


def prepare(options: SelectOptions, setting: Setting) -> Uses:
    return replace(setting.engine_uses(sample=options.data or setting.tuning_data or "validation"), alone=True)


def _mean_bits(engine: BuiltEngine) -> float:
    """Return the mean width of the precisions that its compute was asked to have."""
    layers = [layer for layer in engine.description.layers if layer.asked in PRECISIONS]
    bits = sum(layer.share * PRECISIONS[layer.asked].bits for layer in layers)
    return round(bits, 3) or PRECISIONS[engine.description.asked].bits


def fastest(seconds: Mapping[str, Sequence[float]]) -> str:
    """Return the first engine that no other is clearly faster than."""
    beaten = {name for name, own in seconds.items() if any(timing.clearly_faster(x, own) for x in seconds.values())}
    return next(name for name in seconds if name not in beaten)


def _time_each(engines: Mapping[str, BuiltEngine], options: SelectOptions, context: Context) -> dict[str, list[float]]:
    """Return the seconds a sample, for each run of each engine."""
    # Copies count only when a CPU is in the race, which makes none.
    resident = options.timing == "device" and all(engine.definition.gpu for engine in engines.values())
    context.notes["timed"] = "on the device" if resident else "end to end"
    timers, sizes = [], []
    with ExitStack() as stack:
        for engine in engines.values():
            sample = next(context.data["sample"].batches(engine.inputs)).feed
            feed = feeds.typical_feed(sample, engine.inputs, engine.profiles, options.batch_size)
            runner = stack.enter_context(closing(engine.load()))
            on_device = engine.device_timer(runner, feed) if resident else None
            timers.append(on_device or timing.wall_clock(engine.timed_call(runner, feed)))
            sizes.append(batch_size(feed))
        samples = timing.time_interleaved(timers, seconds=options.seconds, warmup=3)
    return {name: [run / size for run in runs] for name, runs, size in zip(engines, samples, sizes, strict=True)}


def run(options: SelectOptions, context: Context) -> None:
    by_precision = sorted(context.inputs, key=lambda name: -_mean_bits(context.inputs[name].engine))
    engines = {name: context.inputs[name].engine for name in by_precision}
    seconds = _time_each(engines, options, context)
    smallest = min(engines, key=lambda name: engines[name].description.bytes)
    context.unchanged["engine"] = smallest if options.minimize == "size" else fastest(seconds)
    # By digest, since a cached result must hold whatever the engines are called next time.
    context.notes["milliseconds"] = {context.inputs[name].digest: 1000 * median(runs) for name, runs in seconds.items()}
    context.notes["minimized"] = options.minimize


PASS = Pass(SelectOptions, run, gives=("engine",), gathers=True, prepare=prepare, unkeyed=("data",))
