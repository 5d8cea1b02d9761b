"""`benchmark`: an engine's latency, throughput, memory and speed-up over FP32, and its whole job's items a second."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pkgutil import resolve_name
from typing import Self, cast

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from calibration.precisions import FP32
from optimizer.api import Artifact, Context, Gate, Implied, Options, Pass, Setting, Uses, Verdict
from optimizer.backends import jobs, timing
from optimizer.backends.engine import TIMED_TOKENS, BuiltEngine
from optimizer.backends.timing import Benchmark, Measurement, Times, Timing
from optimizer.core.tensors import feeds
from optimizer.data.raw import RawDataSet
from optimizer.runtime import Feed, InputError
from optimizer.runtime.batching import batch_size
from optimizer.runtime.engines import Runner, cuda
from passes import stage_inputs


class BenchmarkOptions(Options):
    min_speedup: PositiveFloat | None = None
    """Over FP32, by median latency."""
    max_latency_ms: PositiveFloat | None = None
    """The median for one batch. This and the other times are as `timing` says."""
    max_p99_ms: PositiveFloat | None = None
    """The 99th percentile for one batch."""
    min_throughput: PositiveFloat | None = None
    """Samples a second, of the engine alone."""
    min_items_per_second: PositiveFloat | None = None
    """Of the whole job, from raw items to results, as `predict` runs it."""
    max_memory_mb: PositiveFloat | None = None
    """What loading and running the engine adds: to the process on a CPU, and to the device on a GPU."""
    max_first_token_ms: PositiveFloat | None = None
    """For a model that generates, whose latency is that of 32 tokens: the median time to the first."""
    min_tokens_per_second: PositiveFloat | None = None
    """The same model's rate after the first, over the whole batch."""
    timing: Timing = "device"
    """On a GPU: whether thresholds leave out the copies to and from it, or are for a whole call from NumPy arrays."""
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
    def _check_baseline(self) -> Self:
        if self.min_speedup and not self.baseline:
            raise ValueError("`min_speedup` needs the baseline. Remove `baseline: false`.")
        return self


def prepare(options: BenchmarkOptions, setting: Setting) -> Uses:
    if options.baseline and setting.target is None:
        raise InputError(
            "after `select` there is no one target to build FP32 for. Move it before, or set `baseline: false`."
        )
    implied = {"baseline": Implied("baseline", setting.upstream.get("engine"))} if options.baseline else {}
    uses = setting.engine_uses(validation=options.data)
    if setting.data[options.data].raw:
        implied |= setting.task_step()
    elif options.min_items_per_second:
        raise InputError(
            f"`min_items_per_second` is of raw items, and data.{options.data} has none. Use `min_throughput`."
        )
    return replace(uses, implied=implied, alone=True, facts={"gates_job": bool(options.min_items_per_second)})


def _memory_in_use(gpu: bool) -> int:
    import psutil

    if gpu:
        from optimizer.runtime.engines import streams

        return streams.memory_in_use()
    return int(psutil.Process().memory_info().rss)


def _time_engines(timers: Sequence[timing.Timer], batch: int, options: BenchmarkOptions) -> Times:
    """Return the times of the first timer, which is the engine's, against those of a second, the FP32 model's."""
    samples = timing.time_interleaved(timers, seconds=options.seconds, warmup=options.warmup)
    own, *baseline = (timing.summarize(seconds, batch) for seconds in samples)
    if baseline:
        own.fp32 = baseline[0]
        own.speedup = own.fp32.p50_ms / own.p50_ms
    return own


def _measure(engines: Sequence[tuple[BuiltEngine, Runner]], feed: Feed, options: BenchmarkOptions) -> Measurement:
    batch = batch_size(feed)
    on_device = [timer for engine, runner in engines if (timer := engine.device_timer(runner, feed))]
    end_to_end = [timing.wall_clock(engine.timed_call(runner, feed)) for engine, runner in engines]
    shapes = {name: list(array.shape) for name, array in feed.items()}
    measured = Measurement(batch=batch, shapes=shapes, end_to_end=_time_engines(end_to_end, batch, options))
    if on_device:
        measured.device = _time_engines(on_device, batch, options)
        measured.counts_copies = options.timing == "end-to-end"
    measured.speedup = measured.times.speedup
    engine, runner = engines[0]
    if engine.description.generation:
        first, whole = (engine.timed_call(runner, feed, tokens) for tokens in (1, TIMED_TOKENS))
        measured.first_token_ms = _time_engines([timing.wall_clock(first)], batch, options).p50_ms
        rest = max(measured.times.p50_ms - measured.first_token_ms, 1e-6)
        measured.tokens_per_second = 1000 * batch * (cast(int, whole()) - cast(int, first())) / rest
    return measured


def _measure_job(
    engine: BuiltEngine, data: RawDataSet, options: BenchmarkOptions, context: Context
) -> tuple[float, dict[str, float]]:
    """Return the job's items a second, and each stage's share."""
    later = stage_inputs.built_stages(context)[1:]
    with jobs.load_job(engine, context.processor, data, later) as loaded:
        count = loaded.run_size(job := context.job)
        (seconds,) = jobs.time_jobs([loaded.call(job, count)], count, options.seconds)
        stages = {} if later else loaded.stage_seconds(job, count)
    return jobs.items_per_second(seconds), {name: own / sum(stages.values()) for name, own in stages.items()}


def run(options: BenchmarkOptions, context: Context) -> None:
    engine = context.inputs["engine"].engine
    data = context.data["validation"]
    sample = next(data.batches(engine.inputs)).feed
    sizes = (None, *options.batch_sizes)
    main, *others = (feeds.typical_feed(sample, engine.inputs, engine.profiles, size) for size in sizes)
    gpu = engine.definition.gpu
    # The runtime's library is imported first, so that its memory is not counted as the engine's.
    resolve_name(engine.definition.runner)
    if gpu:
        cuda.use(engine.target.index or 0)
    with ExitStack() as stack:
        before = _memory_in_use(gpu)
        runners = [(engine, stack.enter_context(closing(engine.load())))]
        engine.timed_call(runners[0][1], main)()
        memory = max(_memory_in_use(gpu) - before, 0) / 1e6
        fp32 = context.inputs.get("baseline")
        is_baseline = fp32 is not None and fp32.digest == context.inputs["engine"].digest
        if fp32 is not None and not is_baseline:
            baseline = fp32.engine
            runners.append((baseline, stack.enter_context(closing(baseline.load()))))
        measured = _measure(runners, main, options)
        sweep = [_measure(runners, feed, options) for feed in others]
    for each in (measured, *sweep) if is_baseline else ():
        each.speedup = 1.0
        for times in filter(None, (each.end_to_end, each.device)):
            times.fp32, times.speedup = times.model_copy(), 1.0
    found = Benchmark(**measured.to_json(), memory_mb=memory, sweep=sweep)
    # Generating whole texts takes long, so it is timed only for a gate.
    if isinstance(data, RawDataSet) and (context.facts["gates_job"] or not engine.generation):
        try:
            found.items_per_second, found.stages = _measure_job(engine, data, options, context)
        except jobs.JobError as error:
            context.warnings.append(str(error))
    context.describe("gate", **found.to_json())


def _fp32_caveats(found: Benchmark, artifacts: Mapping[str, Artifact]) -> list[str]:
    engine = artifacts["engine"].engine.description
    if found.speedup is None or (engine.asked == FP32.name and not engine.pruned):
        return []
    caveats, growth = [], engine.bytes / artifacts["baseline"].engine.description.bytes
    if round(found.speedup, 2) < 1:
        caveats.append(f"it is slower than FP32 here ({found.speedup:.2f}x). `goal` publishes whichever is faster")
    if round(growth, 2) > 1:
        caveats.append(f"it is larger than FP32 ({growth:.2f}x)")
    return caveats


def judge(options: BenchmarkOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    found = Benchmark.model_validate(artifacts["gate"].meta)
    measured = {
        "min_speedup": found.speedup,
        "max_latency_ms": found.times.p50_ms,
        "max_p99_ms": found.times.p99_ms,
        "min_throughput": found.times.throughput,
        "min_items_per_second": found.items_per_second,
        "max_memory_mb": found.memory_mb,
        "max_first_token_ms": found.first_token_ms,
        "min_tokens_per_second": found.tokens_per_second,
    }
    gates = []
    for option, value in measured.items():
        if limit := getattr(options, option):
            if value is None and option == "min_items_per_second":
                raise InputError(f"`{option}` needs a job that `predict` can run on the data. Try it on a sample.")
            if value is None:
                raise InputError(f"`{option}` is for a model that generates. Remove it.")
            bound, _, name = option.partition("_")
            gates.append(Gate.limit(name, value, "max" if bound == "max" else "min", limit, option))
    return Verdict(gates, {"benchmark": found.to_json()}, _fp32_caveats(found, artifacts))


PASS = Pass(
    BenchmarkOptions,
    run,
    takes=("engine",),
    may_take=("fold", "job"),
    gives=("gate",),
    prepare=prepare,
    judge=judge,
    unkeyed=("data", *(name for name in BenchmarkOptions.model_fields if name.startswith(("min_", "max_")))),
)
