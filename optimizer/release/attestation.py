"""The manifest as an in-toto statement with SLSA provenance."""

import json
from typing import Any

from optimizer.release.manifest import Manifest, SourceEntry
from optimizer.runtime import digests
from optimizer.runtime.manifest import MANIFEST
from optimizer.runtime.packages import DISTRIBUTION

_BUILD_TYPE = "urn:recipe-optimizer:build:v1"


def _resource(name: str, digest: str | None) -> dict[str, Any]:
    return {"name": name, "digest": {"sha256": digest}}


def _model(source: SourceEntry) -> dict[str, Any]:
    known = {"sha256": source.sha256, "gitCommit": source.revision}
    return {"name": source.model, "digest": {kind: digest for kind, digest in known.items() if digest}}


def statement(content: bytes) -> dict[str, Any]:
    """Return the statement for a manifest's bytes. Its subjects are those bytes and every file that they list."""
    manifest = Manifest.model_validate(json.loads(content))
    source, environment = manifest.source, manifest.environment
    dependencies = [
        _resource("recipe", manifest.recipe.sha256),
        *map(_model, [stage.source for stage in manifest.stages] or [source]),
        *(_resource(f"data:{name}", data.sha256) for name, data in manifest.data.items()),
    ]
    if environment.git_commit:
        dependencies.append({"name": "checkout", "digest": {"gitCommit": environment.git_commit}})
    dependencies += [{"name": name, "uri": f"pkg:pypi/{name}@{at}"} for name, at in environment.packages.items()]
    parameters = {
        "recipe": manifest.recipe.name,
        "model": source.model,
        "targets": [target.to_json() for target in manifest.targets],
        "steps": {step.id: step.options for step in manifest.steps},
    }
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [_resource(*pair) for pair in {MANIFEST: digests.of_bytes(content), **manifest.files}.items()],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": _BUILD_TYPE,
                "externalParameters": parameters,
                "internalParameters": environment.model_dump(include={"python", "platform", "device", "driver"}),
                "resolvedDependencies": dependencies,
            },
            "runDetails": {
                "builder": {
                    "id": f"urn:{DISTRIBUTION}",
                    "version": {DISTRIBUTION: environment.packages.get(DISTRIBUTION)},
                },
                "metadata": {"finishedOn": manifest.created.replace("+00:00", "Z")},
            },
        },
    }
