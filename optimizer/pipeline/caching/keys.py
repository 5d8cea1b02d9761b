"""A step's fingerprint: all that its result depends on, and nothing else. Its digest is the step's key."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from optimizer.data import DataSet
from optimizer.errors import InputError
from optimizer.pipeline.planning.steps import Step
from optimizer.recipe import registry
from optimizer.recipe.parse import Recipe
from optimizer.storage import digests


def plain(value: Any, path: Callable[[Path], Any]) -> Any:
    """Options or facts as JSON values, with `path` saying what stands for each file."""
    if isinstance(value, Path):
        return path(value)
    if isinstance(value, BaseModel):
        return plain(value.model_dump(), path)
    if is_dataclass(value):
        return {part.name: plain(getattr(value, part.name), path) for part in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item, path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, path) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


class Keys:
    """Reads each file once a run."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._digests: dict[Path, str] = {}

    def content(self, path: Path) -> str:
        if path not in self._digests:
            try:
                self._digests[path] = digests.of_path(path)
            except OSError as error:
                raise InputError(f"{error.filename or path}: cannot be read ({error.strerror}).") from error
        return self._digests[path]

    def data(self, data: DataSet) -> str:
        return digests.of_value(plain(data.model_dump(), self.content))

    def _data_key(self, data: DataSet) -> str:
        # Staged samples are an input of their own, so a change to the loader that keeps them changes nothing.
        if data.staging():
            return digests.of_value(plain(data.model_dump(include={"label", "group", "batch_size"}), self.content))
        return self.data(data)

    def fingerprint(self, step: Step, inputs: Mapping[str, str]) -> dict[str, Any]:
        """`inputs` are the digests of the artifacts that the step takes."""
        definition, uses = step.definition, step.uses
        package, code = ({}, "") if definition.lasting else registry.provenance(step.name)
        options = step.options.model_dump(exclude={"data", *definition.unkeyed})
        return {
            "pass": step.name,
            "version": definition.version,
            "code": code,
            "options": plain(options, self.content),
            "inputs": {str(n): d for n, d in enumerate(inputs.values())} if definition.gathers else dict(inputs),
            "data": {role: self._data_key(self._recipe.data[name]) for role, name in uses.data.items()},
            "files": {role: self.content(path) for role, path in uses.files.items()},
            "tools": package | step.versions,
            "device": uses.device,
            "facts": plain(uses.facts, self.content),
        }

    def _relative(self, path: Path) -> str:
        try:
            return Path(os.path.relpath(path, self._recipe.folder)).as_posix()
        except ValueError:
            return path.as_posix()

    def discovery_key(self, step: Step, fingerprint: Mapping[str, Any]) -> str:
        """Names the list of files that the step was last seen to read, which depends on where its own files lie."""
        own = plain(
            [step.uses.files, step.options.model_dump(exclude={"data", *step.definition.unkeyed})], self._relative
        )
        return digests.of_value([fingerprint, own])

    def relative(self, paths: Iterable[Path]) -> list[str]:
        return sorted(map(self._relative, paths))

    def discovered(self, names: Iterable[str]) -> list[str]:
        """The content of each file, and the names in each folder."""
        found = []
        for path in (Path(os.path.normpath(self._recipe.folder / name)) for name in names):
            if path.is_dir():
                found.append(digests.of_value(sorted(p.name for p in path.iterdir() if p.name != "__pycache__")))
            else:
                found.append(self.content(path) if path.exists() else "missing")
        return found
