"""A step's fingerprint: all that its result depends on, and nothing else. Its digest is the step's key."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from optimizer.data.raw import RawDataSet
from optimizer.pipeline.caching.sources import SourceFiles, SourcePath
from optimizer.pipeline.planning.steps import Step
from optimizer.recipe import registry
from optimizer.recipe.parse import Recipe
from optimizer.runtime import digests


def json_value(value: Any, path: Callable[[Path], Any]) -> Any:
    """Return options or facts as JSON values, with each file replaced by what `path` returns for it."""
    if isinstance(value, Path):
        return path(value)
    if isinstance(value, BaseModel):
        return json_value(value.model_dump(), path)
    if is_dataclass(value):
        return {part.name: json_value(getattr(value, part.name), path) for part in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): json_value(item, path) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item, path) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _paths(value: Any) -> list[Path]:
    found: list[Path] = []
    json_value(value, found.append)
    return found


def _keyed_options(step: Step) -> dict[str, Any]:
    return step.options.model_dump(exclude=set(step.definition.unkeyed))


def relative_path(path: Path, folder: Path) -> str:
    """Return the way from `folder` to `path` with forward slashes, or the whole path if it is on another drive."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


class Fingerprinter:
    def __init__(self, recipe: Recipe, cache_folder: Path | None = None) -> None:
        self._recipe = recipe
        self.sources = SourceFiles(recipe.data, cache_folder)

    def content(self, path: Path) -> str:
        return self.sources.digest(SourcePath(path))

    def data(self, name: str) -> str:
        options = (data := self._recipe.data[name]).model_dump()
        if isinstance(data, RawDataSet):
            # To state a default is not to leave it to the model.
            options["stated"] = sorted(data.preprocessing.stated)
        return digests.of_value(json_value(options, lambda path: self.sources.digest(SourcePath(path, name))))

    def _data_key(self, name: str) -> str:
        data = self._recipe.data[name]
        # Staged samples are an input of their own, so a change to the loader that keeps them changes nothing.
        if isinstance(data, RawDataSet) and data.staging():
            own = data.model_dump(exclude={"images"}) | {"stated": sorted(data.preprocessing.stated)}
            return digests.of_value(json_value(own, self.content))
        if data.staging():
            return digests.of_value(json_value(data.model_dump(include={"label", "group", "batch_size"}), self.content))
        return self.data(name)

    def _own_paths(self, step: Step) -> list[Path]:
        return _paths([step.uses.files, step.uses.facts, _keyed_options(step)])

    def sources_of(self, step: Step) -> list[SourcePath]:
        """Return the user's files whose content is in the step's fingerprint."""
        found = [SourcePath(path) for path in self._own_paths(step)]
        for name in step.uses.data.values():
            if not self._recipe.data[name].staging():
                found += [SourcePath(path, name) for path in _paths(self._recipe.data[name])]
        return found

    def thresholds(self, step: Step) -> dict[str, Any]:
        """Return all that a gate's verdict depends on besides its artifacts."""
        return {"options": json_value(step.options, self.content), "code": registry.provenance(step.name)}

    def fingerprint(self, step: Step, inputs: Mapping[str, str]) -> dict[str, Any]:
        """Return all that the step's result depends on. `inputs` are the digests of the artifacts that it takes."""
        definition, uses = step.definition, step.uses
        if definition.lasting:
            package: dict[str, str] = {}
            code = registry.decoding_code() if uses.data else ""
        else:
            package, code = registry.provenance(step.name)
        return {
            "pass": step.name,
            "version": definition.version,
            "code": code,
            "options": json_value(_keyed_options(step), self.content),
            "inputs": {str(n): d for n, d in enumerate(inputs.values())} if definition.gathers else dict(inputs),
            "data": {role: self._data_key(name) for role, name in uses.data.items()},
            "files": {role: self.content(path) for role, path in uses.files.items()},
            "tools": package | step.versions,
            "device": uses.device,
            "facts": json_value(uses.facts, self.content),
        }

    def discovery_key(self, step: Step, fingerprint: Mapping[str, Any]) -> str:
        """Return the key of the list of files that the step last read, which depends on where its own files lie."""
        names = [relative_path(path, self._recipe.folder) for path in self._own_paths(step)]
        return digests.of_value([fingerprint, names])

    def relative_names(self, paths: Iterable[Path]) -> list[str]:
        return sorted(relative_path(path, self._recipe.folder) for path in paths)

    def absolute_paths(self, names: Iterable[str]) -> list[Path]:
        """Return the paths of names that are relative to the recipe."""
        return [Path(os.path.normpath(self._recipe.folder / name)) for name in names]

    def discovered(self, names: Sequence[str]) -> list[str]:
        """Return a digest of each name with what is there: a file's content, or the names in a folder."""
        found = []
        for name, path in zip(names, self.absolute_paths(names), strict=True):
            if path.is_dir():
                there = digests.of_value(sorted(p.name for p in path.iterdir() if p.name != "__pycache__"))
            else:
                there = self.content(path) if path.exists() else "missing"
            found.append(digests.of_value([name, there]))
        return found
