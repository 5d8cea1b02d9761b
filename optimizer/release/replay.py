"""Runs a release's engines on this host: the gates that were deferred to it, or else the samples that were stored."""

from __future__ import annotations

import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from optimizer.api import META, Artifact, Context, Gate, Verdict
from optimizer.backends import Engine
from optimizer.backends.description import EngineDescription
from optimizer.errors import InputError, OptimizeError
from optimizer.metrics import limits
from optimizer.pipeline.execution.executor import Executor, Job, LocalExecutor
from optimizer.recipe import registry
from optimizer.release.manifest import apply_verdict, environment, gate_failures, overall
from optimizer.storage.files import is_inside
from optimizer.system import tools
from optimizer.tensors import arrays
from optimizer.tensors.comparison import distance


def settle(manifest: dict[str, Any], folder: Path) -> list[OptimizeError]:
    """Brings the manifest up to date, and returns what failed."""
    errors: list[OptimizeError] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, closing(LocalExecutor(1)) as executor:
        for number, engine in enumerate(manifest["engines"]):
            target, home = Engine(folder, EngineDescription.model_validate(engine)).target, Path(scratch, str(number))
            target.require()
            shutil.copytree((folder / engine["path"]).parent, home / "engine")
            (home / "engine" / META).write_text(json.dumps(engine), encoding="utf-8")
            named = [
                engine.get("samples") or "",
                *(p for g in engine.get("deferred", ()) for p in g["inputs"].values()),
            ]
            if not all(map(is_inside, named)):
                raise InputError(f"{folder}: the manifest names samples outside its folder.")
            if engine.get("deferred"):
                _deferred(engine, folder, home, executor, manifest)
            else:
                apply_verdict(engine, "verify", _replayed(engine, folder, home, executor))
            errors += gate_failures(engine)
            engine["status"] = "failed" if gate_failures(engine) else engine["status"]
    manifest["status"] = "failed" if errors else overall(manifest["engines"])
    return errors


def _replayed(engine: dict[str, Any], folder: Path, scratch: Path, executor: Executor) -> Verdict:
    """Against the engine's own outputs when it was validated. Other kernels may round otherwise, and no more."""
    samples = (folder / engine["samples"]).absolute() if engine.get("samples") else None
    context = Context({"engine": Artifact(scratch / "engine", "")}, scratch / "replay", facts={"samples": samples})
    outcome = executor.submit(Job("replay", registry.get("replay").options(), context, scratch / "log", True)).result()
    if outcome.error:
        raise type(outcome.error)(f"{engine['id']} does not run on this host: {outcome.error}")
    target = Engine(folder, EngineDescription.model_validate(engine)).target
    (got,) = arrays.read(context.workspace / "outputs" / "outputs")
    wanted = list(arrays.read(samples))[1] if samples else got
    caveats = ["no samples were stored, so it ran on random ones and only NaN was looked for"] * (not samples)
    name, _, built = engine["runtime"].partition(" ")
    if not (here := tools.version(name) or "").startswith(built) and not built.startswith(here):
        caveats.append(f"validated with {engine['runtime']}, and this host has {here}")
    caveats += [f"validated on {engine['device']}, and this is {target.hardware()}"] * (
        target.hardware() != engine["device"]
    )
    error, limit = distance(wanted, got), limits.tolerance(engine["asked"], tf32=engine["tf32"]).relative_error / 2
    failure = f"its outputs here differ from the validated ones by {error:.3g}; the limit is {limit:g}. Build it here."
    return Verdict([Gate("replay", error, "max", limit, failure)], caveats=caveats)


def _deferred(
    engine: dict[str, Any], folder: Path, scratch: Path, executor: Executor, manifest: dict[str, Any]
) -> None:
    target = Engine(folder, EngineDescription.model_validate(engine)).target
    for number, gate in enumerate(engine.pop("deferred")):
        if gate["pass"] not in registry.names() or not registry.get(gate["pass"]).replayable:
            raise InputError(f"{folder}: the gate `{gate['pass']}` is not one that this installation can replay.")
        definition = registry.get(gate["pass"])
        assert definition.judge is not None
        options = definition.options.model_validate(gate["options"], context={"folder": folder, "inert": True})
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
    engine["status"] = "validated"
    engine["device"] = target.hardware()
    engine["validated_on"] = environment({name: tools.version(name) for name in target.runtime.tools}, gpu=True)
    engine["files"] = {name: digest for name, digest in engine["files"].items() if not name.startswith("deferred/")}
