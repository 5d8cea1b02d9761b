"""Assembles the manifest from the steps' records, and decides what the run amounts to."""

from __future__ import annotations

import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from optimizer.errors import GateError, OptimizeError, combined
from optimizer.metrics.verdicts import Verdict
from optimizer.pipeline.caching.keys import plain
from optimizer.pipeline.caching.store import Store
from optimizer.pipeline.plan import Plan
from optimizer.pipeline.planning.steps import Result, Step, gates_of
from optimizer.release.contents import Release, attach_engine, attach_packages
from optimizer.release.report.summary import figure
from optimizer.storage import digests
from optimizer.system import cuda, host, tools

SCHEMA_VERSION = 1


def apply_verdict(engine: dict[str, Any], step: str, verdict: Verdict) -> None:
    engine["gates"] += [gate.to_json() | {"step": step} for gate in verdict.gates]
    engine["caveats"] = list(dict.fromkeys(engine["caveats"] + verdict.caveats))
    engine.update(verdict.measured)


def gate_failures(engine: dict[str, Any]) -> list[OptimizeError]:
    failed = [gate for gate in engine["gates"] if not gate["passed"]]
    return [
        GateError(f"{gate['step'].partition('@')[0]} failed for {engine['id']}: {gate['message']}") for gate in failed
    ]


def overall(engines: list[dict[str, Any]]) -> str:
    return "unvalidated" if any(engine["status"] == "unvalidated" for engine in engines) else "validated"


def environment(packages: dict[str, Any], *, gpu: bool) -> dict[str, Any]:
    gpus = cuda.gpus() if gpu else ()
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": dict(sorted(packages.items())),
        "device": {"cpu": host.cpu(), "gpus": list(map(str, gpus))},
        "driver": {"version": host.driver_version(), "cuda": gpus[0].cuda} if gpus else None,
    }


def assemble(plan: Plan) -> Release:
    store, steps, results, problems = plan.store, plan.steps, plan.results, plan.problems
    recipe, redact = store.recipe, store.recipe.document.redact
    results = {name: results.get(name) or Result("skipped", reason="the run stopped first") for name in steps}
    release = Release({})
    built = [
        s for s in steps.values() if "engine" in s.definition.gives and not s.definition.gathers and results[s.id].done
    ]
    engines = {step.id: _engine(step, steps, results) for step in built}
    losers = _apply_selections(engines, steps, results)
    errors = problems + [result.error for result in results.values() if result.error]
    errors += [error for name, engine in engines.items() if name not in losers for error in gate_failures(engine)]
    if errors:
        if any(
            not gate["passed"] and ("metric" in gate or gate["name"] == "finite")
            for e in engines.values()
            for gate in e["gates"]
        ):
            errors += [GateError(f"  `optimize diagnose {recipe.document.path.name}` ranks the layers responsible.")]
        error = combined(errors)
        release.error = type(error)(redact(str(error)))
        logs = {name: result.log for name, result in results.items() if result.log and result.log.exists()}
        release.logs = {name: redact(path.read_text("utf-8", "replace")) for name, path in logs.items()}
    else:
        for name in engines.keys() - losers:
            attach_engine(release, engines[name], steps, results, samples=recipe.store_samples)
    for engine in engines.values():
        engine |= redact({key: engine[key] for key in ("gates", "caveats", "changed") if key in engine})
        for sample in () if recipe.store_samples else engine.get("changed", ()):
            sample.pop("name", None)
    published = [engine for name, engine in engines.items() if name not in losers]
    packages = {name: version for step in steps.values() for name, version in step.versions.items()}
    packages[tools.DISTRIBUTION] = tools.version(tools.DISTRIBUTION)
    export = next(results[step.id] for step in steps.values() if step.name == "export")
    used = {name for step in steps.values() for name in step.uses.data.values()}
    release.manifest = {
        "schema_version": SCHEMA_VERSION,
        "status": "failed" if errors else overall(published),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "recipe": {"name": redact(recipe.name), "version": 1, "sha256": digests.of_file(recipe.document.path)},
        "source": {
            "model": redact(recipe.url or (recipe.model if "://" in recipe.model else Path(recipe.model).name)),
            "sha256": export.fingerprint.get("files", {}).get("model"),
            **export.notes,
        },
        "targets": [
            {"name": t.name, "backend": t.backend} | ({"reason": t.reason} if t.reason else {}) for t in recipe.targets
        ],
        "data": {name: _data_set(name, store, steps, results) for name in recipe.data if name in used},
        "environment": environment(packages, gpu=any(target.runtime.gpu for target in recipe.targets))
        | {"git_commit": host.git_commit(recipe.folder)},
        "steps": [_step(step, results[step.id], store) for step in steps.values()],
        "engines": published,
        "rejected": [engine for name, engine in engines.items() if name in losers],
        "packages": [] if errors else attach_packages(release, published, steps, results),
        "warnings": [f"{name}: {warning}" for name, result in results.items() for warning in result.warnings]
        + redact(store.cache.mirror.warnings() if store.cache.mirror else []),
        "errors": _portable(str(release.error), store).split("\n") if release.error else [],
    }
    return release


def _portable(text: str, store: Store) -> str:
    text = text.replace(str(store.cache.folder), "CACHE").replace(str(store.recipe.folder), ".")
    return str(store.recipe.document.redact(text))


def _options(options: Any, store: Store) -> Any:
    """A file is shown by its name: the step's key and the data set's digest cover its content."""
    return store.recipe.document.redact(plain(options.model_dump(), lambda path: path.name))


def _data_set(name: str, store: Store, steps: dict[str, Step], results: dict[str, Result]) -> dict[str, Any]:
    data = store.recipe.data[name]
    staged = [
        s.inputs.get(f"data:{role}") for s in steps.values() for role, used in s.uses.data.items() if used == name
    ]
    samples = results[staged[0].step].outputs.get("samples") if staged[0] else None
    try:
        digest = samples.digest if samples else store.keys.data(data)
    except OptimizeError:
        digest = None
    return {"sha256": digest, "random": data.synthetic, "options": _options(data, store)}


def _step(step: Step, result: Result, store: Store) -> dict[str, Any]:
    fingerprint = result.fingerprint
    inputs = fingerprint.get("inputs", {}) | {f"file:{role}": d for role, d in fingerprint.get("files", {}).items()}
    inputs = {f"data:{role}": digest for role, digest in fingerprint.get("data", {}).items()} | inputs
    record = {
        "id": step.id,
        "pass": step.name,
        "target": step.target and step.target.name,
        "status": result.status,
        "key": result.key,
        "seconds": round(result.seconds, 3),
        "needs": step.waits_for,
        "options": _options(step.options, store),
        "inputs": inputs,
        "outputs": {kind: artifact.digest for kind, artifact in result.outputs.items()},
        "tools": fingerprint.get("tools", {}),
        "device": step.uses.device,
        "notes": store.recipe.document.redact(result.notes),
    }
    optional: dict[str, Any] = {"passed": result.verdict and result.verdict.passed, "reason": result.reason}
    optional["error"] = result.error and _portable(str(result.error), store)
    return record | {key: value for key, value in optional.items() if value is not None}


def _engine(step: Step, steps: dict[str, Step], results: dict[str, Result]) -> dict[str, Any]:
    artifact, gates = results[step.id].outputs["engine"], gates_of(step.id, steps)
    engine = {"id": step.id, "target": step.target and step.target.name, "status": "validated", "path": None}
    described: dict[str, Any] = engine | {"gates": [], "caveats": []} | artifact.meta
    for gate in gates:
        if verdict := results[gate.id].verdict:
            apply_verdict(described, gate.id, verdict)
    if not all(results[gate.id].passed for gate in gates):
        described["status"] = "unvalidated" if step.uses.deferred else "failed"
    return described


def _apply_selections(
    engines: dict[str, dict[str, Any]], steps: dict[str, Step], results: dict[str, Result]
) -> set[str]:
    """Returns the engines that lost. A selection's later gates count for its winner."""
    candidates: dict[str, set[str]] = {}
    winners: dict[str, str] = {}
    for step in steps.values():
        if step.definition.gathers and results[step.id].done:
            entrants = [winners.get(link.step, link.step) for link in step.inputs.values()]
            candidates[step.id] = {name for name in entrants if name in engines}
            chosen = results[step.id].outputs["engine"].digest
            winner = winners[step.id] = next(
                name
                for name in entrants
                if name in engines
                and engines[name]["status"] == "validated"
                and results[name].outputs["engine"].digest == chosen
            )
            timings = results[step.id].notes.get("milliseconds", {})
            for name in candidates[step.id]:
                time = timings.get(results[name].outputs["engine"].digest)
                verdict = "the fastest that passed its gates" if name == winner else f"slower than {winner}"
                reason = f"{verdict}: {figure(time)} ms a sample" if time else verdict
                engines[name]["selection"] = reason if engines[name]["status"] == "validated" else "it failed its gates"
            for gate in gates_of(step.id, steps):
                if judged := results[gate.id].verdict:
                    apply_verdict(engines[winner], gate.id, judged)
                if not results[gate.id].passed:
                    engines[winner]["status"] = "failed"
    losers = {name for step, names in candidates.items() for name in names if name != winners[step]}
    final = {winner for step, winner in winners.items() if not any(step in steps[s].waits_for for s in winners)}
    return losers - final
