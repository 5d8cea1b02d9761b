"""Finds a release's engine in a server, and judges it there."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimizer.deployed.client import Client
from optimizer.deployed.probes import Deployment
from optimizer.evaluation.verdicts import Gate, Verdict
from optimizer.release.engines import apply_verdict, gate_failures
from optimizer.release.manifest import EngineEntry, Manifest
from optimizer.release.reading import open_decrypted
from optimizer.release.verification import Location
from optimizer.runtime import GateError, InputError, OptimizeError
from optimizer.runtime.errors import combine_errors
from optimizer.runtime.manifest import pick, read_index
from optimizer.runtime.served_runner import ModelError

_STEP = "verify"
# A model of a Triton package. Its encoder, and the one for raw items, have longer names.
_TRITON_MODEL = re.compile(r"(?:packages|oci)/[^/]+/(?:models/)?([^/]+)/config\.pbtxt")
# Runs a recipe's gates on a server.
_RecipeGates = Callable[[Deployment], Iterator[Verdict]]


def _find_name(manifest: Manifest, client: Client, given: str | None) -> str:
    packaged = sorted((found[1] for found in map(_TRITON_MODEL.fullmatch, manifest.files) if found), key=len)
    names = [given] if given else list(dict.fromkeys([manifest.recipe.name, *packaged[:1]]))
    for name in names:
        with suppress(ModelError):
            client.describe(name)
            return name
    raise GateError(
        f"{client.url} has no model `{names[-1]}` ready. Deploy the release, or give its name with --model. "
        "The URL is the server's own, with no /v1 or /v2."
    )


def _find_engine(manifest: Manifest, client: Client, given: str | None) -> EngineEntry:
    """Return the one that is asked for, or that the server names, or that was packaged."""
    stated = set(client.releases.values()) or {package.engine for package in manifest.packages}
    likely = [engine for engine in manifest.engines if engine.id in stated and not given]
    if (engine := pick(likely or manifest.engines, given)).status != "validated":
        raise InputError(f"{engine.id} has not been validated. Run `optimize verify --run --out DIR`, and deploy that.")
    return engine


def _verdicts(deployment: Deployment, recipe_gates: _RecipeGates | None) -> Iterator[Verdict]:
    try:
        yield deployment.replay()
        yield deployment.raw_results()
        if recipe_gates:
            yield from recipe_gates(deployment)
    except ModelError as error:
        failure = f"the server refuses inputs that the engine was validated on: {error}"
        yield Verdict([Gate("refusals", 1, "max", 0, failure)])


def _version_gate(client: Client, digest: str) -> list[Gate]:
    """Triton names no release, so only its answers tell."""
    others = sorted(client.releases.keys() - {digest})
    failure = f"the server answers with the release {', '.join(others)}, and this is {digest}. Deploy this one."
    return [Gate("other_releases", len(others), "max", 0, failure)] if client.releases else []


def judge_server(
    root: Path,
    manifest: Manifest,
    client: Client,
    model: str | None,
    engine: str | None,
    *,
    decrypt: Location | None,
    recipe_gates: _RecipeGates | None,
) -> dict[str, Any]:
    """Return the release's manifest with the server's gates added, or raise an error that carries it."""
    name = _find_name(manifest, client, model)
    entry = _find_engine(manifest, client, engine)
    if not (entry.samples or recipe_gates or client.releases):
        raise InputError(
            f"{entry.id} has no stored samples, so nothing here can judge the server's engine. Add --recipe."
        )
    with open_decrypted(root, manifest, decrypt) as clear:
        entries = {engine.id: engine for engine in manifest.engines}
        later = [
            (stage, Deployment(clear, entries[stage.engine].model_copy(deep=True), client, f"{name}-{stage.name}"))
            for stage in entry.stages
        ]
        first = Deployment(clear, entry.model_copy(deep=True), client, name, later)
        for deployment in (first, *(own for _, own in later)):
            for verdict in _verdicts(deployment, recipe_gates):
                measured = {key: value for key, value in verdict.measured.items() if key != "changed"}
                apply_verdict(entries[deployment.entry.id], _STEP, Verdict(verdict.gates, measured, verdict.caveats))
    apply_verdict(entry, _STEP, Verdict(_version_gate(client, read_index(root).digest)))
    if failures := [failure for engine in manifest.engines for failure in gate_failures(engine)]:
        entry.status = manifest.status = "failed"
        error: OptimizeError = combine_errors(failures)
        error.manifest = manifest.to_json()
        raise error
    return manifest.to_json()
