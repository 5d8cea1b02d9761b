"""`chain-regression`: all the engines of `stages` together against the release in production, which runs again here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimizer.api import Artifact, Context, Gate, Setting, Uses, Verdict
from optimizer.backends import jobs, timing
from optimizer.backends.jobs import BuiltStage
from optimizer.evaluation.chain_task import Chain
from optimizer.recipe.stages import StageRole
from optimizer.release.reading import read_manifest
from optimizer.runtime import InputError
from optimizer.runtime.job import JobSettings
from optimizer.runtime.processor import Processor
from passes import chain, regression, stage_inputs
from passes.baseline_release import BaselineFacts, choose_engine, describe_baseline, with_baseline
from passes.regression import RegressionOptions

if TYPE_CHECKING:
    from optimizer.evaluation.evaluation import Evaluation

_SIDES = ("engine", "baseline")


def prepare(options: RegressionOptions, setting: Setting) -> Uses:
    assert setting.baseline is not None
    engines = read_manifest(setting.baseline).engines
    if not (first := choose_engine(engines, options.engine, setting)).stages:
        raise InputError("the baseline has no `stages`, so the two do not compare. Name a release that has.")
    by_id, uses = {engine.id: engine for engine in engines}, chain.prepare(options, setting)
    roles = [
        StageRole(first.stage or "", later=False),
        *(StageRole(stage.name, tuple(stage.only)) for stage in first.stages),
    ]
    entries = [first, *(by_id[stage.engine] for stage in first.stages)]
    facts = [describe_baseline(entry, setting.baseline) for entry in entries]
    return replace(with_baseline(uses, facts[0], setting), facts={"baseline": list(zip(roles, facts, strict=True))})


def _baseline_stage(role: StageRole, facts: BaselineFacts) -> BuiltStage:
    engine = facts.engine
    job = JobSettings.from_json(facts.job) if facts.job else stage_inputs.untuned_job(role, engine)
    return BuiltStage(role.name, engine, Processor.load(facts.task or Path()), job, role.only)


def _same_bytes(stages: list[BuiltStage]) -> list[Any]:
    return [(s.engine.description.sha256, s.engine.description.settings, s.processor, s.only) for s in stages]


def baseline_stages(new: list[BuiltStage], context: Context[Any]) -> tuple[list[BuiltStage], Chain]:
    """Return the baseline's stages, and the task that judges both those and the `new` ones."""
    old, task = [_baseline_stage(*each) for each in context.facts["baseline"]], stage_inputs.judged_task(new, context)
    if lacking := {task.reader, task.labelled} - {None, *(stage.name for stage in old)}:
        raise InputError(
            f"the baseline has no stage `{lacking.pop()}`, so the two do not compare. Keep the stages' names."
        )
    return old, replace(task, classifiers=tuple(name for name in task.classifiers if name in (s.name for s in old)))


def judge_accuracy(options: RegressionOptions, new: Evaluation, old: Evaluation) -> Verdict:
    unlabelled = "there are no labels to say whether the later stages are worse than the baseline's"
    return regression.judge_accuracy(options, {"engine": new, regression.APART: old}, unlabelled)


def run(options: RegressionOptions, context: Context[Any]) -> None:
    new, data = stage_inputs.built_stages(context), stage_inputs.images(context)
    old, task = baseline_stages(new, context)
    for name, stages in zip(_SIDES, (new, old), strict=True):
        (context.output("gate") / name).write_text(chain.evaluate(stages, task, context).model_dump_json(), "utf-8")
    with (
        jobs.load_job(new[0].engine, new[0].processor, data, new[1:]) as ours,
        jobs.load_job(old[0].engine, old[0].processor, data, old[1:]) as theirs,
    ):
        count = ours.run_size(new[0].job)
        seconds = jobs.time_jobs(
            [ours.call(new[0].job, count), theirs.call(old[0].job, count)], count, options.seconds or 1
        )
    context.describe(
        "gate",
        task=task.to_json(),
        id=context.facts["baseline"][0][1].id,
        bytes=[sum(stage.engine.description.bytes for stage in stages) for stages in (new, old)],
        items_per_second=list(map(jobs.items_per_second, seconds)),
        slower=timing.clearly_faster(*seconds[::-1]) and _same_bytes(new) != _same_bytes(old),
    )


def judge(options: RegressionOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    found = (gate := artifacts["gate"]).meta
    new, old = (chain.read_evaluation(gate, name) for name in _SIDES)
    accuracy = judge_accuracy(options, new, old)
    gates, (ours, theirs) = list(accuracy.gates), found["items_per_second"]
    if options.max_growth is not None:
        growth = found["bytes"][0] / found["bytes"][1] - 1
        gates.append(Gate.limit("baseline_growth", growth, "max", options.max_growth, "regression.max_growth"))
    gates += regression.job_gates(ours, theirs, options, certain=found["slower"])
    measured = {
        "id": found["id"],
        "bytes": found["bytes"][1],
        "items_per_second": theirs,
        "engine_items_per_second": ours,
    }
    return Verdict(gates, {"baseline": measured | accuracy.measured}, accuracy.caveats)


PASS = replace(regression.PASS, run=run, takes=(), may_take=(), prepare=prepare, check=None, judge=judge, internal=True)
