"""What changed between two releases: the model, the data, options, tools, and each engine's figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from optimizer.release.report import summary

Manifest = Mapping[str, Any]


def _flat(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {prefix: value} if value not in (None, []) else {}
    return {k: v for key, item in value.items() for k, v in _flat(item, f"{prefix}.{key}" if prefix else key).items()}


def _aspects(manifest: Manifest) -> dict[str, dict[str, Any]]:
    environment, engines = manifest["environment"], {engine["id"]: engine for engine in manifest["engines"]}
    exported = [step["outputs"].get("original") for step in manifest["steps"] if step["pass"] == "export"]
    source = {key: manifest["source"].get(key) for key in ("model", "sha256", "revision")}
    kept = ("status", "sha256", "device", "runtime", "profiles", "settings")
    return {
        "model": _flat(source | {"exported": exported[0]}),
        "data": _flat(manifest["data"]),
        "steps": {step["id"]: step["pass"] for step in manifest["steps"]},
        "options": _flat({step["id"]: step["options"] for step in manifest["steps"]}),
        "tools": environment["packages"] | {"python": environment["python"]},
        "environment": _flat({key: environment[key] for key in ("platform", "device", "driver", "git_commit")}),
        "engines": _flat({name: {key: engine[key] for key in kept} for name, engine in engines.items()}),
        "metrics": _flat({name: summary.figures(engine) for name, engine in engines.items()}),
    }


def between(first: Manifest, second: Manifest) -> dict[str, Any]:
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
    gated = {step["options"]["data"] for step in second["steps"] if step["pass"] == "parity"}
    warnings = [
        f"the data set `{name}` differs, so the accuracies do not compare. `optimize run --baseline` measures both"
        for name in sorted(gated)
        if first["data"].get(name, {}).get("sha256") != second["data"][name]["sha256"]
    ]
    if any(str(change["name"]).endswith(".device") and all(change.values()) for change in changes["engines"]):
        warnings.append("the devices differ, so the latencies do not compare. `optimize run --baseline` measures both")
    return {"changes": changes, "warnings": warnings}
