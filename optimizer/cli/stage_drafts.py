"""For `optimize init` of several models: a recipe of `stages`. Each is looked at on the crops of those before it."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from optimizer.cli import recipe_drafts as drafts
from optimizer.cli.data_discovery import DiscoveredData
from optimizer.data.images import Images
from optimizer.evaluation.usual_preprocessing import as_yaml
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.scheduler import Listener
from optimizer.recipe.defaults import TASK
from optimizer.recipe.entries import unique_id
from optimizer.runs import partial_run
from optimizer.runtime import InputError

# By task: a stage's name, which for a later one is its key in the results.
_NAMES = {"text-detection": "lines", "text-orientation": "angle", "text-recognition": "text", "classification": "class"}


@dataclass
class _Draft:
    name: str
    model: str
    lines: list[str] = field(default_factory=list)


def _stage_lines(stages: Sequence[_Draft]) -> Iterator[str]:
    yield "stages:"
    for stage in stages:
        yield from (f"  - name: {stage.name}", *(f"    {line}" for line in (f"model: {stage.model}", *stage.lines)))


def compose_stages(
    arguments: Namespace, found: DiscoveredData | None, listener: Listener
) -> tuple[list[str], list[str]]:
    """Return the recipe's lines, and the remarks that its user should see."""
    if found is None or "images" not in found.sets["validation"]:
        raise InputError("several models are `stages`, which run on images. Name a folder of them with --data.")
    path: Path = arguments.output
    home, sets, remarks = path.absolute().parent, found.sets, list(found.remarks)
    references = [drafts.model_reference(model, home) for model in arguments.models]
    head = ["version: 1", f"name: {references[0][1]}", drafts.target_line(arguments.target)]
    stages, choices = [_Draft(f"stage-{number}", model) for number, (model, _) in enumerate(references, 1)], list[str]()
    for number, stage in enumerate(stages):
        with drafts.draft_recipe(path, [*head, *_stage_lines(stages), *drafts.data_lines(sets, home)]) as recipe:
            steps, true = plan_steps(recipe), cast("Images", recipe.data["validation"]).categories().values()
            wanted = next(step.id for step in steps.values() if (step.name, step.stage) == (TASK, stage.name))
            with partial_run(recipe, steps, [wanted], cache_dir=arguments.cache_dir, listener=listener) as plan:
                notes, artifact = plan.results[wanted].notes, plan.results[wanted].outputs["task"]
                task, stage.lines = artifact.processor.task, drafts.task_lines(artifact, notes, remarks)
        usual = _NAMES.get(task.name, task.name.replace("none", "outputs") if number else "objects")
        stage.name = unique_id(usual, {each.name for each in stages})
        chosen, unanswered = drafts.settle_preprocessing(notes, remarks)
        if not number:
            sets, choices = {name: spec | chosen for name, spec in sets.items()}, unanswered
        else:
            stage.lines += [*as_yaml(chosen), *map(str.strip, unanswered)]
            classes = {name.casefold() for name in getattr(task, "labels", ())}
            labels_taken = any("labelled: true" in each.lines for each in stages)
            if true and classes.issuperset(map(str.casefold, true)) and not labels_taken:
                stage.lines.append("labelled: true")
        if unanswered or "readings" in notes:
            # The later stages have no crops yet.
            break
    body = [*_stage_lines(stages), *drafts.data_lines(sets, home), *choices]
    return [*head, *drafts.note_lines(remarks), *body, *drafts.goal_lines(found, ())], remarks
