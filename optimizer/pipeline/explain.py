"""Says which steps a run would take from the cache, and why each of the others would run."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from optimizer.core.options import usercode
from optimizer.pipeline.caching.store import StepStore
from optimizer.pipeline.plan import available_inputs
from optimizer.pipeline.planning.steps import Result, Step

_EVERY_TIME = "it runs every time, since it may read what no key covers, as code without `cache: true` does"


def explain(steps: dict[str, Step], store: StepStore) -> list[dict[str, Any]]:
    cached: dict[str, Result] = {}
    # Of the steps that run only if an engine fails its gates: that engine.
    fallbacks: dict[str, str] = {}
    rows = []
    for step in steps.values():
        inputs = available_inputs(step, steps, cached)
        pending = [need for need in step.waits_for if need not in cached]
        status, reasons = "run", list[str]()
        if step.definition.gathers:
            pending = [need for need in pending if need not in fallbacks]
        elif engine := step.instead_of or next(filter(None, map(fallbacks.get, step.waits_for)), None):
            fallbacks[step.id] = engine
        if step.deferred:
            status, reasons = "deferred", ["`optimize verify --run` runs it on the host with the GPU"]
        elif not pending and (result := store.find(step, inputs) or _cached_selection(step, store)):
            status, cached[step.id] = "cached", result
        elif step.id in fallbacks:
            status, reasons = "fallback", [f"it runs only if {fallbacks[step.id]} fails a gate"]
        elif (last := store.last(step)) is None:
            reasons = ["it has not run before"]
        else:
            now = store.redact_fingerprint(store.fingerprint(step, inputs))
            reasons = list(_describe_changes(step, last, now, complete=not pending))
            if not last.get("reusable", True):
                reasons.append(_EVERY_TIME)
            elif pending:
                reasons.append(f"after {', '.join(pending)}, if its inputs change")
            reasons = reasons or ["its result is no longer in the cache"]
        if step.definition.judge and (functions := usercode.uncached(step.options)):
            reasons.append(f"it is judged every time, since it calls {functions[0]} without `cache: true`")
        rows.append({"id": step.id, "pass": step.name, "needs": step.waits_for, "status": status, "reasons": reasons})
    return rows


def _cached_selection(step: Step, store: StepStore) -> Result | None:
    """Return a selection's cached result. Gates are not judged here, so it is taken to get the same engines again."""
    last = store.last(step) if step.definition.gathers else None
    engines = {name: store.cache.artifact(digest) for name, digest in last["inputs"].items()} if last else {}
    return store.find(step, {name: found for name, found in engines.items() if found}) if engines else None


def _changed_keys(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def _brief(value: Any) -> str | None:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 40 else None


def _describe_changes(step: Step, last: Mapping[str, Any], now: Mapping[str, Any], *, complete: bool) -> Iterator[str]:
    """Yield how two fingerprints of a step differ, in words. `complete` says that all of its inputs are known."""
    if any(last[part] != now[part] for part in ("pass", "version", "code")):
        yield "the pass changed"
    for part in ("options", "facts"):
        for name in _changed_keys(last[part], now[part]):
            before, after = _brief(last[part].get(name)), _brief(now[part].get(name))
            yield f"{name} {before} to {after}" if before and after else f"{name} changed"
    for role in _changed_keys(last["data"], now["data"]):
        yield f"{step.uses.data.get(role, role)} data changed"
    for role in _changed_keys(last["files"], now["files"]):
        yield f"the {role} file changed"
    for tool in _changed_keys(last["tools"], now["tools"]):
        yield f"{tool} {last['tools'].get(tool) or 'absent'} to {now['tools'].get(tool) or 'absent'}"
    if last["device"] != now["device"]:
        yield f"device {last['device']} to {now['device']}"
    for name in _changed_keys(last["inputs"], now["inputs"]):
        if complete or name in now["inputs"]:
            staged = step.uses.data.get(name.removeprefix("data:")) if name.startswith("data:") else None
            kind = "engines" if name.isdigit() else name.removeprefix("data:")
            yield f"{staged} data changed" if staged else f"its {kind} changed"
    if complete and now["discovered"] and last["discovered"] != now["discovered"]:
        yield "a file that it reads changed"
