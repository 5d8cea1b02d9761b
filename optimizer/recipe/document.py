"""A YAML file as plain values that remember their lines, with variables filled in."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from optimizer.errors import InputError, suggest
from optimizer.storage.files import read_text

Place = tuple[str | int, ...]

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")


def dotted(place: Place) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")


@dataclass
class Document:
    path: Path
    root: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    # Each value taken from the environment, by variable. None of them may be written anywhere.
    secrets: dict[str, str] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)

    def line(self, place: Place) -> str:
        """`file:line` of `place`, or of the nearest thing around it that was written."""
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.path}:{self.lines.get(place, 1)}"

    def error(self, place: Place, message: str) -> InputError:
        return InputError(f"{self.line(place)}: {dotted(place) or 'the recipe'}{message}")

    def redact(self, value: Any) -> Any:
        """`value` with each secret replaced by the reference to it. A very short one is only replaced whole."""
        if isinstance(value, dict):
            return {key: self.redact(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact(item) for item in value]
        if not isinstance(value, str):
            return value
        for name, secret in self.secrets.items():
            if value == secret or len(secret) >= 4:
                value = value.replace(secret, f"${{env:{name}}}") if secret else value
        return value


def read(path: Path, overrides: Mapping[str, Any]) -> Document:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(
            f"{path}: a recipe is YAML of at most {MAX_BYTES:,} bytes. Is this the model, and not its recipe?"
        )
    document = Document(path)
    try:
        loader = yaml.SafeLoader(read_text(path))
        node = loader.get_single_node()
        document.root = None if node is None else _plain(loader, node, (), document)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Indent with spaces, and quote a value that holds `: `, or `${...}` inside brackets."
        raise InputError(f"{path}:{line}: this is not valid YAML: {error.problem}. {hint}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path}: this is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(document.root, dict):
        raise document.error((), " must be a mapping with at least `model:`.")
    _substitute(document, overrides)
    return document


def _plain(loader: yaml.SafeLoader, node: yaml.Node, place: Place, document: Document) -> Any:
    document.lines.setdefault(place, node.start_mark.line + 1)
    if len(place) > MAX_DEPTH or len(document.lines) > MAX_VALUES:
        limits = f"{MAX_DEPTH} levels or {MAX_VALUES:,} values, aliases expanded"
        raise InputError(f"{document.line(place)}: the recipe has more than {limits}.")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(loader, item, (*place, index), document) for index, item in enumerate(node.value)]
    if not isinstance(node, yaml.MappingNode):
        return loader.construct_object(node)
    result: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise document.error(place, " has a key that is not a name.")
        name = str(key.value)
        if name in result:
            first = document.lines[*place, name]
            raise InputError(
                f"{document.path}:{key.start_mark.line + 1}: `{name}` is already given on line {first}. Remove one."
            )
        document.lines[*place, name] = key.start_mark.line + 1
        result[name] = _plain(loader, item, (*place, name), document)
    shared = result.pop("<<", [])
    for source in shared if isinstance(shared, list) else [shared]:
        if not isinstance(source, dict):
            raise document.error(place, ": `<<` takes a mapping.")
        merged = source | merged
    return merged | result


def _substitute(document: Document, overrides: Mapping[str, Any]) -> None:
    variables = document.root.pop("vars", None) or {}
    if not isinstance(variables, dict):
        raise document.error(("vars",), " must be a mapping of names to values.")
    variables = variables | dict(overrides)
    declared, used = {str(p[1]) for p in document.lines if len(p) == 2 and p[0] == "vars"}, set()
    budget = MAX_VALUES

    def lookup(name: str, place: Place, active: tuple[str, ...]) -> Any:
        nonlocal budget
        if (budget := budget - 1) < 0 or len(active) > MAX_DEPTH:
            raise document.error(place, ": its variables expand too far.")
        if name.startswith("env:"):
            if name[4:] not in os.environ:
                raise document.error(place, f": the environment variable {name[4:]} is not set.")
            return document.secrets.setdefault(name[4:], os.environ[name[4:]])
        if name in active:
            raise document.error(("vars", name), f": a cycle of variables: {' -> '.join((*active, name))}.")
        if name not in variables:
            hint = suggest(name, variables) if variables else ""
            raise document.error(place, f": `${{{name}}}` is not defined under `vars:` or by `--set`. {hint}".rstrip())
        used.add(name)
        return expand(variables[name], place, (*active, name))

    def expand(value: Any, place: Place, active: tuple[str, ...]) -> Any:
        if isinstance(value, dict):
            return {key: expand(item, (*place, key), active) for key, item in value.items()}
        if isinstance(value, list):
            return [expand(item, (*place, index), active) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        if (whole := _VARIABLE.fullmatch(value)) and not whole[1]:
            return lookup(whole[2], place, active)
        return _VARIABLE.sub(lambda m: m[0][1:] if m[1] else str(lookup(m[2], place, active)), value)

    document.root = expand(document.root, (), ())
    document.variables = declared | used
