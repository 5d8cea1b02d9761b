"""`combine`: for `stages`, the fastest or smallest choice of an engine for each that passes `chain` as a whole.

Each engine has passed its own gates with the whole budget, so this is where the stages share it. Under `--baseline`, a
choice must also be as accurate as that release.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from optimizer.api import Context, Options, Pass, Setting, Uses, Verdict, job_name
from optimizer.backends import jobs, timing
from optimizer.backends.jobs import BuiltStage
from optimizer.recipe.stages import StageRole
from optimizer.runtime import GateError
from optimizer.runtime.predictors.chain import ChainPredictor
from passes import chain, chain_regression, stage_inputs
from passes.parity import ParityOptions
from passes.regression import RegressionOptions
from passes.select import SelectOptions, mean_bits

if TYPE_CHECKING:
    from optimizer.evaluation.evaluation import Evaluation

# Stages are timed on so many images, and on so many of their crops.
_TIMED_IMAGES, _TIMED_CROPS = 4, 24


class CombineOptions(Options):
    gate: ParityOptions
    aim: SelectOptions
    regression: RegressionOptions | None = None


class _Candidate(NamedTuple):
    digest: str
    stage: BuiltStage
    # For one image, in each of some runs.
    seconds: Sequence[float] = ()


def prepare(options: CombineOptions, setting: Setting) -> Uses:
    timed = options.aim.data or setting.tuning_data or options.gate.data
    uses = replace(setting.engine_uses(validation=options.gate.data, timed=timed), alone=True)
    if options.regression is None:
        return uses
    return replace(chain_regression.prepare(options.regression, setting), data=uses.data)


def _candidates(role: StageRole, context: Context[Any]) -> list[_Candidate]:
    """Return the stage's engines that have passed their own gates, the most exact first."""
    inputs = context.inputs
    names = [name for name in context.facts["candidates"][role.name] if name in inputs]
    if not names:
        raise GateError(f"no engine of the stage `{role.name}` passed its gates.")
    stages = (stage_inputs.built_stage(role, inputs[name], inputs.get(job_name(name)), inputs) for name in names)
    found = map(_Candidate, (inputs[name].digest for name in names), stages)
    return sorted(found, key=lambda each: -mean_bits(each.stage.engine))


def _timed(
    candidates: Sequence[_Candidate],
    items: Sequence[Any],
    per_image: float,
    options: CombineOptions,
    context: Context[Any],
) -> list[_Candidate]:
    with ExitStack() as stack:
        calls = []
        for _, stage, _ in candidates:
            loaded = stack.enter_context(
                jobs.load_job(stage.engine, stage.processor, stage_inputs.images(context, "timed"))
            )
            calls.append(replace(loaded, values=items).call(stage.job, len(items)))
            calls[-1]()
        runs = jobs.time_jobs(calls, len(items), options.aim.seconds or 1) if items else [[0.0]] * len(calls)
    return [each._replace(seconds=[run * per_image for run in own]) for each, own in zip(candidates, runs, strict=True)]


def _time_all(
    stages: Sequence[list[_Candidate]], options: CombineOptions, context: Context[Any]
) -> list[list[_Candidate]]:
    data = stage_inputs.images(context, "timed")
    images = data.some_items(_TIMED_IMAGES)
    with stage_inputs.open_chain([own[0].stage for own in stages], data) as predictor:
        assert isinstance(predictor, ChainPredictor)
        crops = [each for image in images for each in predictor.crops(image)]
    timed = [_timed(stages[0], images, 1, options, context)]
    for own, stage in zip(stages[1:], predictor.later, strict=True):
        taken = [pixels for entry, pixels in crops if stage.takes(entry)]
        timed.append(_timed(own, taken[:: len(taken) // _TIMED_CROPS + 1], len(taken) / len(images), options, context))
    return timed


def _cost(candidate: _Candidate, aim: SelectOptions) -> float:
    return candidate.stage.engine.description.bytes if aim.minimize == "size" else median(candidate.seconds)


def _worth_trying(candidates: Sequence[_Candidate], aim: SelectOptions) -> list[_Candidate]:
    """Return those that gain on every more exact one."""
    kept = list(candidates[:1])
    for each in candidates[1:]:
        gains = _cost(each, aim) < _cost(kept[-1], aim)
        kept += [each] * (gains and (aim.minimize == "size" or timing.clearly_faster(each.seconds, kept[-1].seconds)))
    return kept


def _choices(stages: Sequence[list[_Candidate]], aim: SelectOptions) -> list[tuple[_Candidate, ...]]:
    """Return the choices whose engines are for one kind of target, the cheapest first."""

    def kind(candidate: _Candidate) -> tuple[str, str]:
        return candidate.stage.engine.backend, candidate.stage.engine.description.device

    found: list[tuple[_Candidate, ...]] = []
    for shared in dict.fromkeys(map(kind, stages[0])):
        found += product(*(_worth_trying([each for each in own if kind(each) == shared], aim) for own in stages))
    if not found:
        raise GateError("no one target has an engine for every stage that passed its gates.")
    return sorted(found, key=lambda choice: sum(_cost(each, aim) for each in choice))


class _Judge:
    """Gives a choice the gates on accuracy that `chain` and `chain-regression` will."""

    def __init__(self, options: CombineOptions, context: Context[Any]) -> None:
        self._options, self._context = options, context
        self._baseline: Evaluation | None = None

    def __call__(self, stages: list[BuiltStage]) -> Verdict:
        options, context = self._options, self._context
        evaluation = chain.evaluate(stages, stage_inputs.judged_task(stages, context), context)
        verdict = chain.verdict_on(evaluation, options.gate, chain.tolerance(stages))
        if options.regression is None or not verdict.passed:
            return verdict
        old, task = chain_regression.baseline_stages(stages, context)
        self._baseline = self._baseline or chain.evaluate(old, task, context)
        compared = chain_regression.judge_accuracy(options.regression, evaluation, self._baseline)
        return replace(verdict, gates=[*verdict.gates, *compared.gates])


def run(options: CombineOptions, context: Context[Any]) -> None:
    timed = _time_all([_candidates(role, context) for role in context.facts["stages"]], options, context)
    *cheaper, chosen = _choices(timed, options.aim)
    failures: dict[str, str] = {}
    tried: list[Mapping[str, Any]] = []
    judge = _Judge(options, context)
    for choice in cheaper:
        stages = [each.stage for each in choice]
        verdict = judge(stages)
        precisions = {stage.name: stage.engine.description.asked for stage in stages}
        tried.append({"precisions": precisions, "gates": [gate.to_json() for gate in verdict.gates]})
        if verdict.passed:
            chosen = choice
            break
        failures |= dict.fromkeys(
            (each.digest for each in choice), next(g.failure for g in verdict.gates if not g.passed)
        )
    context.notes["tried"] = tried
    milliseconds = {each.digest: 1000 * median(each.seconds) for own in timed for each in own}
    context.describe("choice", engines=[each.digest for each in chosen], milliseconds=milliseconds, failures=failures)


PASS = Pass(CombineOptions, run, gives=("choice",), gathers=True, prepare=prepare, internal=True)
