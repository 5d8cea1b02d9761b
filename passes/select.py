"""`select`: the fastest or the smallest of the engines that passed their gates, across precisions and targets."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import Annotated, Literal, Self, cast

from pydantic import PositiveFloat, PositiveInt, model_validator

from calibration.precisions import PRECISIONS
from optimizer.api import Context, Options, Pass, Setting, Uses, job_name
from optimizer.backends import jobs, timing
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import Timing
from optimizer.core.options import AnyCase
from optimizer.core.tensors import feeds
from optimizer.data.raw import RawDataSet
from optimizer.runtime import InputError
from optimizer.runtime.batching import batch_size


class SelectOptions(Options):
    minimize: Annotated[Literal["latency", "size"], AnyCase] = "latency"
    """A gain in latency that is within the timing noise goes to the more precise engine."""
    maximize: Annotated[Literal["throughput"], AnyCase] | None = None
    """In place of `minimize`: the whole job's items a second, from raw items. Each engine needs a `tune`."""
    timing: Timing = "device"
    """Among GPU engines: whether to leave out the copies, or to time whole calls from NumPy arrays."""
    batch_size: PositiveInt | None = None
    """The batch to time. The default is each engine's first `opt` shape, or else the data's batch."""
    seconds: PositiveFloat | None = None
    """For the whole comparison. The default is 1 s, or as long as 20 runs of each engine take."""
    data: str | None = None
    """The data set whose first batch is timed. The default is `tuning`, `calibration` or `validation`."""

    @model_validator(mode="after")
    def _check_one_aim(self) -> Self:
        if self.maximize and (others := sorted(self.model_fields_set & {"minimize", "timing", "batch_size"})):
            raise ValueError(f"`{others[0]}` does not go with `maximize`, which times the whole job. Remove one.")
        return self


def prepare(options: SelectOptions, setting: Setting) -> Uses:
    name = options.data or setting.tuning_data or "validation"
    if options.maximize:
        name = setting.data_set(options.data) if options.data else setting.job_data
        if not setting.data[name].raw:
            raise InputError(f"`maximize` times raw items, and data.{name} has none. Use `minimize: latency`.")
    return replace(setting.engine_uses(sample=name), alone=True)


def mean_bits(engine: BuiltEngine) -> float:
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


def _time_jobs(engines: Mapping[str, BuiltEngine], options: SelectOptions, context: Context) -> dict[str, list[float]]:
    """Return the seconds an item, for each run of each engine's job."""
    if untuned := [name for name in engines if job_name(name) not in context.inputs]:
        raise InputError(f"`maximize` compares tuned jobs, and {untuned[0]} has none. Put `tune` after its `build`.")
    context.notes["timed"] = "from raw items"
    with ExitStack() as stack:
        loaded = []
        for name, engine in engines.items():
            tuned, data = context.inputs[job_name(name)], cast("RawDataSet", context.data["sample"])
            job = stack.enter_context(jobs.load_job(engine, tuned.processor, data))
            loaded.append((job, tuned.job or engine.untuned_job))
        count = max(job.run_size(settings) for job, settings in loaded)
        samples = jobs.time_jobs([job.call(settings, count) for job, settings in loaded], count, options.seconds or 2)
    return dict(zip(engines, samples, strict=True))


def _take(winner: str, context: Context) -> None:
    context.unchanged["engine"] = winner
    if job_name(winner) in context.inputs:
        context.unchanged["job"] = job_name(winner)
    else:
        context.describe("job")


def run(options: SelectOptions, context: Context) -> None:
    if choice := context.inputs.get("choice"):
        # Of `stages`, one step has chosen for all.
        _take(next(name for name, each in context.inputs.items() if each.digest in choice.meta["engines"]), context)
        context.notes |= {key: choice.meta[key] for key in ("milliseconds", "failures")}
        context.notes["minimized"] = "size" if options.minimize == "size" else "stages"
        return
    names = context.inputs.keys() - set(map(job_name, context.inputs))
    by_precision = sorted((n for n in context.inputs if n in names), key=lambda n: -mean_bits(context.inputs[n].engine))
    engines = {name: context.inputs[name].engine for name in by_precision}
    seconds = (_time_jobs if options.maximize else _time_each)(engines, options, context)
    smallest = min(engines, key=lambda name: engines[name].description.bytes)
    _take(smallest if options.minimize == "size" else fastest(seconds), context)
    # By digest, since a cached result must hold whatever the engines are called next time.
    context.notes["milliseconds"] = {context.inputs[name].digest: 1000 * median(runs) for name, runs in seconds.items()}
    context.notes["minimized"] = "job" if options.maximize else options.minimize


PASS = Pass(SelectOptions, run, gives=("engine", "job"), gathers=True, prepare=prepare, unkeyed=("data",))
