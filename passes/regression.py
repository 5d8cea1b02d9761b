"""`regression`: the engine against the release in production, in accuracy, latency and size.

The baseline's stored figures are never used. Its engine runs again, here and on the same samples, taking turns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from pydantic import PositiveFloat

from optimizer.api import Artifact, Context, Gate, Pass, Setting, Uses, Verdict
from optimizer.backends import Engine, timing
from optimizer.backends.description import EngineDescription
from optimizer.errors import InputError
from optimizer.metrics.limits import Floor, Metrics, NonNegative
from optimizer.release.loading import engine_problems, pick, published_engine, read_manifest
from optimizer.release.manifest import EngineEntry
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Feed
from passes import parity
from passes.parity import AccuracyOptions, Measuring, ParityOptions

if TYPE_CHECKING:
    from optimizer.metrics.evaluation import Evaluation
    from optimizer.metrics.recording import Recording

_DROP = 0.01


class RegressionOptions(AccuracyOptions):
    metrics: Metrics | None = None
    """`max_drop` is from the baseline's score. The default is one point, on the scores that `parity` gates."""
    max_slowdown: NonNegative | None = 0.1
    """The most that median latency may grow, as a share of the baseline's. `null` turns this gate off."""
    max_growth: NonNegative | None = 0.1
    """The same for the size of the engine's files."""
    engine: str | None = None
    """The baseline's engine. The default has the same id, or else the same backend."""
    seconds: PositiveFloat | None = None
    """For timing both. The default is 1 s, or as long as 20 runs of each take."""


@dataclass(frozen=True)
class RegressionFacts:
    """The baseline's engine. Without `--baseline` it has no folder."""

    folder: Path | None = None
    id: str = ""
    # An `EngineDescription` as JSON.
    description: dict[str, Any] = field(default_factory=dict)
    measuring: Measuring | None = None


def inherit(options: RegressionOptions, gate: ParityOptions) -> RegressionOptions:
    names = (gate.model_fields_set & AccuracyOptions.model_fields.keys()) - options.model_fields_set
    given = {name: getattr(gate, name) for name in names}
    if "metrics" in given:
        given["metrics"] = gate.metrics and gate.metrics.as_drops(_DROP)
    return options.model_copy(update=given)


def _counterpart(engines: Sequence[EngineEntry], wanted: str, backend: str) -> EngineEntry | None:
    tests = (
        lambda e: e.id == wanted,
        lambda e: (e.id.partition("@")[0], e.backend) == (wanted.partition("@")[0], backend),
        lambda e: e.backend == backend,
        lambda e: len(engines) == 1,
    )
    return next((engine for test in tests for engine in engines if test(engine)), None)


def prepare(options: RegressionOptions, setting: Setting) -> Uses:
    uses = parity.prepare(options, setting)
    if setting.baseline is None:
        return replace(uses, facts=RegressionFacts())
    manifest = read_manifest(setting.baseline)
    backends = [target.backend for target in ([setting.target] if setting.target else setting.targets)]
    found = (_counterpart(manifest.engines, setting.engine, backend) for backend in backends)
    engine = pick(manifest, options.engine) if options.engine else next(filter(None, found), None)
    if engine is None:
        listed = ", ".join(engine.id for engine in manifest.engines)
        raise InputError(
            f"the baseline has no engine for {backends[0]}. Name one with `regression: {{engine: ID}}`: {listed}."
        )
    if problems := engine_problems(setting.baseline, engine):
        raise InputError(f"the baseline is damaged: {'; '.join(problems)}. Copy it again.")
    folder = published_engine(setting.baseline, engine).folder.absolute()
    described = {key: value for key, value in engine.to_json().items() if key in EngineDescription.model_fields}
    target = replace(Engine(folder, EngineDescription.model_validate(described)).target, node=setting.targets[0].node)
    tools = [*uses.tools, *target.runtime.tools]
    facts = RegressionFacts(folder, engine.id, described, uses.facts)
    return replace(uses, facts=facts, tools=tools, alone=True, require=target.require)


def _accuracy(options: RegressionOptions, evaluations: Mapping[str, Evaluation]) -> Verdict:
    from optimizer.metrics import defaults, gates, summary

    new, old = evaluations["engine"], evaluations["baseline"]
    if old.non_finite:
        raise InputError("the baseline gives NaN or infinity on this data, so the two do not compare.")
    scores: dict[str, Any] = defaults.label_scores(new, _DROP) or {"cosine": (Floor(max_drop=_DROP),)}
    metrics = options.metrics or Metrics(**scores)
    judged = [gates.finite_gate(new)] if new.non_finite else gates.judge(metrics, new, options.confidence, before=old)
    named = [replace(g, name=f"baseline_{g.name}", failure=f"against the baseline, {g.failure}") for g in judged]
    return Verdict(named, {"metrics": summary.figures(old, [])}, gates.caveats(metrics, named))


def _recording(options: RegressionOptions, artifacts: Mapping[str, Artifact], folder: Path) -> Recording:
    from optimizer.metrics.recording import Recording

    return Recording(folder, parity.reference_for(artifacts), options.request(artifacts), partial(_accuracy, options))


def _as_baseline(run: Callable[[Feed], Feed]) -> Callable[[Feed], Feed]:
    def call(feed: Feed) -> Feed:
        try:
            return run(feed)
        except Exception as error:
            raise InputError(f"the baseline cannot run on this data, so the two do not compare: {error}") from error

    return call


def run(options: RegressionOptions, context: Context[RegressionFacts]) -> None:
    if context.facts.folder is None:
        context.describe("gate", baseline=None)
        return
    data = context.data["validation"]
    own = context.inputs["engine"].engine.description
    baseline = EngineDescription.model_validate(context.facts.description)
    engines = [context.inputs["engine"].engine, Engine(context.facts.folder, baseline)]
    for side in ("inputs", "outputs"):
        new, old = ({(t.name, t.dtype) for t in getattr(described, side)} for described in (own, baseline))
        if new != old:
            raise InputError(
                f"the baseline's {side} are {sorted(old)}, and these are {sorted(new)}, so they do not compare."
            )
    recording = _recording(options, context.inputs, context.output("gate"))

    def batches() -> Iterator[Feed]:
        return (batch.feed for batch in data.batches(recording.reference.inputs))

    with ExitStack() as stack:
        runners = [stack.enter_context(closing(engine.load())) for engine in engines]
        sides = {"engine": engines[0].fitted(runners[0]), "baseline": _as_baseline(engines[1].fitted(runners[1]))}
        context.reusable = recording.record(sides, batches, corners=False)
        # A batch that both engines take whole.
        feed = feeds.typical(next(batches()), engines[0].inputs, engines[0].profiles)
        feed = next(feeds.rebatch(feed, engines[1].inputs, engines[1].profiles))[0]
        whole = next(feeds.rebatch(feed, engines[0].inputs, engines[0].profiles))[0] is feed
        resident = [timer for runner in runners if whole and (timer := runner.resident(feed))]
        calls = (partial(r.run if whole else e.fitted(r), feed) for e, r in zip(engines, runners, strict=True))
        timers = resident if len(resident) == 2 else list(map(timing.wall_clock, calls))
        latencies = [1000 * median(seconds) for seconds in timing.take_turns(timers, seconds=options.seconds, warmup=3)]
    same = (own.sha256, own.bytes, own.settings) == (baseline.sha256, baseline.bytes, baseline.settings)
    measured = {"id": context.facts.id, "sha256": baseline.sha256, "bytes": baseline.bytes, "latency_ms": latencies[1]}
    context.describe("gate", baseline=measured, latency_ms=latencies[0], same=same)


def judge(options: RegressionOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    found = artifacts["gate"].meta
    if found["baseline"] is None:
        return Verdict([], caveats=["not compared with a release in production, since there is no `--baseline`"])
    accuracy = _recording(options, artifacts, artifacts["gate"].folder).verdict()
    judged = list(accuracy.gates)
    growth = {
        # The same bytes with the same settings differ only by noise.
        "slowdown": 0 if found["same"] else found["latency_ms"] / found["baseline"]["latency_ms"] - 1,
        "growth": artifacts["engine"].engine.description.bytes / found["baseline"]["bytes"] - 1,
    }
    for name, value in growth.items():
        if (limit := getattr(options, f"max_{name}")) is not None:
            judged.append(Gate.limit(f"baseline_{name}", value, "max", limit, f"regression.max_{name}"))
    measured = found["baseline"] | accuracy.measured | {"engine_latency_ms": found["latency_ms"]}
    return Verdict(judged, {"baseline": measured}, accuracy.caveats)


PASS = Pass(
    RegressionOptions,
    run,
    takes=("engine",),
    gives=("gate",),
    prepare=prepare,
    check=parity.check,
    inherit=inherit,
    judge=judge,
    unkeyed=(*parity.UNKEYED, "max_slowdown", "max_growth", "engine"),
)
