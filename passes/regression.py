"""`regression`: the engine against the release in production, in accuracy, latency and size.

The baseline's stored figures are never used. Its engine runs again, here and on the same samples, taking turns.
Where the two releases prepare or decode otherwise, each starts from the raw samples and is judged by their labels.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat

from calibration.precisions import INT8
from optimizer.api import Artifact, Context, Gate, Pass, Setting, Uses, Verdict
from optimizer.backends import jobs, timing
from optimizer.backends.description import EngineDescription
from optimizer.backends.engine import BuiltEngine
from optimizer.core.tensors import feeds
from optimizer.data import DataSet
from optimizer.data.images import Images
from optimizer.data.raw import RawDataSet
from optimizer.evaluation import reference
from optimizer.evaluation.limits import Floor, NonNegative
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.reference import Reference
from optimizer.evaluation.tolerances import TOLERANCES
from optimizer.release.reading import read_manifest
from optimizer.runtime import Feed, InputError, Signature
from optimizer.runtime.batching import batch_size, rebatch
from optimizer.runtime.engines import Runner
from optimizer.runtime.job import JobSettings
from optimizer.runtime.metrics import Tolerance
from optimizer.runtime.preprocess import Batch
from optimizer.runtime.processor import Processor
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.embedding import Embedding
from passes import index_check, parity
from passes.baseline_release import (
    BaselineFacts,
    baseline_batches,
    baseline_job,
    baseline_processor,
    choose_engine,
    describe_baseline,
    with_baseline,
)
from passes.parity import AccuracyOptions, ParityOptions

if TYPE_CHECKING:
    from optimizer.evaluation.evaluation import Evaluation
    from optimizer.evaluation.recording import Recording

_DEFAULT_DROP = 0.01
# The baseline's evaluation: beside the new model's reference, or by itself.
_ALIKE, APART = "baseline", "apart"
_UNLABELLED = "the baseline prepares or decodes samples otherwise, and there are no labels to say which is better"


class RegressionOptions(AccuracyOptions):
    metrics: Metrics | None = None
    """`max_drop` is from the baseline's score. The default is one point, on the scores that `parity` gates."""
    max_slowdown: NonNegative | None = 0.1
    """The most that median latency may grow, and the whole job's time for raw items, as a share of the baseline's.
    `null` turns both gates off."""
    max_growth: NonNegative | None = 0.1
    """The same for the size of the engine's files."""
    reindex: bool = False
    """For an embedder: the documents are embedded again when it is deployed, so its queries need not work in an index
    that the baseline built."""
    engine: str | None = None
    """The baseline's engine. The default has the same id, or else the same backend."""
    seconds: PositiveFloat | None = None
    """For timing both. The default is 1 s, or as long as 20 runs of each take."""


def inherit(options: RegressionOptions, gate: ParityOptions) -> RegressionOptions:
    names = (gate.model_fields_set & AccuracyOptions.model_fields.keys()) - options.model_fields_set
    given = {name: getattr(gate, name) for name in names}
    if "metrics" in given:
        given["metrics"] = gate.metrics and gate.metrics.as_drops(_DEFAULT_DROP)
    return options.model_copy(update=given)


def prepare(options: RegressionOptions, setting: Setting) -> Uses:
    uses = parity.prepare(options, setting)
    if setting.baseline is None:
        return replace(uses, facts=BaselineFacts())
    chosen = choose_engine(read_manifest(setting.baseline).engines, options.engine, setting)
    facts = describe_baseline(chosen, setting.baseline)
    return replace(with_baseline(uses, facts, setting), facts=replace(facts, measuring=uses.facts))


def judge_accuracy(
    options: RegressionOptions, evaluations: Mapping[str, Evaluation], unlabelled: str = _UNLABELLED
) -> Verdict:
    """`unlabelled` is the caveat for a baseline that was judged apart, on data that has no labels."""
    from optimizer.evaluation import defaults, gates, lost_classes, summary

    new, old = evaluations["engine"], evaluations.get(_ALIKE) or evaluations[APART]
    if old.non_finite:
        raise InputError("the baseline gives NaN or infinity on this data, so the two do not compare.")
    measured = {"metrics": summary.figures(old, [])}
    scores = None if options.metrics else defaults.label_metrics(TOLERANCES[INT8.name], new)
    metrics = options.metrics or (scores and scores.as_drops(_DEFAULT_DROP))
    judged, caveats = lost_classes.gates(new, old, options.may_lose), []
    if metrics is None and APART in evaluations:
        caveats = [unlabelled]
    elif new.non_finite:
        judged = [gates.finite_gate(new)]
    else:
        metrics = metrics or Metrics.of([("cosine", Floor(max_drop=_DEFAULT_DROP))])
        judged = gates.judge(metrics, new, options.confidence, before=old) + judged
    named = [
        replace(
            gate,
            name=f"baseline_{gate.name}",
            failure=f"against the baseline, {gate.failure}",
            details=gate.details | {"cause": "baseline"},
        )
        for gate in judged
    ]
    return Verdict(named, measured, caveats + (gates.caveats(metrics, named) if metrics else []))


def _open_recording(options: RegressionOptions, artifacts: Mapping[str, Artifact], folder: Path) -> Recording:
    from optimizer.evaluation.recording import Recording

    judge = partial(judge_accuracy, options)
    return Recording(folder, parity.reference_for(artifacts), options.request(artifacts), judge)


def _record_apart(recording: Recording, task: Task, run: Callable[[Feed], Feed], batches: Iterable[Batch]) -> None:
    """Record the baseline as its own reference, since its outputs need not line up with the new model's."""
    from optimizer.evaluation.recording import Recording

    with tempfile.TemporaryDirectory() as scratch:
        sizes = reference.write(Path(scratch), run, batches)
        own = Reference(
            Path(scratch), recording.reference.description.model_copy(update={"sizes": sizes, "corners": []})
        )
        outputs = own.read(reference.OUTPUTS)
        apart = Recording(recording.folder, own, replace(recording.request, task=task), recording.judge)
        apart.record({APART: lambda _: next(outputs)}, lambda: [{}] * len(sizes), corners=False)


def _require_same_tensors(new: EngineDescription, old: EngineDescription, sides: Iterable[str]) -> None:
    for side in sides:
        ours, theirs = ({(t.name, t.dtype) for t in getattr(described, side)} for described in (new, old))
        if ours != theirs:
            raise InputError(
                f"the baseline's {side} are {sorted(theirs)}, and these are {sorted(ours)}, so they do not compare."
            )


def _measure_latencies(
    engines: Sequence[BuiltEngine], runners: Sequence[Runner], given: Sequence[Feed], seconds: float | None
) -> list[float]:
    """Return milliseconds on the first engine's typical shape, or on as much of that batch as both take whole."""
    typical = feeds.typical_feed(given[0], engines[0].inputs, engines[0].profiles)
    size = batch_size(typical)
    other = typical if given[1] is given[0] else feeds.resize_batch(given[1], size)
    other = next(rebatch(other, engines[1].inputs, engines[1].profiles))[0]
    feed = feeds.resize_batch(typical, batch_size(other))
    whole = next(rebatch(feed, engines[0].inputs, engines[0].profiles))[0] is feed
    sides = list(zip(engines, runners, (feed, other), strict=True))
    resident = [timer for engine, runner, own in sides if whole and (timer := engine.device_timer(runner, own))]
    calls = (e.timed_call(runner, own) if whole else partial(e.batched_runner(runner), own) for e, runner, own in sides)
    timers = resident if len(resident) == 2 else list(map(timing.wall_clock, calls))
    return [1000 * median(times) for times in timing.time_interleaved(timers, seconds=seconds, warmup=3)]


def _as_shipped(
    run: Callable[[Feed], Feed], engine: BuiltEngine, job: JobSettings, data: DataSet, inputs: Signature
) -> Callable[[Feed], Feed]:
    """Return `run`, which is given the data's batches in turn, on the pixels of the job's own decoder instead."""
    if job.decoder == "pillow" or not isinstance(data, Images):
        return run
    batches = jobs.with_decoder(data, job, engine).batches(inputs)
    return lambda _: run(next(batches).feed)


def _measure_jobs(baseline: BuiltEngine, options: RegressionOptions, context: Context[BaselineFacts]) -> dict[str, Any]:
    """Return both jobs' items a second, where both take the data's raw items and neither generates."""
    engine, data = context.inputs["engine"].engine, context.data["validation"]
    if not isinstance(data, RawDataSet) or context.facts.task is None or engine.generation or baseline.generation:
        return {}
    if (processor := Processor.load(context.facts.task)).preprocessor.kind != data.kind:
        return {}
    with jobs.load_job(engine, context.processor, data) as new, jobs.load_job(baseline, processor, data) as old:
        count, old_job = new.run_size(context.job), baseline_job(baseline, context)
        calls = new.call(context.job, count), old.call(old_job, count)
        ours, theirs = jobs.time_jobs(calls, count, options.seconds or 1)
    rates = list(map(jobs.items_per_second, (ours, theirs)))
    same_work = processor == context.processor and old_job.decoder == context.job.decoder
    return {"items_per_second": rates, "job_differs": timing.clearly_faster(theirs, ours), "same_work": same_work}


def _blame_baseline(run: Callable[[Feed], Feed]) -> Callable[[Feed], Feed]:
    def call(feed: Feed) -> Feed:
        try:
            return run(feed)
        except Exception as error:
            raise InputError(f"the baseline cannot run on this data, so the two do not compare: {error}") from error

    return call


def run(options: RegressionOptions, context: Context[BaselineFacts]) -> None:
    if context.facts.folder is None:
        context.describe("gate", baseline=None)
        return
    data = context.data["validation"]
    engines = [context.inputs["engine"].engine, context.facts.engine]
    own, baseline = (engine.description for engine in engines)
    recording = _open_recording(options, context.inputs, context.output("gate"))
    processor = baseline_processor(baseline, context)
    if processor is None:
        _require_same_tensors(own, baseline, ("inputs", "outputs"))
    elif not recording.request.scored_by:
        _require_same_tensors(own, baseline, ("outputs",))

    def batches() -> Iterator[Feed]:
        return (batch.feed for batch in data.batches(recording.reference.inputs))

    with ExitStack() as stack:
        runners = [stack.enter_context(closing(engine.load())) for engine in engines]
        inputs = recording.reference.inputs
        new, old = engines[0].batched_runner(runners[0]), _blame_baseline(engines[1].batched_runner(runners[1]))
        tasks = context.processor.task, (processor or context.processor).task
        if not (options.reindex or options.postprocess) and all(isinstance(task, Embedding) for task in tasks):
            new, old = stack.enter_context(
                index_check.measuring((new, old), tasks, recording.reference, recording.folder)
            )
        sides = {"engine": _as_shipped(new, engines[0], context.job, data, inputs)}
        first = theirs = next(batches())
        if processor is None:
            sides[_ALIKE] = _as_shipped(old, engines[1], baseline_job(engines[1], context), data, inputs)
        else:
            prepared = baseline_batches(engines[1], processor, context)
            theirs = next(baseline_batches(engines[1], processor, context)).feed
            # The user's functions decode both engines alike, and need both beside one reference.
            if recording.request.functions:
                sides[_ALIKE] = lambda _: old(next(prepared).feed)
            else:
                _record_apart(recording, processor.task, old, prepared)
        context.reusable = recording.record(sides, batches, corners=False)
        latencies = _measure_latencies(engines, runners, (first, theirs), options.seconds)
    same = (own.sha256, own.bytes, own.settings) == (baseline.sha256, baseline.bytes, baseline.settings)
    measured = {"id": context.facts.id, "sha256": baseline.sha256, "bytes": baseline.bytes, "latency_ms": latencies[1]}
    try:
        timed = _measure_jobs(engines[1], options, context)
    except jobs.JobError as error:
        timed = {}
        context.warnings.append(str(error))
    context.describe(
        "gate", baseline=measured, latency_ms=latencies[0], same=same, allowed=vars(baseline.tolerance), **timed
    )


def job_gates(ours: float, theirs: float, options: RegressionOptions, *, certain: bool) -> list[Gate]:
    """Threads make a job's time noisier than an engine's, so it fails only if it is `certain` to be slower."""
    if options.max_slowdown is None:
        return []
    gate = Gate.limit(
        "baseline_job_slowdown", theirs / ours - 1, "max", options.max_slowdown, "regression.max_slowdown"
    )
    return [gate if certain else replace(gate, judged=min(gate.value, 0))]


def judge(options: RegressionOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    found = artifacts["gate"].meta
    if found["baseline"] is None:
        return Verdict([], caveats=["not compared with a release in production, since there is no `--baseline`"])
    accuracy = _open_recording(options, artifacts, artifacts["gate"].folder).verdict()
    engine = artifacts["engine"].engine.description
    allowed = max(engine.tolerance, Tolerance(**found["allowed"]), key=lambda each: each.relative_error)
    index = index_check.judge(artifacts["gate"].folder, options.metrics, allowed, options.confidence)
    judged = [*accuracy.gates, *index.gates]
    growth = {
        # The same bytes with the same settings differ only by noise.
        "slowdown": 0 if found["same"] else found["latency_ms"] / found["baseline"]["latency_ms"] - 1,
        "growth": engine.bytes / found["baseline"]["bytes"] - 1,
    }
    for name, value in growth.items():
        if (limit := getattr(options, f"max_{name}")) is not None:
            judged.append(Gate.limit(f"baseline_{name}", value, "max", limit, f"regression.max_{name}"))
    measured = found["baseline"] | accuracy.measured | {"engine_latency_ms": found["latency_ms"]}
    if "items_per_second" in found:
        ours, theirs = found["items_per_second"]
        measured |= {"items_per_second": theirs, "engine_items_per_second": ours}
        certain = found["job_differs"] and not (found["same"] and found["same_work"])
        judged += job_gates(ours, theirs, options, certain=certain)
    return Verdict(judged, {"baseline": measured | index.measured}, [*accuracy.caveats, *index.caveats])


PASS = Pass(
    RegressionOptions,
    run,
    takes=("engine",),
    may_take=("fold", "job"),
    gives=("gate",),
    traits=parity.traits,
    prepare=prepare,
    check=parity.check,
    inherit=inherit,
    judge=judge,
    unkeyed=(*parity.UNKEYED, "max_slowdown", "max_growth", "engine"),
)
