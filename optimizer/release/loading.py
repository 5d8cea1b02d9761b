"""Opens a published output folder."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from optimizer import backends
from optimizer.backends.sharing import Shared
from optimizer.errors import GateError, InputError, SetupError, suggest
from optimizer.metrics import processor
from optimizer.release import encryption, oci
from optimizer.release.manifest import MANIFEST, SCHEMA_VERSION, EngineEntry, Manifest, first_problem
from optimizer.release.prediction import Predictor
from optimizer.storage import digests, remote
from optimizer.storage.files import is_inside
from optimizer.system import dlpack
from optimizer.system.lazy import np
from optimizer.system.runtimes import RUNTIMES
from optimizer.tensors import generation, profiles
from optimizer.tensors.arrays import Feed
from optimizer.tensors.signature import spell


def located(folder: str | PathLike[str]) -> Path:
    """A release's folder on this host, given its path or URL, or an OCI layout that holds it."""
    path = remote.local_path(folder)
    return oci.unpacked(path) if (path / oci.MARKER).is_file() else path


def read_manifest(folder: Path, *, allow_failed: bool = False) -> Manifest:
    """An output folder's manifest, validated, and naming no file outside the folder."""
    path = folder / MANIFEST
    try:
        match stored := json.loads(path.read_bytes()):
            case {"schema_version": int(version)} if version > SCHEMA_VERSION:
                raise SetupError(f"{path} has schema version {version}. Upgrade optimize to read it.")
        manifest = Manifest.model_validate(stored)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read ({error.strerror}). Name a folder that `optimize run` wrote."
        ) from error
    except (ValueError, RecursionError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(
            f"{path} is damaged or is not a manifest ({cause}). Copy or build the release again."
        ) from error
    if manifest.status == "failed" and not allow_failed:
        raise GateError(f"{folder} records a failed run, and holds no engine. Its report.html says what failed.")
    names = list(manifest.files)
    for engine in manifest.engines:
        if engine.path:
            names += [engine.path, engine.file, engine.task or engine.path, *engine.files]
    if escaping := [name for name in names if not is_inside(name)]:
        raise InputError(f"{path} names {escaping[0]}, which is outside its folder.")
    return manifest


def published_engine(folder: Path, entry: EngineEntry) -> backends.Engine:
    """The engine that an entry of this output folder's manifest describes."""
    assert entry.path is not None
    if entry.backend not in RUNTIMES:
        raise InputError(
            f"{folder / MANIFEST}: the backend of {entry.id}, `{entry.backend}`, is unknown. "
            "Upgrade optimize, or copy the release again."
        )
    return backends.Engine((folder / entry.path).parent, entry)


def mismatches(folder: Path, files: Mapping[str, str]) -> list[str]:
    problems = []
    for name, digest in files.items():
        if not (folder / name).is_file():
            problems.append(f"{name} is missing")
        elif digests.of_file(folder / name) != digest:
            problems.append(f"{name} does not match its digest")
    return problems


def engine_problems(folder: Path, engine: EngineEntry, checked: Mapping[str, str] | None = None) -> list[str]:
    """Every file that loading the engine reads must have a digest. Those in `checked` are not read again."""
    assert engine.path is not None
    home = engine.path.rpartition("/")[0]
    read = [f"{home}/{name}" for name in (engine.file, *backends.Engine(folder / home, engine).extra_files)]
    if engine.task:
        present = (path.relative_to(folder).as_posix() for path in digests.files_in(folder / engine.task))
        read += sorted({f"{engine.task}/{processor.FILE}", *present})
    problems = [f"{name} has no digest" for name in read if name not in engine.files]
    for name, digest in dict.fromkeys([*engine.files.items(), (engine.path, engine.sha256)]):
        if not checked or checked.get(name) != digest:
            problems += mismatches(folder, {name: digest})
    return problems


def pick(manifest: Manifest, name: str | None) -> EngineEntry:
    """The engine with this id, with this id before its `@`, or for this target."""
    engines = manifest.engines
    found = [e for e in engines if name in (None, e.id, e.id.partition("@")[0], e.target)]
    if len(found) > 1:
        raise InputError(f"there are several engines: {', '.join(e.id for e in found)}. Name one with `engine`.")
    if not found:
        raise InputError(f"there is no engine `{name}`. {suggest(name, [e.id for e in engines])}")
    return found[0]


class LoadedEngine:
    """A published engine, with the settings that it was validated under. Several threads may share it."""

    def __init__(self, engine: backends.Engine, task: Path | None = None, guessed: Sequence[str] = ()) -> None:
        self._engine, self._task = engine, task
        # The settings of its preprocessing that nobody has confirmed.
        self.guessed = guessed
        self.inputs = engine.inputs
        self.description = engine.description.to_json()
        self._profiles = engine.profiles if engine.target.runtime.gpu else []
        self._gpu = engine.target.index if engine.target.runtime.gpu else None
        self._runner = Shared(engine.load())
        # What must last as long as it does.
        self.resources = ExitStack()

    def _array(self, name: str, given: Any) -> Any:
        if isinstance(given, np.ndarray):
            return np.asarray(given, order="C")
        if not dlpack.is_on_gpu(given):
            return np.asarray(given, order="C")
        from optimizer.system import streams

        array, device = dlpack.taken(given, name, streams.to_host), self._gpu
        if array.device != device:
            where = "the CPU" if device is None else f"GPU {device}"
            raise InputError(f"`{name}` is on GPU {array.device}, and the engine runs on {where}. Move it there.")
        is_shape = any(profile.get(name, {}).get("values") for profile in self._profiles)
        return np.asarray(array) if is_shape or self._engine.description.generation else array

    def run(self, feed: Mapping[str, Any]) -> Feed:
        """From arrays to arrays, by name. If an input is on the GPU, through DLPack, so are the outputs."""
        names = [tensor.name for tensor in self.inputs]
        if unknown := [name for name in feed if name not in names]:
            raise InputError(f"the engine has no input `{unknown[0]}`. {suggest(unknown[0], names)}")
        arrays = {name: self._array(name, given) for name, given in feed.items()}
        if self._engine.description.generation:
            arrays = generation.completed(arrays, self.inputs)
        for tensor in self.inputs:
            if (array := arrays.get(tensor.name)) is None:
                raise InputError(f"the input {tensor} is missing.")
            if array.dtype.name != tensor.dtype or not tensor.admits(array.shape):
                raise InputError(f"the engine takes {tensor}, and was given {array.dtype.name}, {spell(array.shape)}.")
        if self._profiles and not any(profiles.contains(p, profiles.measured_for(p, arrays)) for p in self._profiles):
            raise InputError(f"{profiles.outside(profiles.measured_for(self._profiles[0], arrays), self._profiles)}.")
        return self._runner.run(arrays)

    @cached_property
    def predictor(self) -> Predictor:
        if self._task is None:
            raise InputError(
                "this release holds no preprocessing, since an earlier version of optimize wrote it. "
                "Run its recipe again, or give prepared arrays to `optimizer.load(folder).run`."
            )
        return Predictor(processor.Processor.restored(self._task), self._engine, self._runner)

    def predict(self, items: Iterable[Any], *, max_new_tokens: int | None = None) -> list[Any]:
        """One plain JSON value for each raw item, in the form of the release's task."""
        return list(self.predictor.generating(max_new_tokens).results(self.predictor.listed(items)))

    def close(self) -> None:
        self._runner.close()
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load(
    folder: str | PathLike[str],
    engine: str | None = None,
    *,
    allow_unvalidated: bool = False,
    key: str | PathLike[str] | None = None,
) -> LoadedEngine:
    """Open an engine of an output folder, after checking its files against their digests. `key` decrypts it."""
    root = located(folder).absolute()
    manifest = read_manifest(root)
    chosen = pick(manifest, engine)
    if problems := engine_problems(root, chosen):
        raise GateError(f"{root}: {'; '.join(problems)}. Copy or build the release again.")
    if chosen.status != "validated" and not allow_unvalidated:
        raise GateError(
            f"{chosen.id} has not been validated. Run `optimize verify {root} --run --out DIR` on this host, "
            "or pass `allow_unvalidated=True` (`--allow-unvalidated` to `optimize predict`)."
        )
    task = root / chosen.task if chosen.task else None
    with ExitStack() as stack:
        published = published_engine(stack.enter_context(encryption.in_clear(root, manifest, key, chosen.id)), chosen)
        loaded = LoadedEngine(published, task, manifest.task.guessed if manifest.task else ())
        # On a GPU, another thread or shape may open the file again.
        if published.target.runtime.gpu:
            loaded.resources = stack.pop_all()
    return loaded
