"""Finds passes, ours and anyone else's, through the entry-point group `optimizer.passes`."""

import inspect
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from optimizer.api import Pass
from optimizer.recipe.defaults import SOURCE
from optimizer.runtime import digests, plugins


def names() -> list[str]:
    return plugins.names(plugins.PASSES)


@cache
def get(name: str) -> Pass[Any]:
    return plugins.load(plugins.PASSES, name, Pass)


@cache
def provenance(name: str) -> tuple[dict[str, str], str]:
    """Return the version of the package that provides a pass, and a digest of its code, ours and every backend's.

    A version alone would not do: installs from a git URL or a checkout share one.
    """
    packages = ("optimizer", "calibration", get(name).run.__module__.partition(".")[0])
    code = digests.of_value([*map(_source_digests, packages), plugin_code(plugins.BACKENDS)])
    return _package_version(plugins.entry_points(plugins.PASSES)[name].dist), code


def own_code() -> str:
    """Return the digest of optimize's own code."""
    return provenance(SOURCE)[1]


def plugin_code(group: str) -> str:
    """Return the digest of the code of third parties' tasks or backends."""
    packages = {point.module.partition(".")[0] for point in plugins.entry_points(group)} - {"optimizer"}
    return digests.of_value(list(map(_source_digests, sorted(packages))))


def decoding_code() -> str:
    """Return the digest of the code that turns a data set's files into batches."""
    modules = ("data", "core.tensors.arrays", "core.tensors.feeds", "runtime.preprocess", "runtime.batching")
    return digests.of_value([_source_digests(f"optimizer.{name}") for name in modules])


@cache
def _source_digests(package: str) -> list[str]:
    module = import_module(package)
    files = [path for top in getattr(module, "__path__", ()) for path in digests.files_in(Path(top))]
    files = [path for path in files if path.suffix == ".py"] or [Path(inspect.getfile(module))]
    return [digests.of_bytes(path.read_bytes()) for path in files]


@cache
def _package_version(distribution: metadata.Distribution | None) -> dict[str, str]:
    return {distribution.name: distribution.version} if distribution else {}
