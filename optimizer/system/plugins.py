"""Passes and tasks, ours and anyone else's, are found through entry points."""

from __future__ import annotations

from functools import cache
from importlib import metadata
from typing import Any

from optimizer.errors import SetupError
from optimizer.system import tools

PASSES, TASKS = "optimizer.passes", "optimizer.tasks"
_NOUNS = {PASSES: "pass", TASKS: "task"}


@cache
def _installed() -> Any:
    """Those of every group, since each search reads all the installed packages' lists."""
    return metadata.entry_points()


@cache
def entry_points(group: str) -> metadata.EntryPoints:
    found: metadata.EntryPoints = _installed().select(group=group)
    if not any(point.dist and point.dist.name == tools.DISTRIBUTION for point in found):
        raise SetupError(
            f"no {_NOUNS[group]} is registered, because {tools.DISTRIBUTION} is not installed. Run: pip install ."
        )
    return found


def names(group: str) -> list[str]:
    return sorted(entry_points(group).names)


@cache
def load(group: str, name: str) -> Any:
    noun = _NOUNS[group]
    first, *others = entry_points(group).select(name=name)
    if rivals := [point.value for point in others if point.value != first.value]:
        raise SetupError(f"two packages register the {noun} `{name}`: {first.value} and {rivals[0]}. Uninstall one.")
    try:
        return first.load()
    except Exception as error:
        raise SetupError(
            f"the {noun} `{name}` ({first.value}) cannot be loaded: {type(error).__name__}: {error}"
        ) from error
