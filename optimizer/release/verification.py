"""Checks a release against its manifest, and runs the gates that were deferred to a host with the GPU."""

from __future__ import annotations

import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from optimizer import digests, registry, tools
from optimizer.api import META, Artifact, Context
from optimizer.backends import Engine
from optimizer.errors import GateError, InputError, OptimizeError, combined
from optimizer.pipeline.executor import Executor, Job, LocalExecutor
from optimizer.release import publish
from optimizer.release.loading import mismatches, read_manifest
from optimizer.release.manifest import Release, apply_verdict, environment, gate_failures, overall


def verify(folder: Path, *, run: bool = False, out: Path | None = None) -> dict[str, Any]:
    """The manifest, with the results of its deferred gates if `run`. Only `out` is ever written to."""
    manifest = read_manifest(folder)
    listed = {name for engine in manifest["engines"] for name in engine["files"]} | {publish.MANIFEST, publish.REPORT}
    problems = [problem for engine in manifest["engines"] for problem in mismatches(folder, engine)]
    present = (path.relative_to(folder).as_posix() for path in digests.files_in(folder))
    problems += [f"{name} is not in the manifest" for name in present if name not in listed]
    if problems:
        raise GateError("\n".join(f"{folder}: {problem}." for problem in dict.fromkeys(problems)))
    if not run:
        return manifest
    if out is not None:
        publish.check_destination(out)
    errors: list[OptimizeError] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, closing(LocalExecutor(1)) as executor:
        for number, engine in enumerate(manifest["engines"]):
            if engine.get("deferred"):
                _replay(engine, folder, Path(scratch, str(number)), executor, manifest)
                errors += gate_failures(engine)
    manifest["status"] = "failed" if errors else overall(manifest["engines"])
    if errors:
        error = combined(errors)
        error.manifest = manifest
        raise error
    if out is not None:
        files = {name: (folder / name, digest) for e in manifest["engines"] for name, digest in e["files"].items()}
        publish.publish(Release(manifest, files), out)
    return manifest


def _replay(engine: dict[str, Any], folder: Path, scratch: Path, executor: Executor, manifest: dict[str, Any]) -> None:
    target = Engine(folder, engine).target
    target.require()
    shutil.copytree((folder / engine["path"]).parent, scratch / "engine")
    (scratch / "engine" / META).write_text(json.dumps(engine), encoding="utf-8")
    for number, gate in enumerate(engine.pop("deferred")):
        if gate["pass"] not in registry.names() or not registry.get(gate["pass"]).replayable:
            raise InputError(f"{folder}: the gate `{gate['pass']}` is not one that this installation can replay.")
        definition = registry.get(gate["pass"])
        assert definition.judge is not None
        options = definition.options.model_validate(gate["options"])
        inputs = {kind: Artifact(folder.absolute() / path, "") for kind, path in gate["inputs"].items()}
        inputs["engine"] = Artifact(scratch / "engine", "")
        context = Context(inputs, scratch / str(number), target=target)
        outcome = executor.submit(Job(gate["pass"], options, context, scratch / f"{number}.log", True)).result()
        if outcome.error:
            raise type(outcome.error)(f"{gate['step']} failed: {outcome.error}")
        verdict = definition.judge(options, inputs | {"gate": Artifact(context.workspace / "gate", "")})
        apply_verdict(engine, gate["step"], verdict)
        for step in (step for step in manifest["steps"] if step["id"] == gate["step"]):
            step.pop("reason", None)
            step.update(
                status="ran", seconds=round(outcome.seconds, 3), passed=verdict.passed, device=target.hardware()
            )
    engine["status"] = "failed" if gate_failures(engine) else "validated"
    engine["device"] = target.hardware()
    engine["validated_on"] = environment({name: tools.version(name) for name in target.runtime.tools}, gpu=True)
    engine["files"] = {name: digest for name, digest in engine["files"].items() if not name.startswith("deferred/")}
