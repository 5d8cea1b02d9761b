"""`optimize init`: a first recipe for a model. It exports the model, which the first run then finds in the cache."""

import json
import os
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optimizer.api import MODEL, Artifact
from optimizer.cli import serving_shapes
from optimizer.cli.data_discovery import DiscoveredData, discover
from optimizer.cli.table_columns import Spec
from optimizer.cli.terminal import progress
from optimizer.core.options import usercode
from optimizer.core.storage.atomic import write_text
from optimizer.data.raw import RawDataSet
from optimizer.evaluation.usual_preprocessing import as_yaml
from optimizer.pipeline.caching.keys import relative_path
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.scheduler import Listener
from optimizer.recipe.defaults import SOURCE, TASK
from optimizer.recipe.parse import Recipe, read_recipe
from optimizer.runs import partial_run
from optimizer.runtime import InputError
from optimizer.runtime.preprocess.text import LONGEST
from optimizer.runtime.profiles import CORNERS, Profile
from optimizer.runtime.tasks.none import NoTask


def _yaml_value(value: Any, home: Path) -> str:
    value = relative_path(value, home) if isinstance(value, Path) else value
    if isinstance(value, str):
        value = value.replace("${", "$${")
        is_keyword = re.fullmatch("(?i)yes|no|on|off|true|false|null", value)
        if re.fullmatch(r"(\.\./|[A-Za-z_])[\w./@:-]*\w", value) and not is_keyword:
            return str(value)
    return json.dumps(value, ensure_ascii=False)


def _data_lines(sets: Mapping[str, Spec], home: Path) -> Iterator[str]:
    yield "data:"
    for name, spec in sets.items():
        yield f"  {name}:"
        yield from (f"    {key}: {_yaml_value(value, home)}" for key, value in spec.items())


def _random_data(model: Artifact) -> DiscoveredData:
    from optimizer.core.tensors import trials

    trial = trials.find(model.folder / MODEL, model.inputs, model.model.example)
    options: dict[str, Any] = {"samples": 32}
    if trial and (dynamic := [tensor.name for tensor in model.inputs if tensor.dynamic]):
        options["shapes"] = {name: list(trial[0][name].shape) for name in dynamic}
    remark = (
        "with random inputs, parity shows only that the engine computes what the model does. Real data "
        "(`optimize init --data DIR`) would add INT8, an FP16 that knows what overflows, and accuracy on your labels"
    )
    return DiscoveredData({"validation": {"random": options}}, [remark])


def _ask(usual: Sequence[tuple[str, Spec]]) -> Spec:
    """Return the preprocessing that the user picks. It is empty if they pick none, or if nobody is there to ask."""
    if not (usual and sys.stdin.isatty()):
        return {}
    print("Nothing says how the model's input is prepared. Which was it trained with?", file=sys.stderr)
    for number, (label, choice) in enumerate(usual, 1):
        print(f"  {number}. {label} ({', '.join(as_yaml(choice))})", file=sys.stderr)
    print("Its number, or Enter to write it in the recipe later: ", end="", file=sys.stderr, flush=True)
    return {str(number): choice for number, (_, choice) in enumerate(usual, 1)}.get(sys.stdin.readline().strip(), {})


def _question_lines(usual: Sequence[tuple[str, Spec]]) -> Iterator[str]:
    """Yield the choices as comments, for the end of the last data set."""
    for label, choice in usual:
        yield from (f"    # {line}" for line in (f"  {label}:", *as_yaml(choice)))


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
    if not processor.task.name.endswith("generation") and processor.task.name != "text-to-text":
        sets = {name: {key: value for key, value in spec.items() if key != "target"} for name, spec in sets.items()}
    return DiscoveredData(sets, remarks)


def _task_lines(task: Artifact) -> Iterator[str]:
    name = task.processor.task.name
    if others := " or ".join(choice for choice in task.meta["choices"] if choice != name):
        yield f"# task: {name}      # a guess, which may also be {others}. Remove the first `#` to confirm one"
    elif name != NoTask.name:
        yield f"task: {name}"


def _goal_lines(found: DiscoveredData, spans: Sequence[Profile]) -> Iterator[str]:
    validation = found.sets["validation"]
    if validation.get("pairs") and "label" in validation:
        yield "goal: {within: 1%, metrics: {spearman: {max_drop: 1%}}}"
    else:
        yield "goal: {within: 1%}      # the fastest engine that keeps the task's score; or add `minimize: size`"
    if spans:
        yield from ("passes:", "  - shapes:", "      profiles:")
    for profile in spans:
        for number, (name, span) in enumerate(profile.items()):
            start = "" if len(spans) == 1 else "  " if number else "- "
            corners = ", ".join(f"{key}: {span[key]}" for key in CORNERS)
            yield f"        {start}{_yaml_value(name, Path())}: {{{corners}}}"


@contextmanager
def _draft_recipe(path: Path, lines: Sequence[str]) -> Iterator[Recipe]:
    """Yield the recipe of these lines, as if it were at `path`."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        write_text(draft, "\n".join(lines))
        yield read_recipe(draft)
    except InputError as error:
        raise InputError(re.sub(rf"{re.escape(str(draft))}:\d+: ", "", str(error))) from error
    finally:
        draft.unlink(missing_ok=True)


def _compose(arguments: Namespace, listener: Listener) -> tuple[str, list[str]]:
    """Return the recipe's text, and the remarks that its user should see."""
    model: str = arguments.model
    path: Path = arguments.output
    home = path.absolute().parent
    file, function = usercode.split(model, "")
    reference = model
    if "://" not in model:
        if not Path(file).exists():
            raise InputError(f"{file} does not exist.")
        reference = relative_path(Path(file), home) + (f":{function}" if function else "")
    stem = Path(file.partition("@")[0]).absolute().name.removesuffix(".onnx")
    name = re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "model"
    head = ["version: 1", f"name: {_yaml_value(name, home)}", f"model: {_yaml_value(reference, home)}"]
    head += [f"target: {arguments.target}      # or onnxruntime-cuda, tensorrt, openvino, litert, auto, or a list"]
    found = discover(arguments.data, arguments.label) if arguments.data else None
    if arguments.label and not (found and "label" in found.sets["validation"]):
        raise InputError("--label names a column, and `--data` holds no table. Remove it.")
    spans: list[Profile] = []
    with _draft_recipe(path, [*head, *(_data_lines(found.sets, home) if found else ())]) as recipe:
        steps = plan_steps(recipe)
        wanted = [SOURCE, *(name for name, step in steps.items() if step.name == TASK)]
        with partial_run(recipe, steps, wanted, cache_dir=arguments.cache_dir, jobs=None, listener=listener) as plan:
            exported, task = plan.results[SOURCE].outputs["model"], plan.results[wanted[-1]].outputs
            head += _task_lines(task["task"])
            learnt, defaults = plan.results[wanted[-1]].notes, task["preprocessing"]
            usual = learnt.get("usual", [])
            chosen = learnt.get("chosen") or _ask(usual)
            found = _completed(found, task["task"], chosen) if found else _random_data(exported)
            sides = {"input": exported.model.inputs, "output": exported.model.outputs}
            body, meta = list(_data_lines(found.sets, home)), defaults.meta | {"question": None}
            with _draft_recipe(path, [*head, *body]) as recipe:
                if raw := [data for data in recipe.data.values() if isinstance(data, RawDataSet)]:
                    sets = [data.completed(meta, defaults.folder) for data in raw]
                    spans = serving_shapes.infer_profiles(sets, exported.model, gpu=recipe.targets[0].definition.gpu)
    if learnt.get("chosen"):
        found.remarks.append(
            "the model does not say how its input is prepared. Of the usual ways, this does best on the labels"
        )
    elif usual and not chosen:
        body += _question_lines(usual)
        found.remarks.append(
            "nothing says how the model's input is prepared, and `optimize run` will stop until the recipe does. "
            "The usual ways are in comments under `validation`. Remove the `#` from the one that it was trained with"
        )
    ports = [f"# {side:<6} {' '.join(str(tensor).split())}" for side, tensors in sides.items() for tensor in tensors]
    notes = [f"# {line}" for remark in found.remarks for line in textwrap.wrap(f"Note: {remark}.", 110)]
    return "\n".join([*ports, *head, *notes, *body, *_goal_lines(found, spans), ""]), found.remarks


def main(arguments: Namespace) -> None:
    path: Path = arguments.output
    if path.exists() and not arguments.force:
        raise InputError(f"{path} exists. Pass --force to replace it, or name another file with --output.")
    with progress() as listener:
        text, remarks = _compose(arguments, listener)
    write_text(path, text)
    for remark in remarks:
        print(f"note: {remark}", file=sys.stderr)
    print(f"Wrote {path}. Next: optimize run {path}")
