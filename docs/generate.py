"""Writes reference.md from the options' own schemas, and manifest.schema.json: python docs/generate.py"""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from optimizer.core.options import Options
from optimizer.core.options.derived import options_for
from optimizer.core.tensors.profiles import Span
from optimizer.data import SOURCES, DataSet
from optimizer.data.random import RandomOptions
from optimizer.evaluation import limits, tolerances
from optimizer.evaluation.metrics import Metrics, all_metrics
from optimizer.evaluation.output_metrics import OUTPUT_METRICS
from optimizer.frameworks import InputSpec
from optimizer.recipe import registry
from optimizer.recipe.entries import EntryOptions
from optimizer.recipe.goal import Goal
from optimizer.recipe.parse import RecipeOptions, TargetOptions
from optimizer.recipe.stages import StageOptions
from optimizer.release import manifest
from optimizer.runtime.metrics import Tolerance
from optimizer.runtime.packages import DISTRIBUTION
from optimizer.runtime.tasks import task_named, task_names

HEAD = """# Reference

Every key of a recipe. `python docs/generate.py` writes this page from the schemas, and `optimize schema` prints them as
JSON Schema for editors. `optimize COMMAND --help` lists a command's flags.
"""


def _type(rule: dict[str, Any], known: dict[str, Any]) -> str:
    if "$ref" in rule:
        return _type(known[rule["$ref"].rpartition("/")[2]], known)
    if choices := rule.get("enum") or [rule[key] for key in ("const",) if key in rule]:
        return ", ".join(f"`{choice}`" for choice in choices)
    if "anyOf" in rule:
        kinds = dict.fromkeys(_type(other, known) for other in rule["anyOf"] if other.get("type") != "null")
        # A number may be written as a percentage.
        return " or ".join(kind for kind in kinds if kind != "text" or "number" not in kinds)
    names = {"string": "text", "array": "list", "object": "map", "boolean": "flag"}
    return "path" if rule.get("format") == "path" else names.get(rule.get("type"), rule.get("type", "any"))


def _table(model: type[BaseModel], without: Iterable[str] = ()) -> Iterator[str]:
    described = model.model_json_schema()
    if "$ref" in described:
        described |= described["$defs"][described["$ref"].rpartition("/")[2]]
    yield from ("| Key | Type | Default | Meaning |", "|---|---|---|---|")
    for name, rule in described["properties"].items():
        default = "" if rule.get("default") in (None, [], {}) else f"`{json.dumps(rule['default']).strip(chr(34))}`"
        default = "required" if name in described.get("required", ()) else default
        meaning = " ".join(rule.get("description", "").split())
        if name not in without:
            yield f"| `{name}` | {_type(rule, described.get('$defs', {}))} | {default} | {meaning} |"
    yield ""


def _passes() -> Iterator[str]:
    yield from ("## Passes\n", "Every entry takes these beside its own options.\n", *_table(EntryOptions))
    for name in registry.names():
        found = registry.get(name)
        if not found.internal and DISTRIBUTION in registry.provenance(name)[0]:
            job = " ".join(str(sys.modules[found.run.__module__].__doc__).partition(": ")[2].split("\n\n")[0].split())
            yield from (f"### {name}\n", f"`{name}`: {job}\n", *_table(found.options))
            for owner, title, model in (("export", "Each of `inputs`:", InputSpec), ("shapes", "Each input:", Span)):
                yield from (f"{title}\n", *_table(model)) if name == owner else ()


def _tasks() -> Iterator[str]:
    yield from ("## Tasks\n", "The settings of `task:`, and what each task adds to the [metrics](#metrics).\n")
    for task in map(task_named, task_names()):
        options = options_for(task, Options)
        yield from (f"### {task.name}\n", *(_table(options) if options.model_fields else ()))
        if task.metrics:
            yield from ("| Metric | Meaning |", "|---|---|")
            yield from (*(f"| `{metric.name}` | {metric.description} |" for metric in task.metrics), "")
        for own in dict.fromkeys(metric.options for metric in task.metrics if metric.options):
            names = ", ".join(f"`{metric.name}`" for metric in task.metrics if metric.options is own)
            yield from (f"More keys of {names}:\n", *_table(options_for(own, Options)))


def _metrics() -> Iterator[str]:
    yield from (
        "## Metrics\n",
        "For `parity.metrics`, `regression.metrics` and `int8.budget`. Each [task](#tasks) adds its own.\n",
    )
    yield from (
        *_table(Metrics, all_metrics().keys() - {metric.name for metric in OUTPUT_METRICS}),
        "Every limit takes these.\n",
        *_table(limits.Limit),
    )
    for title, model, base in (
        ("A score, where higher is better:", limits.Floor, limits.Limit),
        ("An error, where lower is better:", limits.Ceiling, limits.Limit),
        (
            "`allclose` is a score, whose `min` is the share of samples and defaults to all:",
            limits.Closeness,
            limits.Floor,
        ),
        ("`custom`:", limits.Custom, limits.Limit),
    ):
        yield from (f"{title}\n", *_table(model, base.model_fields))
    yield from ("### Default gates\n", "For recipe version 1, by the lowest precision in the engine. `drop` is the")
    yield "`max_drop` of a score against the labels. [Gating](gating.md#default-gates) says where each applies.\n"
    yield f"| Limit | {' | '.join(tolerances.TOLERANCES)} |"
    yield "|---" * (len(tolerances.TOLERANCES) + 1) + "|"
    for field in fields(Tolerance):
        values = (str(getattr(row, field.name)) for row in tolerances.TOLERANCES.values())
        yield f"| `{field.name}` | {' | '.join(values)} |"


def reference() -> str:
    lines = [
        HEAD,
        "## Top level\n",
        "`vars` is described in [recipes](recipes.md#variables).\n",
        *_table(RecipeOptions),
    ]
    lines += ["A named target:\n", *_table(TargetOptions), "### goal\n", *_table(Goal)]
    lines += ["### stages\n", "A later stage also takes the preprocessing keys of `images`.\n", *_table(StageOptions)]
    lines += ["## Data\n", "Every data set takes these beside its source's options.\n", *_table(DataSet)]
    for name, source in SOURCES.items():
        lines += [f"### {name}\n", *_table(source, DataSet.model_fields)]
    lines += ["The block of options:\n", *_table(RandomOptions)]
    return "\n".join([*lines, *_tasks(), *_passes(), *_metrics(), ""])


def pages() -> dict[str, str]:
    return {"reference.md": reference(), "manifest.schema.json": json.dumps(manifest.json_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for file, text in pages().items():
        Path(__file__).with_name(file).write_text(text, encoding="utf-8", newline="\n")
