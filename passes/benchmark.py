"""`benchmark`: latency, throughput, memory, and the speed-up over FP32 on the same target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from optimizer.api import Artifact, Context, Gate, Implied, Options, Pass, Setting, Uses, Verdict
from optimizer.backends import Runner, timing
from optimizer.errors import InputError
from optimizer.system import cuda
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Feed

_THRESHOLDS = ("min_speedup", "max_latency_ms", "max_p99_ms", "min_throughput", "max_memory_mb")


class BenchmarkOptions(Options):
    min_speedup: PositiveFloat | None = None
    """Over FP32, by median latency."""
    max_latency_ms: PositiveFloat | None = None
    """The median for one batch. On a GPU, this and the other times are on the device, without copies."""
    max_p99_ms: PositiveFloat | None = None
    """The 99th percentile for one batch."""
    min_throughput: PositiveFloat | None = None
    """Samples a second."""
    max_memory_mb: PositiveFloat | None = None
    """What loading and running the engine adds: to the process on a CPU, and to the device on a GPU."""
    batch_sizes: tuple[PositiveInt, ...] = ()
    """More batch sizes to time. Thresholds apply to the first profile's `opt`, or else to the data's batch."""
    seconds: PositiveFloat | None = None
    """For each measurement. The default is 1 s, or as long as 20 runs of each engine take."""
    warmup: int = Field(3, ge=0)
    """Runs that are not counted."""
    baseline: bool = True
    """Build the FP32 model too, and take turns with it."""
    data: str = "validation"
    """The data set whose first batch is timed."""

    @model_validator(mode="after")
    def _comparable(self) -> BenchmarkOptions:
        if self.min_speedup and not self.baseline:
            raise ValueError("`min_speedup` needs the baseline. Remove `baseline: false`.")
        return self


def prepare(options: BenchmarkOptions, setting: Setting) -> Uses:
    if options.baseline and setting.target is None:
        raise InputError(
            "after `select` there is no one target to build FP32 for. Move it before, or set `baseline: false`."
        )
    implied = {"baseline": Implied("baseline", setting.upstream.get("engine"))} if options.baseline else {}
    return replace(
        setting.engine_uses(), data={"validation": setting.data_set(options.data)}, implied=implied, alone=True
    )


def _memory(gpu: bool) -> int:
    import psutil

    return cuda.memory_in_use() if gpu else int(psutil.Process().memory_info().rss)


def _measure(runners: Sequence[Runner], feed: Feed, options: BenchmarkOptions) -> dict[str, Any]:
    batch = feeds.batch_size(feed)
    result: dict[str, Any] = {"batch": batch, "shapes": {name: list(array.shape) for name, array in feed.items()}}
    ways = {"end_to_end": [timing.wall_clock(partial(runner.run, feed)) for runner in runners]}
    ways["device"] = [timer for runner in runners if (timer := runner.resident(feed))]
    for way, timers in ways.items():
        if timers:
            own, *fp32 = (
                timing.summarize(s, batch)
                for s in timing.take_turns(timers, seconds=options.seconds, warmup=options.warmup)
            )
            result[way] = own | ({"fp32": fp32[0], "speedup": fp32[0]["p50_ms"] / own["p50_ms"]} if fp32 else {})
            result["speedup"] = result[way].get("speedup")
    return result


def run(options: BenchmarkOptions, context: Context) -> None:
    from optimizer.backends import backend

    engine, *baseline = (a.engine for kind in ("engine", "baseline") if (a := context.inputs.get(kind)))
    sample = next(context.data["validation"].batches(engine.inputs)).feed
    main, *others = (
        feeds.typical(sample, engine.inputs, engine.profiles, size) for size in (None, *options.batch_sizes)
    )
    gpu = engine.target.runtime.gpu
    # The runtime's own libraries are not the engine's memory.
    backend(engine.target)
    if gpu:
        cuda.use(engine.target.index or 0)
    with ExitStack() as stack:
        before = _memory(gpu)
        runners = [stack.enter_context(closing(engine.load()))]
        runners[0].run(main)
        memory = max(_memory(gpu) - before, 0) / 1e6
        runners += [stack.enter_context(closing(other.load())) for other in baseline]
        measured = _measure(runners, main, options)
        context.describe(
            "gate", **measured, memory_mb=memory, sweep=[_measure(runners, feed, options) for feed in others]
        )


def judge(options: BenchmarkOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    found = artifacts["gate"].meta
    times = found.get("device") or found["end_to_end"]
    values = (found["speedup"], times["p50_ms"], times["p99_ms"], times["throughput"], found["memory_mb"])
    gates = [
        Gate.limit(key[4:], value, key[:3], threshold, key)
        for key, value in zip(_THRESHOLDS, values, strict=True)
        if (threshold := getattr(options, key)) is not None
    ]
    return Verdict(gates, {"benchmark": found})


PASS = Pass(
    BenchmarkOptions, run, takes=("engine",), gives=("gate",), prepare=prepare, judge=judge, unkeyed=_THRESHOLDS
)
