"""What changed between two releases: the model, the data, options, tools, and each engine's figures."""

from collections.abc import Mapping
from typing import Any

from optimizer.release.manifest import Manifest
from optimizer.release.report import summary

_ENGINE_FIELDS = ("status", "sha256", "device", "runtime", "profiles", "settings")


def _flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {prefix: value} if value not in (None, []) else {}
    parts = (_flatten(item, f"{prefix}.{key}" if prefix else key) for key, item in value.items())
    return {name: leaf for part in parts for name, leaf in part.items()}


def _aspects(manifest: Manifest) -> dict[str, dict[str, Any]]:
    source, environment = manifest.source, manifest.environment
    exported = next((step.outputs["original"] for step in manifest.steps if "original" in step.outputs), None)
    return {
        "model": _flatten(
            {"model": source.model, "sha256": source.sha256, "revision": source.revision, "exported": exported}
            | {
                stage.name: stage.source.model_dump(include={"model", "sha256", "revision"})
                for stage in manifest.stages[1:]
            }
        ),
        "data": _flatten({name: data.to_json() for name, data in manifest.data.items()}),
        "steps": {step.id: step.pass_name for step in manifest.steps},
        "options": _flatten({step.id: step.options for step in manifest.steps}),
        "tools": environment.packages | {"python": environment.python},
        "environment": _flatten(environment.model_dump(include={"platform", "device", "driver", "git_commit"})),
        "engines": _flatten({e.id: {field: getattr(e, field) for field in _ENGINE_FIELDS} for e in manifest.engines}),
        "metrics": _flatten({engine.id: summary.figures(engine) for engine in manifest.engines}),
    }


def _gated_data(manifest: Manifest) -> list[str]:
    """Return the data sets on which accuracy was judged, or is yet to be."""
    gates = {gate.step for engine in manifest.all_engines for gate in engine.gates if gate.judges_accuracy}
    gates |= {gate.step for engine in manifest.engines for gate in engine.deferred}
    read = [step.options.get("data") for step in manifest.steps if step.id in gates]
    return sorted(name for name in manifest.data if name in read)


def _moved_classes(first: Manifest, second: Manifest) -> list[dict[str, Any]] | None:
    """Return the classes whose counts differ, the furthest first. None unless two like engines have counted theirs."""
    lone = len(first.engines) == len(second.engines) == 1
    pairs = [(old, new) for old in first.engines for new in second.engines if lone or old.id == new.id]
    counts = [(b.id, a.classes, b.classes) for a, b in pairs if a.classes is not None and b.classes is not None]
    moved: list[dict[str, Any]] = [
        {"name": name if lone else f"{engine}.{name}", "before": before.get(name, 0), "after": after.get(name, 0)}
        for engine, before, after in counts
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    return sorted(moved, key=lambda each: -abs(each["after"] - each["before"])) if counts else None


def diff_manifests(first: Manifest, second: Manifest) -> dict[str, Any]:
    """Return the `changes` by aspect, and `warnings` of figures that do not compare, for `optimize diff --json`."""
    before, after = _aspects(first), _aspects(second)
    unpaired = tuple(f"{name}." for name in before["steps"].keys() ^ after["steps"].keys())
    changes = {
        aspect: [
            {"name": name, "before": old.get(name), "after": after[aspect].get(name)}
            for name in old | after[aspect]
            if old.get(name) != after[aspect].get(name) and not (aspect == "options" and name.startswith(unpaired))
        ]
        for aspect, old in before.items()
    }
    if (moved := _moved_classes(first, second)) is not None:
        changes["classes"] = moved
    warnings = [
        f"the data set `{name}` differs, so the accuracies do not compare. `optimize run --baseline` measures both"
        for name in _gated_data(second)
        if name not in first.data or first.data[name].sha256 != second.data[name].sha256
    ]
    if any(str(change["name"]).endswith(".device") and all(change.values()) for change in changes["engines"]):
        warnings.append("the devices differ, so the latencies do not compare. `optimize run --baseline` measures both")
    return {"changes": changes, "warnings": warnings}
