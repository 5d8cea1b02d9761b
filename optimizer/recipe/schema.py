"""The recipe's JSON Schema, for editors, with every installed pass and task in it."""

from typing import Any

from pydantic.json_schema import models_json_schema

from optimizer.core.options import Options
from optimizer.core.options.derived import options_for
from optimizer.core.system.targets import AUTO
from optimizer.data import SOURCES
from optimizer.data.preprocessing import ImageOptions
from optimizer.recipe import registry
from optimizer.recipe.entries import EntryOptions
from optimizer.recipe.goal import Goal
from optimizer.recipe.parse import RecipeOptions, TargetOptions
from optimizer.recipe.stages import StageOptions
from optimizer.runtime.engines import all_backends
from optimizer.runtime.tasks import task_named, task_names

_VARIABLE = {"type": "string", "pattern": r"\$\{.+\}"}
_ANNOTATIONS = ("description", "default")


def _or_variable(spec: dict[str, Any]) -> dict[str, Any]:
    rule = {key: value for key, value in spec.items() if key not in (*_ANNOTATIONS, "title")}
    _allow_variables(rule)
    return {key: spec[key] for key in _ANNOTATIONS if key in spec} | {"anyOf": [rule, _VARIABLE]}


def _allow_variables(rule: dict[str, Any]) -> None:
    """`${name}` may stand for any value inside, down to one axis of a shape."""
    if "properties" in rule:
        rule["properties"] = {name: _or_variable(spec) for name, spec in rule["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(rule.get(key), dict):
            rule[key] = _or_variable(rule[key])
    for choice in rule.get("anyOf", ()):
        _allow_variables(choice)


def json_schema() -> dict[str, Any]:
    passes = {name: registry.get(name).options for name in registry.names() if not registry.get(name).internal}
    tasks = {name: options_for(task_named(name), Options) for name in task_names()}
    blocks = (RecipeOptions, StageOptions, ImageOptions, Goal, TargetOptions, EntryOptions)
    models: list[Any] = [*blocks, *SOURCES.values(), *passes.values(), *tasks.values()]
    found, shared = models_json_schema([(model, "validation") for model in models])
    references, definitions = {model: found[model, "validation"] for model in models}, shared["$defs"]
    for definition in definitions.values():
        _allow_variables(definition)

    def own(model: Any) -> dict[str, Any]:
        return dict(definitions[references[model]["$ref"].rpartition("/")[2]])

    def entry(name: str) -> dict[str, Any]:
        options = own(passes[name])
        options["properties"] = options["properties"] | own(EntryOptions)["properties"]
        return {"anyOf": [options, {"type": "null"}]}

    def task(name: str) -> dict[str, Any]:
        settings = own(tasks[name])
        return settings | {"properties": settings["properties"] | {"name": {"const": name}}, "required": ["name"]}

    backend = {"anyOf": [{"enum": [*all_backends(), AUTO]}, _VARIABLE]}
    choices = [references[TargetOptions], backend, {"type": "null"}]
    named = {"type": "object", "additionalProperties": {"anyOf": choices}}
    with_options: dict[str, Any] = {"type": "object", "properties": {name: entry(name) for name in passes}}
    with_options |= {"additionalProperties": False, "minProperties": 1, "maxProperties": 1}
    top = own(RecipeOptions)
    rules: dict[str, dict[str, Any]] = {
        "vars": {"type": "object", "description": "Values for `${name}`, which `--set name=value` overrides."},
        "target": {"anyOf": [backend, {"type": "array", "items": backend}, named]},
        "task": {"anyOf": [{"enum": list(tasks)}, _VARIABLE, *map(task, tasks)]},
        "goal": {"anyOf": [references[Goal], {"type": "null"}]},
        "data": {"type": "object", "additionalProperties": {"anyOf": [references[s] for s in SOURCES.values()]}},
        "passes": {"type": "array", "items": {"anyOf": [{"enum": list(passes)}, with_options]}},
    }
    stage = own(StageOptions)
    keys = stage["properties"] | own(ImageOptions)["properties"] | {name: rules[name] for name in ("task", "passes")}
    rules["stages"] = {"type": "array", "items": stage | {"properties": keys}, "minItems": 2}
    top["anyOf"] = [{"required": ["model"]}, {"required": ["stages"]}]
    for name, rule in rules.items():
        top["properties"][name] = {"description": top["properties"].get(name, {}).get("description")} | rule
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **top, "title": "optimize recipe", "$defs": definitions}
