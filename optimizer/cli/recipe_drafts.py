"""For `optimize init`: the lines of a recipe, and the questions that only its user can answer."""

import json
import os
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optimizer.api import Artifact
from optimizer.cli.data_discovery import DiscoveredData
from optimizer.cli.table_columns import Spec
from optimizer.core.options import usercode
from optimizer.core.storage.atomic import write_text
from optimizer.evaluation.usual_preprocessing import as_yaml
from optimizer.pipeline.caching.keys import relative_path
from optimizer.recipe.parse import Recipe, read_recipe
from optimizer.runtime import InputError
from optimizer.runtime.profiles import CORNERS, Profile
from optimizer.runtime.tasks.none import NoTask


def yaml_value(value: Any, home: Path) -> str:
    value = relative_path(value, home) if isinstance(value, Path) else value
    if isinstance(value, str):
        value = value.replace("${", "$${")
        is_keyword = re.fullmatch("(?i)yes|no|on|off|true|false|null", value)
        if re.fullmatch(r"(\.\./|[A-Za-z_])[\w./@:-]*\w", value) and not is_keyword:
            return str(value)
    return json.dumps(value, ensure_ascii=False)


def data_lines(sets: Mapping[str, Spec], home: Path) -> Iterator[str]:
    yield "data:"
    for name, spec in sets.items():
        yield f"  {name}:"
        yield from (f"    {key}: {yaml_value(value, home)}" for key, value in spec.items())


def _ask(question: str, options: Sequence[str]) -> int | None:
    """Return the place of the option that the user picks. None if they pick none, or if nobody is there to ask."""
    if not (options and sys.stdin.isatty()):
        return None
    print(question, *(f"  {number}. {option}" for number, option in enumerate(options, 1)), sep="\n", file=sys.stderr)
    print("Its number, or Enter to write it in the recipe later: ", end="", file=sys.stderr, flush=True)
    return {str(place + 1): place for place in range(len(options))}.get(sys.stdin.readline().strip())


def task_lines(task: Artifact, notes: Mapping[str, Any], remarks: list[str]) -> list[str]:
    """Return the recipe's `task`, or comments with the choices. Adds to `remarks`."""
    name = task.processor.task.name
    if "reading" in notes:
        return [notes["reading"]]
    if readings := notes.get("readings"):
        if (number := _ask("The model's boxes can be read in several ways. Which is right?", readings)) is not None:
            return [readings[number]]
        remarks.append(
            "the boxes can be read in several ways. Remove the `#` from the right `task`, or give true boxes"
        )
        return [f"# {line}" for line in readings]
    if others := " or ".join(choice for choice in task.meta["choices"] if choice != name):
        return [f"# task: {name}      # a guess, which may also be {others}. Remove the first `#` to confirm one"]
    if name == NoTask.name and task.meta["advice"]:
        remarks.append("no box is decoded. If it is a detector, see the recipe's comment on `decode`")
        return [f"# {line}".rstrip() for part in task.meta["advice"].split("\n") for line in textwrap.wrap(part, 110)]
    return [] if name == NoTask.name else [f"task: {name}"]


def goal_lines(found: DiscoveredData, spans: Sequence[Profile]) -> Iterator[str]:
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
            yield f"        {start}{yaml_value(name, Path())}: {{{corners}}}"


@contextmanager
def draft_recipe(path: Path, lines: Sequence[str]) -> Iterator[Recipe]:
    """Yield the recipe of these lines, as if it were at `path`."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        write_text(draft, "\n".join(lines))
        yield read_recipe(draft)
    except InputError as error:
        raise InputError(re.sub(rf"{re.escape(str(draft))}:\d+: ", "", str(error))) from error
    finally:
        draft.unlink(missing_ok=True)


def model_reference(model: str, home: Path) -> tuple[str, str]:
    """Return the model as a recipe in `home` names it, and a name for that recipe."""
    (file, function), reference = usercode.split(model, ""), model
    if "://" not in model:
        if not Path(file).exists():
            raise InputError(f"{file} does not exist.")
        reference = relative_path(Path(file), home) + (f":{function}" if function else "")
    stem = Path(file.partition("@")[0]).absolute().name.removesuffix(".onnx")
    return yaml_value(reference, home), yaml_value(re.sub(r"[^\w.-]+", "-", stem).strip("-.") or "model", home)


def target_line(target: str) -> str:
    return f"target: {target}      # or onnxruntime-cuda, tensorrt, openvino, litert, auto, or a list"


def note_lines(remarks: Sequence[str]) -> list[str]:
    return [f"# {line}" for remark in remarks for line in textwrap.wrap(f"Note: {remark}.", 110)]


def settle_preprocessing(notes: Mapping[str, Any], remarks: list[str]) -> tuple[Spec, list[str]]:
    """Return the keys that the labels or the user chose, or else comments with the choices. Adds to `remarks`."""
    usual = notes.get("usual", [])
    if chosen := notes.get("chosen"):
        remarks.append(
            "the model does not say how its input is prepared. Of the usual ways, this does best on the labels"
        )
        return chosen, []
    question = "Nothing says how the model's input is prepared. Which was it trained with?"
    options = [f"{label} ({', '.join(as_yaml(choice))})" for label, choice in usual]
    if (number := _ask(question, options)) is not None:
        return usual[number][1], []
    if usual:
        remarks.append(
            "nothing says how the model's input is prepared, and `optimize run` will stop until the recipe does. "
            "The usual ways are in its comments. Remove the `#` from the one that it was trained with"
        )
    return {}, [f"    # {line}" for label, choice in usual for line in (f"  {label}:", *as_yaml(choice))]
