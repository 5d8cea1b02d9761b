"""Passes, tasks and backends, ours and anyone else's, are found through entry points."""

from functools import cache
from importlib import metadata
from pkgutil import resolve_name
from typing import Any, TypeVar

from optimizer.runtime import SetupError
from optimizer.runtime.packages import DISTRIBUTION

PASSES, TASKS, BACKENDS = "optimizer.passes", "optimizer.tasks", "optimizer.backends"
_Plugin = TypeVar("_Plugin")
_NOUNS = {PASSES: "pass", TASKS: "task", BACKENDS: "backend"}


@cache
def _installed() -> Any:
    """Return the entry points of every group, since each search reads all the installed packages' lists."""
    return metadata.entry_points()


@cache
def entry_points(group: str) -> metadata.EntryPoints:
    found: metadata.EntryPoints = _installed().select(group=group)
    if not any(point.dist and point.dist.name == DISTRIBUTION for point in found):
        raise SetupError(f"no {_NOUNS[group]} is registered, since {DISTRIBUTION} is not installed. Run: pip install .")
    return found


def names(group: str) -> list[str]:
    return sorted(entry_points(group).names)


def load(group: str, name: str, kind: type[_Plugin]) -> _Plugin:
    """Import what an entry point names, which must be a `kind`."""
    noun = _NOUNS[group]
    first, *others = entry_points(group).select(name=name)
    if rivals := [point.value for point in others if point.value != first.value]:
        raise SetupError(f"two packages register the {noun} `{name}`: {first.value} and {rivals[0]}. Uninstall one.")
    if not isinstance(found := resolve(first.value, f"the {noun} `{name}`"), kind):
        raise SetupError(f"the entry point `{name}` ({first.value}) is not a {noun.capitalize()}.")
    return found


def resolve(reference: str, title: str) -> Any:
    """Import `module:name`. `title` is what an error calls it."""
    try:
        return resolve_name(reference)
    except Exception as error:
        raise SetupError(f"{title} ({reference}) cannot be loaded: {type(error).__name__}: {error}") from error


def third_party(group: str, name: str) -> metadata.EntryPoint | None:
    """Return the entry point of this name, if it is not one of ours."""
    found = entry_points(group).select(name=name)
    return next((point for point in found if point.dist and point.dist.name != DISTRIBUTION), None)
