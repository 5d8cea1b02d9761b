"""A manifest's engines in a few words each, for the closing table and the report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

COLUMNS = ("Engine", "Size", "Precision", "Accuracy", "Latency", "Verdict")


def size(count: float) -> str:
    unit = next((u for u in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= u[1]), ("B", 1))
    return f"{count / unit[1]:.3g} {unit[0]}"


def mix(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {share:.1%}".replace(".0%", "%") for name, share in ranked if share >= 0.0005) or "-"


def _accuracy(metrics: Mapping[str, Any]) -> str:
    parts = []
    if metrics.get("top1") is not None:
        parts.append(f"top-1 {metrics['top1']:.1%} ({100 * (metrics['top1'] - metrics['reference_top1']):+.1f})")
        parts.append(f"agreement {metrics['agreement']:.1%}")
    elif metrics.get("cosine") is not None:
        parts.append(f"cosine {metrics['cosine']:.5f}")
    return ", ".join(parts) or "-"


def _latency(benchmark: Mapping[str, Any] | None) -> str:
    if not benchmark:
        return "-"
    text = f"{(benchmark.get('device') or benchmark['end_to_end'])['p50_ms']:.3g} ms / {benchmark['batch']}"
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


def remarks(manifest: Mapping[str, Any]) -> list[str]:
    lines = [f"warning: {warning}" for warning in manifest["warnings"]]
    for engine in manifest["engines"] + manifest["rejected"]:
        lines += [f"warning: {engine['id']}: {caveat}" for caveat in engine["caveats"]]
        lines += [f"{engine['id']}: {engine['selection']}"] if "selection" in engine else []
    return lines
