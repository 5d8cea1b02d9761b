"""What the passes that run several `stages` share. Their facts have each stage's `StageRole`, under "stages"."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from optimizer.api import Artifact, Context, stage_input
from optimizer.backends import jobs
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.jobs import BuiltStage
from optimizer.data.crops import RESULTS
from optimizer.data.images import Images
from optimizer.evaluation.chain_task import Chain
from optimizer.recipe.stages import StageRole
from optimizer.runtime.job import JobSettings
from optimizer.runtime.predictor import Predictor


def untuned_job(role: StageRole, engine: BuiltEngine) -> JobSettings:
    return engine.untuned_crop_job if role.later else engine.untuned_job


def built_stage(role: StageRole, engine: Artifact, job: Artifact | None, inputs: Mapping[str, Artifact]) -> BuiltStage:
    task = inputs[stage_input("fold" if engine.engine.description.folded else "task", role.name)]
    settings = (job and job.job) or untuned_job(role, engine.engine)
    return BuiltStage(role.name, engine.engine, task.processor, settings, role.only)


def built_stages(context: Context[Any]) -> list[BuiltStage]:
    """Return each stage with the engine that the step takes for it. There are none in a recipe of one model."""
    inputs = context.inputs
    return [
        built_stage(role, inputs[stage_input("engine", role.name)], inputs.get(stage_input("job", role.name)), inputs)
        for role in context.facts.get("stages", ())
    ]


def judged_task(stages: list[BuiltStage], context: Context[Any]) -> Chain:
    from optimizer.evaluation import chains

    labelled = next((role.name for role in context.facts["stages"] if role.labelled), None)
    return chains.chain_task({stage.name: stage.processor.task for stage in stages[1:]}, labelled)


def images(context: Context[Any], role: str = "validation") -> Images:
    return cast("Images", context.data[role])


def stored_results(folder: Path) -> Iterator[str]:
    with (folder / RESULTS).open(encoding="utf-8") as file:
        yield from file


@contextmanager
def open_chain(stages: list[BuiltStage], data: Images) -> Iterator[Predictor]:
    """Yield what `predict` would run."""
    first, *later = stages
    with jobs.load_job(first.engine, first.processor, data, later) as loaded:
        yield loaded.predictor(first.job)
