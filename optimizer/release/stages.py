"""What the manifest says of `stages`: which engines run together, and where each stage came from."""

from collections.abc import Mapping

from optimizer.api import stage_input
from optimizer.pipeline.planning.stages import CHAIN
from optimizer.pipeline.planning.steps import Link, Result, Step
from optimizer.recipe.parse import Recipe
from optimizer.release.manifest import EngineEntry, LaterStage


def link_engines(
    published: list[EngineEntry], recipe: Recipe, steps: Mapping[str, Step], results: Mapping[str, Result]
) -> None:
    """Give each engine of the first stage its later ones, and put the engines in the stages' order, in place."""
    names = [stage.role.name for stage in recipe.stages]
    published.sort(key=lambda engine: names.index(engine.stage) if engine.stage else 0)

    def entry(link: Link) -> EngineEntry:
        """A selection knows its engine only by content."""
        engine, stage = results[link.step].outputs["engine"], steps[link.step].stage
        alike = [each for each in published if each.stage == stage and results[each.id].outputs["engine"] == engine]
        return next((each for each in alike if each.id == link.step), alike[0])

    for step in (step for step in steps.values() if step.name == CHAIN and results[step.id].done):
        first, *later = (entry(step.inputs[stage_input("engine", name)]) for name in names)
        pairs = zip(recipe.stages[1:], later, strict=True)
        first.stages = [
            LaterStage(name=stage.role.name, engine=own.id, only=list(stage.role.only)) for stage, own in pairs
        ]
