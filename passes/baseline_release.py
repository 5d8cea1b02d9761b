"""The release that `--baseline` names: which of its engines to compare with, and how that one takes the samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from optimizer.api import Context, Setting, Uses
from optimizer.backends import jobs
from optimizer.backends.description import EngineDescription
from optimizer.backends.engine import BuiltEngine
from optimizer.data.beir import Beir
from optimizer.data.raw import RawDataSet
from optimizer.release.manifest import EngineEntry
from optimizer.release.reading import published_engine
from optimizer.runtime import InputError, np
from optimizer.runtime.job import JobSettings
from optimizer.runtime.manifest import engine_problems, pick
from optimizer.runtime.preprocess import Batch, decoders
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import narrow_inputs
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tasks.embedding import Embedding
from passes.parity import MeasurementKey


@dataclass(frozen=True)
class BaselineFacts:
    """The baseline's engine. Without `--baseline` it has no folder."""

    folder: Path | None = None
    id: str = ""
    # An `EngineDescription` as JSON.
    description: dict[str, Any] = field(default_factory=dict)
    measuring: MeasurementKey | None = None
    # The folder of its `Processor`, which releases before the `task` key lack.
    task: Path | None = None
    # Its `JobSettings` as JSON, if it was tuned.
    job: dict[str, Any] | None = None

    @property
    def engine(self) -> BuiltEngine:
        assert self.folder is not None
        return BuiltEngine.at(self.folder, self.description)


def _find_counterpart(engines: Sequence[EngineEntry], wanted: str, backend: str) -> EngineEntry | None:
    tests = (
        lambda e: e.id == wanted,
        lambda e: (e.id.partition("@")[0], e.backend) == (wanted.partition("@")[0], backend),
        lambda e: e.backend == backend,
        lambda e: len(engines) == 1,
    )
    return next((engine for test in tests for engine in engines if test(engine)), None)


def choose_engine(engines: Sequence[EngineEntry], named: str | None, setting: Setting) -> EngineEntry:
    """Return the baseline's engine to compare with. Of `stages`, it is one of the first."""
    if named:
        return pick(engines, named)
    engines = [engine for engine in engines if engine.stages] or engines
    backends = [target.backend for target in ([setting.target] if setting.target else setting.targets)]
    if engine := next(filter(None, (_find_counterpart(engines, setting.engine, each) for each in backends)), None):
        return engine
    listed = ", ".join(engine.id for engine in engines)
    raise InputError(f"the baseline has no engine for {backends[0]}. Set `regression: {{engine: ID}}`: {listed}.")


def describe_baseline(engine: EngineEntry, release: Path) -> BaselineFacts:
    if problems := engine_problems(release, engine.to_json()):
        raise InputError(f"the baseline is damaged: {'; '.join(problems)}. Copy it again.")
    described = {key: value for key, value in engine.to_json().items() if key in EngineDescription.model_fields}
    task = (release / engine.task).absolute() if engine.task else None
    job = engine.job.to_json() if engine.job else None
    return BaselineFacts(published_engine(release, engine).folder.absolute(), engine.id, described, None, task, job)


def with_baseline(uses: Uses, facts: BaselineFacts, setting: Setting) -> Uses:
    """Return `uses` with what running and timing the baseline's engine needs."""
    target = replace(facts.engine.target, node=setting.targets[0].node)
    return replace(uses, tools=[*uses.tools, *target.definition.tools], alone=True, require=target.require)


def _widths(engine: EngineDescription) -> list[int | str]:
    return [size for tensor in engine.outputs for size in (tensor.shape or ())[1:][-1:] if isinstance(size, int)]


def _heads_differ(ours: Task, theirs: Task) -> bool:
    return isinstance(ours, Detection) and isinstance(theirs, Detection) and ours.head != theirs.head


def baseline_processor(baseline: EngineDescription, context: Context[BaselineFacts]) -> Processor | None:
    """Return the baseline's processor, if the samples are raw and it takes or answers them otherwise."""
    data, folder = context.data["validation"], context.facts.task
    if not isinstance(data, RawDataSet):
        return None
    if folder is None:
        context.warnings.append(
            "the baseline holds no preprocessing, so it is fed as this engine is, and a change to that goes unseen"
        )
        return None
    theirs, ours = Processor.load(folder), context.processor.task
    own = context.inputs["engine"].engine.description
    if theirs.task.name != ours.name:
        if (
            (own.output_names, _widths(own)) != (baseline.output_names, _widths(baseline))
            or own.folded != baseline.folded
            or _heads_differ(ours, theirs.task)
        ):
            raise InputError(
                f"the baseline's task is {theirs.task.name}, and this is {ours.name}, so they do not compare."
            )
        # It is the same kind of model, which an earlier recipe read otherwise.
        theirs = replace(theirs, task=ours)
    if isinstance(theirs.task, Embedding) and isinstance(ours, Embedding) and not isinstance(data, Beir):
        theirs = replace(theirs, task=replace(theirs.task, prompts=ours.prompts, similarity=ours.similarity))
    differs = theirs != context.processor or _widths(baseline) != _widths(own)
    return theirs if differs and theirs.preprocessor.kind == data.kind else None


def baseline_job(baseline: BuiltEngine, context: Context[BaselineFacts]) -> JobSettings:
    """Return the settings that `predict` would run the baseline under on this host."""
    job = JobSettings.from_json(context.facts.job) if context.facts.job else baseline.untuned_job
    return replace(job, decoder="pillow") if decoders.unavailable(job.decoder) else job


def baseline_batches(baseline: BuiltEngine, processor: Processor, context: Context[BaselineFacts]) -> Iterator[Batch]:
    """Yield the samples as the baseline prepares them, with their classes in its order."""
    data = cast("RawDataSet", context.data["validation"]).with_preprocessor(processor.preprocessor)
    data = jobs.with_decoder(data, baseline_job(baseline, context), baseline)
    data = data.with_prompts(getattr(processor.task, "prompts", {}))
    ours, theirs = (list(getattr(p.task, "labels", ())) for p in (context.inputs["task"].processor, processor))
    order = np.array([theirs.index(name) for name in ours]) if ours != theirs and set(ours) == set(theirs) else None
    for batch in data.batches(narrow_inputs(baseline.inputs, baseline.profiles)):
        if order is not None and batch.labels is not None and batch.labels.dtype.kind == "i":
            yield replace(batch, labels=np.where(batch.labels < 0, batch.labels, order[batch.labels.clip(0)]))
        else:
            yield batch
