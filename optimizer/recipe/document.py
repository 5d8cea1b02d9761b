"""A YAML file as plain values that remember their lines, with variables filled in."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from optimizer.recipe.secrets import Secrets, reference
from optimizer.runtime import InputError, suggest
from optimizer.runtime.files import read_text

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
_VARIABLE = re.compile(r"\$(\$?)\{([^{}]*)\}")

# The keys and indices that lead to a value.
Place = tuple[str | int, ...]


def format_place(place: Place) -> str:
    """Return a place as in `passes[3].int8`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")


@dataclass
class Document:
    path: Path
    root: Any = None
    lines: dict[Place, int] = field(default_factory=dict)
    # As `root`, with `${env:NAME}` in place of each value from the environment.
    written: Any = None
    secrets: Secrets = field(default_factory=Secrets)
    variables: set[str] = field(default_factory=set)

    def line(self, place: Place) -> str:
        """Return the `file:line` of `place`, or of the nearest thing around it that was written."""
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.path}:{self.lines.get(place, 1)}"

    def error(self, place: Place, message: str) -> InputError:
        return InputError(f"{self.line(place)}: {format_place(place) or 'the recipe'}{message}")

    def written_at(self, place: Place) -> Any:
        """Return what the recipe has at `place`, with references for its secrets, or None if it has nothing."""
        value = self.written
        try:
            for part in place:
                value = value[part]
        except (LookupError, TypeError):
            return None
        return value


def read(path: Path, overrides: Mapping[str, Any]) -> Document:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: a recipe is YAML of at most {MAX_BYTES:,} bytes. Is this the model, not its recipe?")
    document = Document(path)
    try:
        loader = yaml.SafeLoader(read_text(path))
        node = loader.get_single_node()
        document.root = None if node is None else _construct(loader, node, (), document)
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


def _construct(loader: yaml.SafeLoader, node: yaml.Node, place: Place, document: Document) -> Any:
    """Return a YAML node as lists, dicts and scalars, and note the line of each in `document`."""
    document.lines.setdefault(place, node.start_mark.line + 1)
    if len(place) > MAX_DEPTH or len(document.lines) > MAX_VALUES:
        limits = f"{MAX_DEPTH} levels or {MAX_VALUES:,} values, aliases expanded"
        raise InputError(f"{document.line(place)}: the recipe has more than {limits}.")
    if isinstance(node, yaml.SequenceNode):
        return [_construct(loader, item, (*place, index), document) for index, item in enumerate(node.value)]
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
            where = f"{document.path}:{key.start_mark.line + 1}"
            raise InputError(f"{where}: `{name}` is already given on line {first}. Remove one.")
        document.lines[*place, name] = key.start_mark.line + 1
        result[name] = _construct(loader, item, (*place, name), document)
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
    declared = set(variables)
    variables = variables | dict(overrides)
    expander = _VariableExpander(document, variables, document.secrets.take)
    template = document.root
    document.root = document.written = expander.expand(template, (), ())
    if expander.reads_environment:
        document.written = _VariableExpander(document, variables, reference).expand(template, (), ())
    document.variables = declared | expander.used


@dataclass
class _VariableExpander:
    """Fills in variables. It counts what it copies as it goes, and so stops before the result outgrows the limits."""

    document: Document
    variables: Mapping[str, Any]
    # What stands for the environment variable of a name.
    environment: Callable[[str], str]
    used: set[str] = field(default_factory=set)
    reads_environment: bool = False
    _values: int = 0
    _bytes: int = 0

    def expand(self, value: Any, place: Place, active: tuple[str, ...]) -> Any:
        """Return `value` with its variables filled in. `active` are the variables that it lies within."""
        self._values += 1
        if self._values > MAX_VALUES:
            raise self._limit_error(place, f"{MAX_VALUES:,} values")
        if max(len(place), len(active)) > MAX_DEPTH:
            raise self._limit_error(place, f"{MAX_DEPTH} levels")
        if isinstance(value, dict):
            return {self._text(key, place): self.expand(item, (*place, key), active) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*place, index), active) for index, item in enumerate(value)]
        self._text(value, place)
        if not isinstance(value, str):
            return value
        if (whole := _VARIABLE.fullmatch(value)) and not whole[1]:
            return self._lookup(whole[2], place, active)

        def replacement(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            found = self._lookup(match[2], place, active)
            return found if isinstance(found, str) else self._text(found, place)

        return _VARIABLE.sub(replacement, value)

    def _text(self, value: Any, place: Place) -> str:
        """Return `value` as text, and count it towards the recipe's size."""
        text = str(value)
        self._bytes += len(text.encode(errors="replace"))
        if self._bytes > MAX_BYTES:
            raise self._limit_error(place, f"{MAX_BYTES:,} bytes")
        return text

    def _limit_error(self, place: Place, limit: str) -> InputError:
        way_out = "Repeat less, or keep large values in a file."
        return self.document.error(place[:3], f": variables and aliases expand too far, past {limit}. {way_out}")

    def _lookup(self, name: str, place: Place, active: tuple[str, ...]) -> Any:
        error = self.document.error
        if name.startswith("env:"):
            name = name.removeprefix("env:")
            if name not in os.environ:
                raise error(place, f": the environment variable {name} is not set.")
            self.reads_environment = True
            return self._text(self.environment(name), place)
        if name in active:
            raise error(("vars", name), f": a cycle of variables: {' -> '.join((*active, name))}.")
        if name not in self.variables:
            hint = suggest(name, self.variables) if self.variables else ""
            raise error(place, f": `${{{name}}}` is not defined under `vars:` or by `--set`. {hint}".rstrip())
        self.used.add(name)
        return self.expand(self.variables[name], place, (*active, name))
