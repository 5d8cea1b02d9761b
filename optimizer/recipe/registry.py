"""Finds passes, ours and anyone else's, through the entry-point group `optimizer.passes`."""

from __future__ import annotations

import inspect
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from optimizer.api import Pass
from optimizer.errors import SetupError
from optimizer.recipe.defaults import SOURCE
from optimizer.storage import digests
from optimizer.system import tools

GROUP = "optimizer.passes"


@cache
def _entry_points() -> metadata.EntryPoints:
    found = metadata.entry_points(group=GROUP)
    if SOURCE not in found.names:
        raise SetupError(f"no passes are registered, because {tools.DISTRIBUTION} is not installed. Run: pip install .")
    return found


def names() -> list[str]:
    return sorted(_entry_points().names)


@cache
def get(name: str) -> Pass[Any]:
    first, *others = _entry_points().select(name=name)
    if rivals := [point.value for point in others if point.value != first.value]:
        raise SetupError(f"two packages register the pass `{name}`: {first.value} and {rivals[0]}. Uninstall one.")
    try:
        found = first.load()
    except Exception as error:
        raise SetupError(
            f"the pass `{name}` ({first.value}) cannot be loaded: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(found, Pass):
        raise SetupError(f"the entry point `{name}` ({first.value}) is not an optimizer.api.Pass.")
    return found


@cache
def provenance(name: str) -> tuple[dict[str, str], str]:
    """The package that provides a pass with its version, and the digest of that package's code and of ours.

    A version alone would not do: installs from a git URL or a checkout share one.
    """
    packages = ("optimizer", "calibration", get(name).run.__module__.partition(".")[0])
    return _package(_entry_points()[name].dist), digests.of_value(list(map(_source, packages)))


def own_code() -> str:
    """The digest of optimize's own code."""
    return provenance(SOURCE)[1]


def decoding_code() -> str:
    """The digest of the code that turns a data set's files into batches."""
    return digests.of_value(
        list(map(_source, ("optimizer.data", "optimizer.tensors.arrays", "optimizer.tensors.feeds")))
    )


@cache
def _source(package: str) -> list[str]:
    module = import_module(package)
    files = [path for top in getattr(module, "__path__", ()) for path in digests.files_in(Path(top))]
    files = [path for path in files if path.suffix == ".py"] or [Path(inspect.getfile(module))]
    return [digests.of_bytes(path.read_bytes()) for path in files]


@cache
def _package(distribution: metadata.Distribution | None) -> dict[str, str]:
    return {distribution.name: distribution.version} if distribution else {}
