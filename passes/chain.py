"""`chain`: all the engines of `stages` together, from raw images, against the FP32 models together and the labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from optimizer.api import Artifact, Context, Pass, Setting, Uses, Verdict
from optimizer.backends.jobs import BuiltStage
from optimizer.evaluation.chain_task import Chain
from optimizer.evaluation.reference import ReferenceDescription
from optimizer.runtime import InputError
from optimizer.runtime.metrics import Tolerance
from passes import parity, stage_inputs
from passes.parity import AccuracyOptions, ParityOptions

if TYPE_CHECKING:
    from optimizer.evaluation.evaluation import Evaluation

_EVALUATION = "evaluation.json"
_NO_TENSORS = ReferenceDescription(
    inputs=[], accepted={}, sizes=[], corners=[], spans={}, random=False, fingerprints=[]
)


def prepare(options: AccuracyOptions, setting: Setting) -> Uses:
    if options.metrics:
        options.metrics.check_data(setting.data[setting.data_set(options.data)])
    return setting.engine_uses(validation=options.data)


def tolerance(stages: Sequence[BuiltStage]) -> Tolerance:
    """Return the default limits of the least exact of them."""
    return max((stage.engine.description.tolerance for stage in stages), key=lambda allowed: allowed.relative_error)


def evaluate(stages: list[BuiltStage], task: Chain, context: Context[Any]) -> Evaluation:
    from optimizer.evaluation import chains

    data, reference = stage_inputs.images(context), stage_inputs.stored_results(context.inputs["reference"].folder)
    with stage_inputs.open_chain(stages, data) as predictor:
        return chains.evaluate(task, data, chains.results(predictor, data), reference)


def read_evaluation(gate: Artifact, name: str = _EVALUATION) -> Evaluation:
    from optimizer.evaluation.evaluation import Evaluation

    return Evaluation.model_validate_json((gate.folder / name).read_bytes()).for_task(
        Chain.from_json(gate.meta["task"])
    )


def verdict_on(evaluation: Evaluation, options: ParityOptions, allowed: Tolerance) -> Verdict:
    from optimizer.evaluation.accuracy import Accuracy

    if stray := [
        name for name, _ in (options.metrics.each() if options.metrics else ()) if name not in evaluation.task_metrics
    ]:
        known = ", ".join(evaluation.task_metrics) or "none"
        raise InputError(f"{stray[0]} is for later stages that these are not. They have: {known}.")
    keep = options.keep_defaults or options.within is not None
    accuracy = Accuracy(
        _NO_TENSORS, allowed, options.metrics, keep, options.confidence, False, options.within, options.may_lose
    )
    found = accuracy.verdict(evaluation)
    gates = (gate for gate in found.gates if gate.name != "finite")
    # These join the first stage's own, whose gate has spoken of the number of samples.
    caveats = [f"for the later stages, {caveat}" for caveat in found.caveats if not caveat.startswith("judged on")]
    measured = dict(found.measured)
    if "classes" in measured:
        measured["classes"] = {f"later {name}": count for name, count in measured["classes"].items()}
    return Verdict(
        [replace(gate, failure=f"through all the stages, {gate.failure}") for gate in gates], measured, caveats
    )


def run(options: ParityOptions, context: Context[Any]) -> None:
    from optimizer.evaluation import summary

    stages, folder = stage_inputs.built_stages(context), context.output("gate")
    evaluation = evaluate(stages, task := stage_inputs.judged_task(stages, context), context)
    (folder / _EVALUATION).write_text(evaluation.model_dump_json(), encoding="utf-8")
    parity.save_pictures(
        [each["name"] for each in summary.most_changed(evaluation)], stage_inputs.images(context), folder
    )
    context.describe("gate", task=task.to_json(), allowed=vars(tolerance(stages)))


def judge(options: ParityOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    gate = artifacts["gate"]
    return parity.with_pictures(
        verdict_on(read_evaluation(gate), options, Tolerance(**gate.meta["allowed"])), gate.folder
    )


PASS = Pass(
    ParityOptions, run, gives=("gate",), prepare=prepare, judge=judge, unkeyed=parity.PASS.unkeyed, internal=True
)
