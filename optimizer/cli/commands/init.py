"""`optimize init`: a first recipe for a model. It exports the model, which the first run then finds in the cache."""

import sys
from argparse import Namespace
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from optimizer.api import MODEL, Artifact
from optimizer.cli import serving_shapes
from optimizer.cli.data_discovery import DiscoveredData, discover, with_keypoints
from optimizer.cli.recipe_drafts import (
    data_lines,
    draft_recipe,
    goal_lines,
    model_reference,
    note_lines,
    settle_preprocessing,
    target_line,
    task_lines,
)
from optimizer.cli.stage_drafts import compose_stages
from optimizer.cli.steps import progress
from optimizer.cli.table_columns import Spec
from optimizer.core.storage.atomic import write_text
from optimizer.data.raw import RawDataSet
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.scheduler import Listener
from optimizer.recipe.defaults import SOURCE, TASK
from optimizer.runs import partial_run
from optimizer.runtime import InputError
from optimizer.runtime.preprocess.text import LONGEST
from optimizer.runtime.profiles import Profile


def _random_data(model: Artifact) -> DiscoveredData:
    from optimizer.core.tensors import trials

    # What it prints of each shape that is refused is for a step's log.
    with redirect_stdout(StringIO()):
        trial = trials.find(model.folder / MODEL, model.inputs, model.model.example)
    options: dict[str, Any] = {"samples": 32}
    if trial and (dynamic := [tensor.name for tensor in model.inputs if tensor.dynamic]):
        options["shapes"] = {name: list(trial[0][name].shape) for name in dynamic}
    remark = (
        "with random inputs, parity shows only that the engine computes what the model does. Real data "
        "(`optimize init --data DIR`) would add INT8, an FP16 that knows what overflows, and accuracy on your labels"
    )
    return DiscoveredData({"validation": {"random": options}}, [remark])


def _completed(found: DiscoveredData, task: Artifact, preprocessing: Spec) -> DiscoveredData:
    """Return the data sets with this preprocessing, and with pairs read as the model needs them."""
    extra, remarks = dict(preprocessing), list(found.remarks)
    first, processor = found.sets["validation"], task.processor
    if (limit := getattr(processor.preprocessor, "max_length", 0)) > LONGEST and not processor.task.generates:
        extra["max_length"] = LONGEST
        remarks += [
            f"the model takes {limit} tokens, and texts are cut to {LONGEST}. Raise `max_length` if yours are longer"
        ]
    if isinstance(first.get("column"), list) and processor.task.name == "embedding":
        extra["pairs"] = "separate"
    sets = {name: spec | extra for name, spec in found.sets.items()}
    if processor.task.name == "pose":
        sets = {name: with_keypoints(spec) for name, spec in sets.items()}
    if "text" in first and not processor.task.name.endswith("generation") and processor.task.name != "text-to-text":
        sets = {name: {key: value for key, value in spec.items() if key != "target"} for name, spec in sets.items()}
    return DiscoveredData(sets, remarks)


def _compose(arguments: Namespace, found: DiscoveredData | None, listener: Listener) -> tuple[list[str], list[str]]:
    """Return the recipe's lines, and the remarks that its user should see."""
    path: Path = arguments.output
    reference, name = model_reference(arguments.models[0], home := path.absolute().parent)
    head = ["version: 1", f"name: {name}", f"model: {reference}", target_line(arguments.target)]
    spans: list[Profile] = []
    with draft_recipe(path, [*head, *(data_lines(found.sets, home) if found else ())]) as recipe:
        steps, remarks = plan_steps(recipe), list[str]()
        wanted = [SOURCE, *(name for name, step in steps.items() if step.name == TASK)]
        with partial_run(recipe, steps, wanted, cache_dir=arguments.cache_dir, listener=listener) as plan:
            exported, task = plan.results[SOURCE].outputs["model"], plan.results[wanted[-1]].outputs
            learnt, defaults = plan.results[wanted[-1]].notes, task["preprocessing"]
            head += task_lines(task["task"], learnt, remarks)
            chosen, choices = settle_preprocessing(learnt, remarks)
            found = _completed(found, task["task"], chosen) if found else _random_data(exported)
            sides = {"input": exported.model.inputs, "output": exported.model.outputs}
            body, meta = list(data_lines(found.sets, home)), defaults.meta | {"question": None}
            with draft_recipe(path, [*head, *body]) as recipe:
                raw = [data for data in recipe.data.values() if isinstance(data, RawDataSet)]
                # `shapes` spans every size of a page by itself.
                if not meta["pages"] and raw:
                    sets = [data.completed(meta, defaults.folder) for data in raw]
                    spans = serving_shapes.infer_profiles(sets, exported.model, gpu=recipe.targets[0].definition.gpu)
    ports = [f"# {side:<6} {' '.join(str(tensor).split())}" for side, tensors in sides.items() for tensor in tensors]
    remarks = found.remarks + remarks
    return [*ports, *head, *note_lines(remarks), *body, *choices, *goal_lines(found, spans)], remarks


def main(arguments: Namespace) -> None:
    path: Path = arguments.output
    if path.exists() and not arguments.force:
        raise InputError(f"{path} exists. Pass --force to replace it, or name another file with --output.")
    found = discover(arguments.data, arguments.label) if arguments.data else None
    if arguments.label and not (found and "label" in found.sets["validation"]):
        raise InputError("--label names a column, and `--data` holds no table. Remove it.")
    with progress() as listener:
        lines, remarks = (compose_stages if arguments.models[1:] else _compose)(arguments, found, listener)
    write_text(path, "\n".join([*lines, ""]))
    for remark in remarks:
        print(f"note: {remark}", file=sys.stderr)
    print(f"Wrote {path}. Next: optimize run {path}")
