"""The files of a release: each engine with its samples and deferred gates, and the packages."""

from pathlib import Path
from typing import Any

from optimizer.api import MADE_UP, SAMPLES, TRACE, Artifact
from optimizer.packaging import requirements, server_image
from optimizer.pipeline.plan import RunPlan
from optimizer.pipeline.planning.steps import Step, gates_of
from optimizer.release import oci
from optimizer.release.folders import File
from optimizer.release.manifest import DeferredGate, EngineEntry, PackageEntry
from optimizer.runtime import digests
from optimizer.runtime.encryption import CRYPTOGRAPHY, ENCRYPTED_FOLDERS, Key
from optimizer.runtime.files import META

_UNTELLING = (
    "made-up inputs hardly move its outputs, so `verify --run` proves little. `store_samples: true` publishes real ones"
)


class ReleaseFiles:
    """Collects the files to publish from a run's results."""

    def __init__(self, plan: RunPlan, key: Key | None, scratch: Path, *, signed: bool) -> None:
        self._recipe, self._steps, self._results = plan.store.recipe, plan.steps, plan.results
        self._key, self._scratch = key, scratch
        # Paths are within the output folder.
        self.by_path: dict[str, File] = {}
        self._requirements = [CRYPTOGRAPHY.name] if key or signed else []

    def _short_name(self, digest: str) -> str:
        """Return a short name that depends on the key too, so that other bytes never overwrite a release's file."""
        return digests.of_value([digest, self._key.id])[:12] if self._key else digest[:12]

    def _add_file(self, name: str, path: Path) -> str:
        """Publish a file, encrypted if need be, and return the digest of the published bytes."""
        if self._key and name.startswith(ENCRYPTED_FOLDERS):
            path = self._key.encrypt(name, path, self._scratch)
        self.by_path[name] = File(path, digests.of_file(path))
        return self.by_path[name].digest

    def _add_artifact(self, artifact: Artifact, folder: str, *, meta: bool) -> dict[str, str]:
        """Publish an artifact in `folder`. Returns each file's digest by its path."""
        paths = [path for path in digests.files_in(artifact.folder) if meta or path != artifact.folder / META]
        names = {f"{folder}/{path.relative_to(artifact.folder).as_posix()}": path for path in paths}
        return {name: self._add_file(name, path) for name, path in names.items()}

    def add_engine(self, engine: EngineEntry) -> None:
        """Publish an engine with its samples and deferred gates, and write their places into its entry."""
        artifact = self._results[engine.id].outputs["engine"]
        others = [path for path in digests.files_in(artifact.folder) if path.name not in (META, engine.file)]
        folder = f"engines/{engine.id}-{self._short_name(artifact.digest if others else engine.sha256)}"
        engine.files = self._add_artifact(artifact, folder, meta=False)
        engine.path = f"{folder}/{engine.file}"
        engine.sha256 = engine.files[engine.path]
        gates = gates_of(engine.id, self._steps)
        judged_by = next((gate.inputs["task"] for gate in gates if "task" in gate.inputs), None)
        needed = requirements.engine_requirements(engine)
        if link := self._steps[engine.id].inputs.get("fold", judged_by):
            task = self._results[link.step].outputs[link.kind]
            engine.task = f"tasks/{task.digest[:12]}"
            engine.files |= self._add_artifact(task, engine.task, meta=False)
            needed += requirements.processor_requirements(task.folder, generates=bool(engine.generation))
        self._requirements += needed + requirements.decoder_requirements(engine.job)
        self.by_path[requirements.REQUIREMENTS] = File.of(requirements.requirements_text(self._requirements).encode())
        if samples := self._add_gate_file(gates, SAMPLES if self._recipe.store_samples else MADE_UP, "samples"):
            engine.samples = samples
        measured = (found.meta for gate in gates for found in self._results[gate.id].outputs.values())
        if not self._recipe.store_samples and any(meta.get("telling") is False for meta in measured):
            engine.caveats = [*engine.caveats, _UNTELLING]
        if trace := self._add_gate_file(gates, TRACE, "traces"):
            engine.trace = trace
        for gate in gates:
            if gate.deferred:
                self._add_deferred(engine, gate)

    def _add_gate_file(self, gates: list[Step], name: str, folder: str) -> str | None:
        """Publish the first file of this name that one of `gates` wrote, and return its place."""
        stored = (found.folder / name for gate in gates for found in self._results[gate.id].outputs.values())
        if (path := next(filter(Path.exists, stored), None)) is None:
            return None
        place = f"{folder}/{self._short_name(digests.of_file(path))}{path.suffix}"
        self._add_file(place, path)
        return place

    def _add_deferred(self, engine: EngineEntry, gate: Step) -> None:
        inputs = {}
        for name, link in gate.inputs.items():
            if name != "engine":
                needed = self._results[link.step].outputs[link.kind]
                inputs[name] = f"deferred/{link.kind}-{self._short_name(needed.digest)}"
                engine.files |= self._add_artifact(needed, inputs[name], meta=True)
        place = self._recipe.place_of(gate.id)
        options = self._recipe.document.secrets.redact_options(_replayable_options(gate), place)
        entry = DeferredGate(step=gate.id, pass_name=gate.name, options=options, inputs=inputs)
        engine.deferred = [*engine.deferred, entry]

    def add_packages(self, engines: list[EngineEntry]) -> list[PackageEntry]:
        """Publish the packages of these engines, and return their entries."""
        ids = {engine.id: engine for engine in engines}
        # A package that follows a selection knows its engine only by content.
        by_digest = {self._results[engine.id].outputs["engine"].digest: engine.id for engine in reversed(engines)}
        entries = []
        for name, result in self._results.items():
            if (package := result.outputs.get("package")) and (link := self._steps[name].inputs.get("engine")):
                digest = self._results[link.step].outputs["engine"].digest
                if engine := link.step if link.step in ids else by_digest.get(digest):
                    entries.append(self._add_package(name, ids[engine], package, ids))
        return entries

    def _add_package(
        self, name: str, engine: EngineEntry, package: Artifact, others: dict[str, EngineEntry]
    ) -> PackageEntry:
        format = package.meta.get("format", "")
        path = f"{oci.FOLDER if format == oci.FORMAT else 'packages'}/{name}-{package.digest[:12]}"
        # Triton's and DeepStream's files hold the engine in clear.
        if not self._key:
            self._add_artifact(package, path, meta=False)
        if format == oci.FORMAT:
            files = engine.files | {n: d for stage in engine.stages for n, d in others[stage.engine].files.items()}
            image = server_image.image_files(oci.FOLDER, engine.id, files, encrypted=self._key is not None)
            self.by_path |= {name: File.of(content) for name, content in image.items()}
        stated = {key: package.meta[key] for key in ("requires", "server") if package.meta.get(key)}
        shown = oci.FOLDER if format == oci.FORMAT else path
        return PackageEntry(id=name, engine=engine.id, format=format, path=shown, **stated)


def _replayable_options(gate: Step) -> Any:
    """Return a gate's options as JSON, without unkeyed files: what those gave is among its inputs."""
    files = {name for name in gate.definition.unkeyed if _names_file(getattr(gate.options, name))}
    options = gate.options.model_dump(mode="json", by_alias=True, exclude=files)
    written = gate.options.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return _without_default_nulls(options, written)


def _names_file(value: Any) -> bool:
    return any(map(_names_file, value)) if isinstance(value, list | tuple) else isinstance(value, Path)


def _without_default_nulls(value: Any, written: Any) -> Any:
    """Return `value` without nulls, but for those that the recipe has `written`, which may turn a default off."""
    if isinstance(value, list) and isinstance(written, list):
        return list(map(_without_default_nulls, value, written))
    if isinstance(value, dict) and isinstance(written, dict):
        kept = {key: item for key, item in value.items() if item is not None or key in written}
        return {key: _without_default_nulls(item, written.get(key)) for key, item in kept.items()}
    return value
