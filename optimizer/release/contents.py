"""The files of a release: each engine with its samples and deferred gates, and the packages."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optimizer.api import META, SAMPLES, Artifact
from optimizer.errors import OptimizeError
from optimizer.pipeline.planning.steps import Result, Step, gates_of
from optimizer.storage import digests


@dataclass
class Release:
    manifest: dict[str, Any]
    # The files to publish: path in the output folder, to the source and its digest.
    files: dict[str, tuple[Path, str]] = field(default_factory=dict)
    logs: dict[str, str] = field(default_factory=dict)
    error: OptimizeError | None = None

    def add(self, artifact: Artifact, folder: str, *, meta: bool) -> dict[str, str]:
        """Publish an artifact in `folder`. Returns each file's digest by its path."""
        listing = {name: digest for name, digest in digests.listing(artifact.folder).items() if meta or name != META}
        self.files |= {f"{folder}/{name}": (artifact.folder / name, digest) for name, digest in listing.items()}
        return {f"{folder}/{name}": digest for name, digest in listing.items()}


def attach_engine(
    release: Release, engine: dict[str, Any], steps: dict[str, Step], results: dict[str, Result], *, samples: bool
) -> None:
    artifact = results[engine["id"]].outputs["engine"]
    others = [path for path in digests.files_in(artifact.folder) if path.name not in (META, engine["file"])]
    folder = f"engines/{engine['id']}-{(artifact.digest if others else engine['sha256'])[:12]}"
    engine["files"] = release.add(artifact, folder, meta=False)
    engine["path"] = f"{folder}/{engine['file']}"
    stored = (found.folder / SAMPLES for g in gates_of(engine["id"], steps) for found in results[g.id].outputs.values())
    if samples and (path := next((path for path in stored if path.exists()), None)):
        digest = digests.of_file(path)
        engine["samples"] = f"samples/{digest[:12]}.arrays"
        release.files[engine["samples"]] = (path, digest)
    for gate in (gate for gate in gates_of(engine["id"], steps) if gate.deferred):
        inputs = {}
        for name, link in gate.inputs.items():
            if name != "engine":
                needed = results[link.step].outputs[link.kind]
                inputs[name] = f"deferred/{link.kind}-{needed.digest[:12]}"
                engine["files"] |= release.add(needed, inputs[name], meta=True)
        # A file among the options has done its part: what it gave is among the inputs.
        kept = {name for name in gate.definition.unkeyed if not isinstance(getattr(gate.options, name), Path)}
        options = gate.options.model_dump(mode="json", include=kept, exclude_none=True)
        engine.setdefault("deferred", []).append(
            {"step": gate.id, "pass": gate.name, "options": options, "inputs": inputs}
        )


def attach_packages(
    release: Release, engines: list[dict[str, Any]], steps: dict[str, Step], results: dict[str, Result]
) -> list[dict[str, Any]]:
    """Only those of engines that are published."""
    published = {results[engine["id"]].outputs["engine"].digest: engine["id"] for engine in reversed(engines)}
    packages = []
    for name, result in results.items():
        if (package := result.outputs.get("package")) and (link := steps[name].inputs.get("engine")):
            own = link.step if any(engine["id"] == link.step for engine in engines) else None
            if engine := own or published.get(results[link.step].outputs["engine"].digest):
                release.add(package, folder := f"packages/{name}-{package.digest[:12]}", meta=False)
                packages.append(
                    {"id": name, "engine": engine, "format": package.meta.get("format", ""), "path": folder}
                )
    return packages
