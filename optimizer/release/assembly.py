"""Assembles the manifest from the steps' records, and decides what the run amounts to."""

import platform
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from optimizer.core.options import Options
from optimizer.core.system import host, tools
from optimizer.data.base import EXAMPLE
from optimizer.pipeline.caching.keys import json_value
from optimizer.pipeline.caching.store import StepStore
from optimizer.pipeline.plan import RunPlan
from optimizer.pipeline.planning.steps import Result, Step
from optimizer.recipe.defaults import can_calibrate
from optimizer.recipe.document import Place
from optimizer.recipe.parse import Recipe
from optimizer.recipe.secrets import Secrets
from optimizer.release import manifest as records
from optimizer.release.engines import gate_failures, judged_engines, lost_candidates, needed_by_others, overall_status
from optimizer.release.files import ReleaseFiles
from optimizer.release.publish import Release
from optimizer.release.stages import link_engines
from optimizer.runtime import GateError, OptimizeError, digests
from optimizer.runtime.encryption import Key
from optimizer.runtime.engines import cuda
from optimizer.runtime.errors import combine_errors
from optimizer.runtime.manifest import SCHEMA_VERSION
from optimizer.runtime.packages import DISTRIBUTION

# Of a gate: our own words and measurements, even where a secret happens to be spelt the same.
_OWN_FIELDS = set(records.GateEntry.model_fields) - {"name", "metric", "message", "slice"}
# Of a gate: numbers that a recipe may give. They cannot hold a reference, so a secret one is null.
_GIVEN_NUMBERS = ("threshold", "confidence")
# Of a sample: what only the report draws.
_DRAWN = ("views", "picture")


def this_host(packages: Mapping[str, str | None], *, gpu: bool) -> dict[str, Any]:
    """Return the fields of a `Host`. The driver is asked only with `gpu`."""
    gpus = cuda.gpus() if gpu else ()
    return {
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "packages": dict(sorted(packages.items())),
        "device": {"cpu": host.cpu(), "gpus": list(map(str, gpus))},
        "driver": {"version": host.driver_version(), "cuda": gpus[0].cuda} if gpus else None,
    }


def assemble(plan: RunPlan, key: Key | None, scratch: Path, *, signed: bool) -> Release:
    """Return what to publish of a plan that has run: its manifest with its files, or with its error and logs."""
    store, steps, recipe = plan.store, plan.steps, plan.store.recipe
    redact = recipe.document.secrets.redact
    results = {name: plan.results.get(name) or Result("skipped", reason="the run stopped first") for name in steps}
    plan = replace(plan, results=results)
    published, rejected = judged_engines(steps, results)
    # `goal` writes its own branches, so an error in one is not the user's to mend.
    lost = lost_candidates(steps, results, OptimizeError if recipe.goal else GateError)
    excused = {name for failed in lost.values() for name in failed} - needed_by_others(lost, steps)
    errors = plan.problems + [result.error for name, result in results.items() if result.error and name not in excused]
    errors += [failure for engine in published for failure in gate_failures(engine)]
    files = ReleaseFiles(plan, key, scratch, signed=signed)
    error = None
    logs = {}
    if errors:
        blamed = (gate.may_blame_layers and not gate.passed for engine in published + rejected for gate in engine.gates)
        if any(blamed) and any(step.definition.diagnose for step in steps.values()):
            errors.append(GateError(f"  `optimize diagnose {recipe.document.path.name}` ranks the layers responsible."))
        error = combine_errors([*errors, *_decoding_advice(published + rejected, results)])
        error = type(error)(redact(str(error)))
        for name, result in results.items():
            if result.log and result.log.exists():
                logs[name] = redact(result.log.read_text("utf-8", "replace"))
    else:
        link_engines(published, recipe, steps, results)
        for engine in published:
            files.add_engine(engine)
    for engine in published + rejected:
        redact_engine(engine, recipe.document.secrets)
    warnings = [f"{name}: {warning}" for name, result in results.items() for warning in result.warnings]
    if store.cache.mirror:
        warnings += redact(store.cache.mirror.warnings())
    if key and any("package" in result.outputs for result in results.values()):
        warnings.append("no server can load an encrypted engine, so the OCI artifact has no Dockerfile")
    if recipe.goal and not can_calibrate(recipe.data):
        warnings.append("goal: INT8 was not tried, since there is no real data set named `calibration`")
    used = {name for step in steps.values() for name in step.uses.data.values()}
    read = [(name, data) for name, data in recipe.data.items() if name in used]
    warnings += [redact(f"data.{name}: {text}") for name, data in read for text in data.warnings()]
    # The parts are given as JSON, so that a cached run builds one validator for them all.
    manifest = {
        "schema_version": SCHEMA_VERSION,
        "status": "failed" if error else overall_status(published),
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "recipe": {
            "name": recipe.shown("name", recipe.name),
            "version": 1,
            "sha256": digests.of_file(recipe.document.path),
        },
        **_model_entries(recipe, steps, results),
        "targets": [_without_none(name=t.name, backend=t.backend, reason=t.reason) for t in recipe.targets],
        "data": {name: _data_entry(name, plan) for name in recipe.data if name in used},
        "environment": _environment_entry(recipe, steps),
        "steps": [_step_entry(step, results[step.id], store) for step in steps.values()],
        "engines": published,
        "rejected": _rejected_entries(rejected, lost, plan),
        "packages": [] if error else files.add_packages(published),
        **_without_none(encryption={"cipher": "AES-256-GCM", "key_id": key.id} if key else None),
        "warnings": warnings,
        "errors": _sanitize(str(error), store).split("\n") if error else [],
        "files": {},
    }
    whole = records.Manifest.model_validate(manifest)
    if recipe.store_samples and not key:
        return Release(whole, files.by_path, logs, error)
    public = _without_samples(whole)
    # Beside an encrypted release, samples would lie in clear.
    return Release(public, files.by_path, logs, error, private=None if key or public == whole else whole)


def hide_samples(engine: records.EngineEntry) -> None:
    """Leave only the place and the error of each sample that `engine` lists, in place. Its other columns are null."""
    if engine.changed:
        engine.changed = [
            {key: value if key in ("index", "error") else None for key, value in sample.items() if key not in _DRAWN}
            for sample in engine.changed
        ]


def _without_samples(manifest: records.Manifest) -> records.Manifest:
    copies = {name: [entry.model_copy() for entry in getattr(manifest, name)] for name in ("engines", "rejected")}
    warnings = [warning.partition(EXAMPLE)[0] for warning in manifest.warnings]
    public = manifest.model_copy(update=copies | {"warnings": warnings})
    for engine in public.all_engines:
        hide_samples(engine)
    return public


def _rejected_entries(
    built: list[records.EngineEntry], lost: Mapping[str, list[str]], plan: RunPlan
) -> list[records.EngineEntry | records.UnbuiltEntry]:
    """Return the entries of the candidates that were not chosen. A `lost` one has its error as the reason."""
    found: dict[str, records.EngineEntry | records.UnbuiltEntry] = {engine.id: engine for engine in built}
    for name, failed in lost.items():
        target = plan.steps[name].target
        unbuilt = records.UnbuiltEntry(
            id=name, target=target.name if target else None, status="failed", path=None, gates=[], selection=""
        )
        found.setdefault(name, unbuilt).selection = _sanitize(str(plan.results[failed[0]].error), plan.store)
    return list(found.values())


def redact_engine(engine: records.EngineEntry, secrets: Secrets) -> None:
    """Take secrets out of what the gates said of `engine`, in place."""
    engine.gates = [_redact_gate(gate.to_json(), secrets) for gate in engine.gates]
    engine.caveats = secrets.redact(engine.caveats)
    if engine.selection:
        engine.selection = secrets.redact(engine.selection)
    if engine.changed:
        engine.changed = [{key: secrets.redact(item) for key, item in sample.items()} for sample in engine.changed]
    if extra := engine.model_extra:
        extra.update({key: secrets.redact(item) for key, item in extra.items()})


def _redact_gate(gate: dict[str, Any], secrets: Secrets) -> Any:
    shown = {key: item if key in _OWN_FIELDS else secrets.redact(item) for key, item in gate.items()}
    return shown | {key: None for key in _GIVEN_NUMBERS if isinstance(secrets.redact(gate.get(key)), str)}


def _sanitize(text: str, store: StepStore) -> str:
    """Return `text` without this host's folders or the recipe's secrets."""
    text = str(store.recipe.document.secrets.redact(text))
    return text.replace(str(store.cache.folder), "CACHE").replace(str(store.recipe.folder), ".")


def _options(options: Options, place: Place | None, store: StepStore) -> Any:
    """Return options as redacted JSON. A file is shown by name, since a key or a digest covers its content."""
    return store.recipe.document.secrets.redact_options(json_value(options.model_dump(), lambda path: path.name), place)


def _model_entries(recipe: Recipe, steps: dict[str, Step], results: dict[str, Result]) -> dict[str, Any]:
    if not recipe.stages:
        judged = _without_none(task=_task_entry(results, recipe), fidelity=_fidelity_entry(steps, results))
        return {"source": _source_entry(recipe, steps, results), **judged}
    found = {}
    for stage in recipe.stages:
        own = {name: step for name, step in steps.items() if step.stage == stage.role.name}
        found[stage.role.name] = _model_entries(stage.recipe, own, {name: results[name] for name in own})
    return next(iter(found.values())) | {"stages": [{"name": name} | entries for name, entries in found.items()]}


def _decoding_advice(engines: list[records.EngineEntry], results: dict[str, Result]) -> list[GateError]:
    """Return how to read a head that is not known, if a gate has failed on its tensors or on the FP32 results."""
    failed = [gate.name for engine in engines for gate in engine.gates if not gate.passed]
    tasks = (result.outputs["task"].meta for result in results.values() if "task" in result.outputs)
    misread = any(name.startswith("fp32_") for name in failed)
    return [
        GateError(f"  {meta['advice']}")
        for meta in tasks
        if meta.get("advice") and (misread or (failed and meta["task"]["name"] == "none"))
    ][:1]


def _source_entry(recipe: Recipe, steps: dict[str, Step], results: dict[str, Result]) -> dict[str, Any]:
    export = next(step for step in steps.values() if "original" in step.definition.gives)
    # The export of `net.py:build` is keyed by its traced program, so only the step that traced it names the file.
    reader = export.inputs["program"].step if "program" in export.inputs else export.id
    digest = results[reader].fingerprint.get("files", {}).get("model")
    model = recipe.url or (recipe.model if "://" in recipe.model else Path(recipe.model).name)
    notes = recipe.document.secrets.redact(results[export.id].notes)
    return {"model": recipe.shown("model", model), "sha256": digest, **notes}


def _task_entry(results: dict[str, Result], recipe: Recipe) -> Any:
    """Return the task's entry without its class names, which may be thousands, and are in the release's `task.json`."""
    meta = next((result.outputs["task"].meta for result in results.values() if "task" in result.outputs), None)
    if meta is None:
        return None
    settings = {key: value for key, value in meta["task"].items() if key != "labels"}
    return recipe.document.secrets.redact(settings) | {"choices": meta["choices"], "guessed": []}


def _fidelity_entry(steps: dict[str, Step], results: dict[str, Result]) -> Any:
    """Return who judged the job. None if the run stopped before anybody could say."""
    if not (own := [results[name] for name, step in steps.items() if "fidelity" in step.definition.gives]):
        return {"judge": None, "reason": "the model is a bare graph, and the data is arrays with no labels to read"}
    return next((result.notes["judged"] for result in own if "judged" in result.notes), None)


def _environment_entry(recipe: Recipe, steps: dict[str, Step]) -> dict[str, Any]:
    packages = {name: version for step in steps.values() for name, version in step.versions.items()}
    packages[DISTRIBUTION] = tools.version(DISTRIBUTION)
    gpu = any(target.definition.gpu for target in recipe.targets)
    return this_host(packages, gpu=gpu) | {"git_commit": host.git_commit(recipe.folder)}


def _data_entry(name: str, plan: RunPlan) -> dict[str, Any]:
    store, data = plan.store, plan.store.recipe.data[name]
    step, role = next((s, role) for s in plan.steps.values() for role, used in s.uses.data.items() if used == name)
    staged = step.inputs.get(f"data:{role}")
    samples = plan.results[staged.step].outputs.get("samples") if staged else None
    try:
        digest = samples.digest if samples else store.keys.data(name)
    except OptimizeError:
        digest = None
    return {"sha256": digest, "random": data.synthetic, "options": _options(data, ("data", name), store)}


def _step_entry(step: Step, result: Result, store: StepStore) -> dict[str, Any]:
    fingerprint = result.fingerprint
    inputs = fingerprint.get("inputs", {}) | {f"file:{role}": d for role, d in fingerprint.get("files", {}).items()}
    inputs = {f"data:{role}": digest for role, digest in fingerprint.get("data", {}).items()} | inputs
    record: dict[str, Any] = {
        "id": step.id,
        "pass": step.name,
        "target": step.target and step.target.name,
        "status": result.status,
        "key": result.key,
        "seconds": round(result.seconds, 3),
        "needs": step.waits_for,
        "options": _options(step.options, store.recipe.place_of(step.id), store),
        "inputs": inputs,
        "outputs": {kind: artifact.digest for kind, artifact in result.outputs.items()},
        "tools": fingerprint.get("tools", {}),
        "device": step.uses.device,
        "notes": store.recipe.document.secrets.redact(result.notes),
    }
    error = result.error and _sanitize(str(result.error), store)
    return record | _without_none(passed=result.verdict and result.verdict.passed, reason=result.reason, error=error)


def _without_none(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
