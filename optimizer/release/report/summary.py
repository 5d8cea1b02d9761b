"""A manifest's engines in a few words each, for the closing table and the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

COLUMNS = ("Engine", "Size", "Precision", "Accuracy", "Latency", "Verdict")
GATE_COLUMNS = ("Step", "Gate", "Value", "Interval", "Threshold", "Result")
# The one that says most of a model comes first.
SCORES = ("top1", "map", "spearman", "box_agreement", "mask_iou", "cosine")


def figure(value: float) -> str:
    """Three significant digits, with no exponent for the thousands."""
    return f"{float(f'{value:.3g}'):g}"


def size(count: float) -> str:
    unit = next((u for u in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= u[1]), ("B", 1))
    return f"{figure(count / unit[1])} {unit[0]}"


def mix(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {share:.1%}".replace(".0%", "%") for name, share in ranked if share >= 0.0005) or "-"


def _accuracy(metrics: Mapping[str, Any]) -> str:
    parts = []
    if metrics.get("top1") is not None:
        parts.append(f"top-1 {metrics['top1']:.1%} ({100 * (metrics['top1'] - metrics['reference_top1']):+.1f})")
        parts.append(f"agreement {metrics['agreement']:.1%}")
    else:
        for name in [name for name in SCORES if metrics.get(name) is not None][:2]:
            before = metrics.get(f"reference_{name}")
            parts.append(f"{name} {metrics[name]:.{5 if name == 'cosine' else 4}f}")
            parts[-1] += f" ({metrics[name] - before:+.4f})" if before else ""
    return ", ".join(parts) or "-"


def _latency(benchmark: Mapping[str, Any] | None) -> str:
    if not benchmark:
        return "-"
    text = f"{figure((benchmark.get('device') or benchmark['end_to_end'])['p50_ms'])} ms / {benchmark['batch']}"
    return text + (f", {benchmark['speedup']:.2f}x FP32" if benchmark.get("speedup") else "")


def rows(manifest: Mapping[str, Any]) -> list[tuple[str, ...]]:
    engines = [(engine, engine["status"]) for engine in manifest["engines"]]
    engines += [
        (e, "not selected" if e["status"] == "validated" else "failed, not selected") for e in manifest["rejected"]
    ]
    return [
        (
            e["id"],
            size(e["bytes"]),
            mix(e["precision"]),
            _accuracy(e.get("metrics", {})),
            _latency(e.get("benchmark")),
            verdict,
        )
        for e, verdict in engines
    ]


def gate_row(gate: Mapping[str, Any]) -> tuple[str, ...]:
    value, threshold, *ends = (
        "-" if n is None else f"{n:.6g}" for n in (gate["value"], gate["threshold"], *gate.get("interval", ()))
    )
    interval = f"{' to '.join(ends)} ({100 * gate['confidence']:g}%)" if ends else ""
    limit = f"{'at least' if gate['bound'] == 'min' else 'at most'} {threshold}"
    limit += " for the interval" * (gate.get("judged_on") == "bound")
    name = gate["name"] + (f" (worst: {gate['slice']})" if "slice" in gate else "")
    return gate["step"].partition("@")[0], name, value, interval, limit, "passed" if gate["passed"] else "failed"


def figures(engine: Mapping[str, Any]) -> dict[str, float]:
    """Every number of an engine that is worth following from release to release."""
    found = {"bytes": engine["bytes"], **engine.get("metrics", {})}
    found |= {f"{name}_share": share for name, share in engine["precision"].items()}
    found |= {gate["name"]: gate["value"] for gate in engine["gates"] if "metric" in gate}
    if timed := engine.get("benchmark"):
        times = timed.get("device") or timed["end_to_end"]
        found |= {"latency_ms": times["p50_ms"], "p99_ms": times["p99_ms"], "throughput": times["throughput"]}
        found |= {key: timed[key] for key in ("batch", "speedup", "memory_mb")}
    return {name: value for name, value in found.items() if value is not None}


def remarks(manifest: Mapping[str, Any]) -> list[str]:
    lines = [f"auto chose {t['backend']}: {t['reason']}" for t in manifest["targets"] if "reason" in t]
    lines += [f"warning: {warning}" for warning in manifest["warnings"]]
    for engine in manifest["engines"] + manifest["rejected"]:
        lines += [f"warning: {engine['id']}: {caveat}" for caveat in engine["caveats"]]
        lines += [f"{engine['id']}: {engine['selection']}"] if "selection" in engine else []
    return lines
