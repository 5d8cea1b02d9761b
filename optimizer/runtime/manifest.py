"""Reads the part of `manifest.json` that loading needs, and checks an engine's files against it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

from optimizer.runtime import GateError, InputError, SetupError, digests, suggest
from optimizer.runtime.engines import Engine
from optimizer.runtime.files import is_inside
from optimizer.runtime.processor import TASK_FILE
from optimizer.runtime.settings import NOT_A_SETTING, Settings

MANIFEST = "manifest.json"
SCHEMA_VERSION = 1


class LaterEngine(Settings):
    """One of `stages` after the first, and the id of the engine that runs it."""

    name: str
    engine: str
    only: list[str] = field(default_factory=list)


class EngineFiles(Settings):
    """Of an entry of `engines`: which engine it is, and where its files lie in the release."""

    id: str
    target: str | None
    status: str
    # The file that its library opens, and the digest of that. A failed run has no path.
    path: str | None
    sha256: str
    files: dict[str, str] = field(default_factory=dict)
    # The folder of its `Processor`.
    task: str | None = None
    stages: list[LaterEngine] = field(default_factory=list)


class ReleaseIndex(Settings):
    """What a release holds."""

    # The whole manifest, as it was read and as JSON.
    content: bytes = field(metadata=NOT_A_SETTING, repr=False)
    stored: dict[str, Any] = field(metadata=NOT_A_SETTING, repr=False)
    schema_version: Literal[1]
    status: Literal["validated", "unvalidated", "failed"]
    engines: list[EngineFiles]
    files: dict[str, str]
    task: dict[str, Any] | None = None
    encryption: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return str(self.stored["recipe"]["name"])

    @property
    def digest(self) -> str:
        """Its manifest's, which covers every file."""
        return f"sha256:{digests.of_bytes(self.content)}"

    def __post_init__(self) -> None:
        for number, engine in enumerate(self.engines):
            if self.status != "failed" and not (engine.path and engine.files):
                raise ValueError(f"engines[{number}].{'files' if engine.path else 'path'} is missing")
            if not {stage.engine for stage in engine.stages} <= {each.id for each in self.engines if not each.stages}:
                raise ValueError(f"engines[{number}].stages names an engine that is not there")


def damaged(folder: Path, cause: object) -> InputError:
    return InputError(f"{folder / MANIFEST} is damaged or is not a manifest ({cause}). Copy or build it again.")


def read_index(folder: Path, *, allow_failed: bool = False) -> ReleaseIndex:
    """Return the manifest of the release in `folder`, which names no file outside it."""
    path = folder / MANIFEST
    try:
        match stored := json.loads(content := path.read_bytes()):
            case {"schema_version": int(version)} if version > SCHEMA_VERSION:
                raise SetupError(f"{path} has schema version {version}. Upgrade optimize to read it.")
        index = ReleaseIndex.from_json(stored, content=content, stored=stored)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Name a release's folder.") from error
    except (ValueError, RecursionError) as error:
        raise damaged(folder, error) from error
    if index.status == "failed" and not allow_failed:
        raise GateError(f"{folder} records a failed run, and holds no engine. Its report.html says what failed.")
    names = list(index.files)
    for engine, entry in zip(index.engines, stored["engines"], strict=True):
        if engine.path:
            names += [engine.path, str(entry.get("file")), engine.task or engine.path, *engine.files]
    if escaping := [name for name in names if not is_inside(name)]:
        raise InputError(f"{path} names {escaping[0]}, which is outside its folder.")
    return index


class _Named(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def target(self) -> str | None: ...

    @property
    def stages(self) -> Sequence[object]: ...


_Entry = TypeVar("_Entry", bound=_Named)


def pick(engines: Sequence[_Entry], name: str | None) -> _Entry:
    """Return the engine with this id, with this id before its `@`, or for this target; of `stages`, the first."""
    found = [e for e in engines if name in (None, e.id, e.id.partition("@")[0], e.target)]
    found = [e for e in found if e.stages] or found
    if len(found) > 1:
        raise InputError(f"there are several engines: {', '.join(e.id for e in found)}. Name one with `engine`.")
    if not found:
        raise InputError(f"there is no engine `{name}`. {suggest(name, [e.id for e in engines])}")
    return found[0]


def code_digests(files: Mapping[str, str]) -> set[str]:
    """Return the digests of those of an engine's `files` that are Python, which its task runs."""
    return {digest for name, digest in files.items() if name.endswith(".py")}


def mismatches(folder: Path, files: Mapping[str, str]) -> list[str]:
    """Return a message for each of `files` that is missing from `folder`, or lacks its digest."""
    problems = []
    for name, digest in files.items():
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif digests.of_file(folder / name) != digest:
            problems.append(f"{name} does not match its digest")
    return problems


def engine_problems(folder: Path, entry: Mapping[str, Any], checked: Mapping[str, str] | None = None) -> list[str]:
    """Return what is wrong with the files of an entry of `engines`. Each that loading reads must have a digest.

    Those in `checked`, which has digests by name, are not read again.
    """
    engine = EngineFiles.from_json(entry)
    assert engine.path is not None
    read = [f"{engine.path.rpartition('/')[0]}/{name}" for name in Engine.at(folder, entry).file_names]
    if engine.task:
        present = (path.relative_to(folder).as_posix() for path in digests.files_in(folder / engine.task))
        read += sorted({f"{engine.task}/{TASK_FILE}", *present})
    problems = [f"{name} has no digest" for name in read if name not in engine.files]
    for name, digest in dict.fromkeys([*engine.files.items(), (engine.path, engine.sha256)]):
        if not checked or checked.get(name) != digest:
            problems += mismatches(folder, {name: digest})
    return problems
