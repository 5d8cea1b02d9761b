"""Runs a release's engines on this host: the gates that were deferred to it, or else the samples that were stored."""

import json
import shutil
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from optimizer.api import MADE_UP, Artifact, Context, Gate, Options, Pass, Verdict
from optimizer.core.system import tools
from optimizer.core.tensors import arrays
from optimizer.core.tensors.comparison import distance
from optimizer.pipeline.execution.executor import Executor, Job, LocalExecutor, Outcome
from optimizer.recipe import registry
from optimizer.recipe.secrets import Secrets, variables_in
from optimizer.release.assembly import hide_samples, redact_engine, this_host
from optimizer.release.engines import apply_verdict, gate_failures, overall_status
from optimizer.release.manifest import DeferredGate, EngineEntry, Host, Manifest, first_problem, unset
from optimizer.release.reading import published_engine
from optimizer.runtime import Feed, InputError, OptimizeError, digests
from optimizer.runtime.files import META, is_inside


def run_engines(manifest: Manifest, folder: Path, scratch: Path) -> tuple[list[OptimizeError], dict[str, Path]]:
    """Run every engine of the release in `folder`, and update `manifest` in place.

    Return what failed, and the files of samples that deferred gates made up, by their places in a release.
    """
    errors: list[OptimizeError] = []
    samples = {}
    with closing(LocalExecutor(1)) as executor:
        for number, engine in enumerate(manifest.engines):
            published = published_engine(folder, engine)
            published.target.require()
            home = scratch / str(number)
            shutil.copytree(published.folder, home / "engine", symlinks=True)
            (home / "engine" / META).write_text(json.dumps(engine.to_json()), encoding="utf-8")
            named = [engine.samples or "", *(path for gate in engine.deferred for path in gate.inputs.values())]
            if not all(map(is_inside, named)):
                raise InputError(f"{folder}: the manifest names samples outside its folder.")
            if engine.deferred:
                secrets = Secrets()
                for gate in engine.deferred:
                    gate.options = secrets.restore(gate.options)
                with secrets.hidden_in_errors():
                    _run_deferred(engine, folder, home, executor, manifest)
                redact_engine(engine, secrets)
                hide_samples(engine)
                if made_up := next(iter(sorted(home.glob(f"*/gate/{MADE_UP}"))), None):
                    engine.samples = (
                        f"samples/{digests.of_value([digests.of_file(made_up), engine.sha256])[:12]}.arrays"
                    )
                    samples[engine.samples] = made_up
            else:
                apply_verdict(engine, "verify", _replay_samples(engine, folder, home, executor))
            if failures := gate_failures(engine):
                errors += failures
                engine.status = "failed"
    manifest.status = "failed" if errors else overall_status(manifest.engines)
    return errors, samples


def replay_limit(engine: EngineEntry, stated: Iterable[Feed]) -> float:
    """Return how far replayed outputs may be off. `stated` is what follows the outputs in the file of samples."""
    return min([engine.replay_limit, *(float(each["limit"]) for each in stated)])


def _replay_samples(engine: EngineEntry, folder: Path, scratch: Path, executor: Executor) -> Verdict:
    """Compare the engine's outputs here with those it was validated with."""
    samples = (folder / engine.samples).absolute() if engine.samples else None
    context = Context({"engine": Artifact(scratch / "engine", "")}, scratch / "replay", facts={"samples": samples})
    job = Job("replay", registry.get("replay").options(), context, scratch / "log", isolated=True)
    _run_job(job, executor, f"{engine.id} does not run on this host")
    (got,) = arrays.read(context.workspace / "outputs" / "outputs")
    _, wanted, *stated = arrays.read(samples) if samples else ({}, got)
    caveats = []
    if not samples:
        caveats.append("no samples were stored, so it ran on random ones and only NaN was looked for")
    name, _, built = engine.runtime.partition(" ")
    if not (here := tools.version(name) or "").startswith(built) and not built.startswith(here):
        caveats.append(f"validated with {engine.runtime}, and this host has {here}")
    if (device := published_engine(folder, engine).target.hardware()) != engine.device:
        caveats.append(f"validated on {engine.device}, and this is {device}")
    error, limit = distance(wanted, got), replay_limit(engine, stated)
    failure = f"its outputs here differ from the validated ones by {error:.3g}; the limit is {limit:g}. Build it here."
    return Verdict([Gate("replay", error, "max", limit, failure)], caveats=caveats)


def _load_gate(gate: DeferredGate, folder: Path) -> tuple[Pass[Any], Options]:
    """Return a deferred gate's pass and options. These may name no file: nothing from a release is run as code."""
    if gate.pass_name not in registry.names() or not registry.get(gate.pass_name).replayable:
        raise InputError(f"{folder}: the gate `{gate.pass_name}` is not one that this installation can replay.")
    definition = registry.get(gate.pass_name)
    try:
        return definition, definition.options.model_validate(gate.options, context={"folder": folder, "inert": True})
    except ValidationError as error:
        unset_names = ", ".join(variables_in(gate.options))
        way_out = f"Set {unset_names} in the environment." if unset_names else "Build the release again."
        problem = first_problem(error)
        raise InputError(f"{folder}: the options of {gate.step} cannot be used ({problem}). {way_out}") from error


def _run_job(job: Job, executor: Executor, failure: str) -> Outcome:
    """Run a job and wait for it. If it fails, raise its error with `failure` in front."""
    outcome = executor.submit(job).result()
    if outcome.error:
        raise type(outcome.error)(f"{failure}: {outcome.error}")
    return outcome


def _run_deferred(engine: EngineEntry, folder: Path, scratch: Path, executor: Executor, manifest: Manifest) -> None:
    """Run and judge the gates that were left to this host. Updates `engine` and the manifest's steps in place."""
    target = published_engine(folder, engine).target
    for number, gate in enumerate(engine.deferred):
        definition, options = _load_gate(gate, folder)
        assert definition.judge is not None
        inputs = {kind: Artifact(folder.absolute() / path, "") for kind, path in gate.inputs.items()}
        inputs["engine"] = Artifact(scratch / "engine", "")
        context = Context(inputs, scratch / str(number), target=target)
        job = Job(gate.pass_name, options, context, scratch / f"{number}.log", isolated=True)
        outcome = _run_job(job, executor, f"{gate.step} failed")
        measured = replace(context, inputs=inputs | {"gate": Artifact(context.workspace / "gate", "")})
        judging = replace(job, context=measured, isolated=False, judging=True)
        verdict = _run_job(judging, executor, f"{gate.step} failed").verdict
        assert verdict is not None
        apply_verdict(engine, gate.step, verdict)
        for step in manifest.steps:
            if step.id == gate.step:
                step.status = "ran"
                step.seconds = round(outcome.seconds, 3)
                step.passed = verdict.passed
                step.device = target.hardware()
                unset(step, "reason")
    unset(engine, "deferred")
    engine.status = "validated"
    engine.device = target.hardware()
    packages = {name: tools.version(name) for name in target.definition.tools}
    engine.validated_on = Host.model_validate(this_host(packages, gpu=True))
    engine.files = {name: digest for name, digest in engine.files.items() if not name.startswith("deferred/")}
