"""Each engine's entry in the manifest: its description, its gates' verdicts, and whether a selection chose it."""

from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from optimizer.evaluation.verdicts import Verdict
from optimizer.pipeline.planning.steps import Result, Step, ancestors, gates_of
from optimizer.release.manifest import MEASURED, EngineEntry, GateEntry, Status, first_problem
from optimizer.release.report.summary import figure, format_size
from optimizer.runtime import GateError, OptimizeError, StepError


def apply_verdict(engine: EngineEntry, step: str, verdict: Verdict) -> None:
    """Add a step's verdict to `engine`, in place. What it may not set is left out, and a caveat says so."""
    try:
        engine.gates += [GateEntry.model_validate(gate.to_json() | {"step": step}) for gate in verdict.gates]
    except ValidationError as error:
        raise StepError(f"{step} gave a gate that the manifest cannot hold ({first_problem(error)}).") from error
    caveats = engine.caveats + verdict.caveats
    for key, value in verdict.measured.items():
        if key in MEASURED:
            adds_to_earlier = engine.stage and key in ("metrics", "classes")
            try:
                setattr(engine, key, (getattr(engine, key) or {}) | value if adds_to_earlier else value)
            except ValidationError as error:
                caveats.append(f"{step} measured a `{key}` that does not fit, and is left out ({first_problem(error)})")
        elif key in EngineEntry.model_fields:
            caveats.append(f"{step} tried to set `{key}`, which is no measurement, and is left out")
        else:
            assert engine.model_extra is not None
            engine.model_extra[key] = value
    engine.caveats = list(dict.fromkeys(caveats))


def gate_failures(engine: EngineEntry) -> list[OptimizeError]:
    failed = [gate for gate in engine.gates if not gate.passed]
    return [GateError(f"{gate.step.partition('@')[0]} failed for {engine.id}: {gate.message}") for gate in failed]


def overall_status(engines: Iterable[EngineEntry]) -> Status:
    """Return the status of a run in which nothing failed."""
    return "unvalidated" if any(engine.status == "unvalidated" for engine in engines) else "validated"


def judged_engines(steps: dict[str, Step], results: dict[str, Result]) -> tuple[list[EngineEntry], list[EngineEntry]]:
    """Return the entries of the engines that were built: those to publish, and those that a selection passed over."""
    engines = {}
    for step in steps.values():
        if step.builds_engine and results[step.id].done:
            target = step.target.name if step.target else None
            outcome = {"id": step.id, "target": target, "status": "validated", "path": None, "gates": list[Any]()}
            outcome |= {"stage": step.stage} if step.stage else {}
            engines[step.id] = EngineEntry.model_validate(results[step.id].outputs["engine"].meta | outcome)
            if not _apply_gates(engines[step.id], gates_of(step.id, steps), results):
                engines[step.id].status = "unvalidated" if step.uses.deferred else "failed"
    losers = _apply_selections(engines, steps, results)
    published = [engine for engine in engines.values() if engine.id not in losers]
    return published, [engine for engine in engines.values() if engine.id in losers]


def _apply_gates(engine: EngineEntry, gates: list[Step], results: dict[str, Result]) -> bool:
    """Add these steps' verdicts to `engine`. Returns whether all of them ran and passed."""
    for gate in gates:
        if verdict := results[gate.id].verdict:
            apply_verdict(engine, gate.id, verdict)
    return all(results[gate.id].passed for gate in gates)


def _selection_reason(
    engine: EngineEntry, winner: EngineEntry, times: dict[str, float | None], minimized: str | None
) -> str:
    """Return why a selection chose or passed over `engine`. `times` are in milliseconds a sample, by id."""
    if engine.status != "validated":
        return "it failed its gates" + next((f": {gate.message}" for gate in engine.gates if not gate.passed), "")
    if minimized == "size":
        reason = "the smallest that passed its gates" if engine is winner else f"no smaller than {winner.id}"
        return f"{reason}: {format_size(engine.bytes)}"
    own, best = times[engine.id], times[winner.id]
    if engine is winner:
        reason = "the fastest that passed its gates"
    elif own and best and own < best:
        reason = f"within the timing noise of {winner.id}, and no more precise"
    else:
        reason = f"slower than {winner.id}"
    if own and minimized == "job":
        return f"{reason}: {figure(1000 / own)} items a second"
    return f"{reason}: {figure(own)} ms {'an image' if minimized == 'stages' else 'a sample'}" if own else reason


def lost_candidates(
    steps: dict[str, Step], results: dict[str, Result], excusable: type[OptimizeError]
) -> dict[str, list[str]]:
    """Return the steps that failed with an `excusable` error, by the id of each candidate that a selection so lost."""
    lost = {}
    for selection in (step for step in steps.values() if step.definition.gathers and results[step.id].done):
        for name in (link.step for link in selection.inputs.values() if steps[link.step].builds_engine):
            needed = (x for step in (steps[name], *gates_of(name, steps)) for x in ancestors(step.id, steps))
            if failed := [x for x in dict.fromkeys(needed) if isinstance(results[x].error, excusable)]:
                lost[name] = failed
    return lost


def needed_by_others(lost: Iterable[str], steps: dict[str, Step]) -> set[str]:
    """Return the steps that go into an engine other than the `lost` ones, or into its gates."""
    builds = [step for step in steps.values() if step.builds_engine and step.id not in lost]
    ends = (step for build in builds for step in (build, *gates_of(build.id, steps)))
    return {name for step in ends for name in ancestors(step.id, steps)}


def _apply_selections(engines: dict[str, EngineEntry], steps: dict[str, Step], results: dict[str, Result]) -> set[str]:
    """Note on each candidate how it fared, and return the ids that lost. A selection's gates count for its winner."""
    winners: dict[str, str] = {}
    losers: set[str] = set()
    for step in steps.values():
        if not (step.definition.gathers and "engine" in results[step.id].outputs):
            continue
        entrants = [winners.get(link.step, link.step) for link in step.inputs.values()]
        digests = {name: results[name].outputs["engine"].digest for name in entrants if name in engines}
        chosen = results[step.id].outputs["engine"].digest
        winner = next(name for name in digests if digests[name] == chosen and engines[name].status == "validated")
        winners[step.id] = winner
        losers |= digests.keys() - {winner}
        notes = results[step.id].notes
        times = {name: notes.get("milliseconds", {}).get(digest) for name, digest in digests.items()}
        for name in digests:
            engines[name].selection = _selection_reason(engines[name], engines[winner], times, notes.get("minimized"))
            if name != winner and digests[name] == chosen and engines[name].status == "validated":
                engines[name].selection = f"the same engine as {winner}"
            elif name != winner and (failure := notes.get("failures", {}).get(digests[name])):
                engines[name].selection = f"it passed its own gates, and failed with the other stages: {failure}"
        if not _apply_gates(engines[winner], gates_of(step.id, steps), results):
            engines[winner].status = "failed"
    final = {winner for name, winner in winners.items() if not any(name in steps[s].waits_for for s in winners)}
    return losers - final
