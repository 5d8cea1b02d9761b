"""The report's pictures, as inline SVG. All text is escaped here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from optimizer.release.report import summary

Record = Mapping[str, Any]
_BOX, _PITCH = (168, 36), (196, 46)


def _svg(width: float, height: float, parts: Sequence[str], label: str) -> str:
    frame = f'viewBox="0 0 {width} {height}" width="{width}"'
    return f'<svg role="img" aria-label="{escape(label)}" {frame}>{"".join(parts)}</svg>'


def _text(x: float, y: float, text: object, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{kind}" text-anchor="{anchor}">{escape(str(text))}</text>'


def _rect(x: float, y: float, width: float, height: float, kind: str, title: str = "") -> str:
    tip = f"<title>{escape(title)}</title>" if title else ""
    return (
        f'<rect x="{x:.2f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}" class="{escape(kind)}">{tip}</rect>'
    )


def _line(x: float, y: float, to_x: float, to_y: float, kind: str) -> str:
    return f'<path d="M{x:.1f} {y:.1f}L{to_x:.1f} {to_y:.1f}" class="{kind}"/>'


def _short(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"


def dag(steps: Sequence[Record]) -> str:
    """Each step one column after the last that it needs. An edge that others imply is left out."""
    places: dict[str, tuple[int, int]] = {}
    before: dict[str, set[str]] = {}
    filled, edges, boxes = Counter[int](), [], []
    for step in steps:
        implied = {earlier for need in step["needs"] for earlier in before[need]}
        column = 1 + max((places[need][0] // _PITCH[0] for need in step["needs"]), default=-1)
        x, y = places[step["id"]] = (column * _PITCH[0] + 1, filled[column] * _PITCH[1] + 1)
        before[step["id"]], filled[column] = implied | set(step["needs"]), filled[column] + 1
        for a, b in (places[need] for need in step["needs"] if need not in implied):
            start, end = (a + _BOX[0], b + _BOX[1] / 2), y + _BOX[1] / 2
            edges.append(f'<path d="M{start[0]} {start[1]}C{x - 4} {start[1]} {x - 24} {end} {x} {end}" class="edge"/>')
        state = "failed" if step.get("passed") is False else step["status"]
        name, _, target = step["id"].partition("@")
        said = f"{step['seconds']:.1f} s" if step["status"] == "ran" else step["status"]
        boxes += [_rect(x, y, *_BOX, f"step {state}", step["id"]), _text(x + 8, y + 15, _short(name, 22), "strong")]
        boxes.append(_text(x + 8, y + 29, f"{said}{f' · {_short(target, 17)}' * bool(target)}", "faint"))
    return _svg(len(filled) * _PITCH[0] - 26, max(filled.values()) * _PITCH[1], edges + boxes, "The steps")


def _span(values: Sequence[float]) -> tuple[float, float]:
    margin = (max(values) - min(values)) * 0.2 or abs(values[0]) * 0.01 or 1
    return min(values) - margin, max(values) + margin


def trade_off(engines: Sequence[Record]) -> str:
    """Accuracy against latency, with the FP32 model on each target where that was timed."""
    figures = {engine["id"]: summary.figures(engine) for engine in engines if "benchmark" in engine}
    metric = next((m for m in summary.SCORES if figures and all(m in found for found in figures.values())), None)
    if metric is None:
        return ""
    points = {name: (f["latency_ms"] / f["batch"], f[metric], "engine") for name, f in figures.items()}
    for name, found in figures.items():
        if "speedup" in found:
            point = (points[name][0] * found["speedup"], found.get(f"reference_{metric}", 1.0), "reference")
            points.setdefault(f"FP32@{name.partition('@')[2]}", point)
    right, (low, high) = max(p[0] for p in points.values()) * 1.3, _span([p[1] for p in points.values()])
    parts = [_text(390, 238, "milliseconds a sample", "faint", "middle"), _text(0, 10, metric, "faint")]
    for tick in range(5):
        x, y = 60 + tick * 165, 205 - tick * 46
        parts += [
            _line(60, y, 720, y, "grid"),
            _text(54, y + 4, f"{low + (high - low) * tick / 4:.5g}", "faint", "end"),
        ]
        parts.append(_text(x, 221, summary.figure(right * tick / 4), "faint", "middle"))
    for number, (name, (latency, score, kind)) in enumerate(sorted(points.items(), key=lambda item: item[1][0])):
        across, up = 60 + 660 * latency / right, 205 - 184 * (score - low) / (high - low)
        parts += [f'<circle cx="{across:.1f}" cy="{up:.1f}" r="5" class="{kind}"/>']
        parts += [_text(across, up + (19 if number % 2 else -10), name, "", "middle")]
    return _svg(760, 244, parts, f"{metric} against latency")


def interval(gate: Record) -> str:
    """The value and its interval beside the threshold, with the side that fails shaded."""
    numbers = [gate["value"], gate["threshold"], *gate.get("interval", ())]
    if None in numbers[:2] or "interval" not in gate:
        return ""
    low, high = _span([number for number in numbers if number is not None])
    value, limit, start, end = (160 * (n - low) / (high - low) if n is not None else None for n in numbers)
    assert value is not None and limit is not None
    shade = _rect(0, 0, limit, 16, "beyond") if gate["bound"] == "min" else _rect(limit, 0, 160 - limit, 16, "beyond")
    whisker = _line(start or 0, 8, 160 if end is None else end, 8, "whisker")
    return _svg(160, 16, [shade, whisker, f'<circle cx="{value:.1f}" cy="8" r="3.5" class="engine"/>'], "interval")


def precision_map(layers: Sequence[Record]) -> str:
    """Layers in order, each as wide as its share of the compute, and no narrower than can be seen."""
    widths = [max(layer["share"], 0.003) for layer in layers]
    scale, x, parts = 1000 / (sum(widths) or 1), 0.0, []
    for layer, width in zip(layers, widths, strict=True):
        title = f"{layer['name']}: {layer['built']}, {layer['share']:.1%}. {layer.get('reason', '')}"
        parts.append(_rect(x, 0, width * scale, 26, f"layer {layer['built']}", title))
        x += width * scale
    return _svg(1000, 26, parts, "The precision of each layer") if layers else ""


def bars(values: Mapping[str, float]) -> str:
    """The largest few, as shares of all."""
    total, parts = sum(values.values()), []
    ranked = sorted(values.items(), key=lambda item: -item[1])[:8] if total else []
    for row, (name, value) in enumerate(ranked):
        width = 380 * value / ranked[0][1]
        parts += [
            _text(294, 13 + 19 * row, _short(name, 44), "", "end"),
            _rect(300, 3 + 19 * row, width, 13, "bar", name),
        ]
        parts.append(_text(306 + width, 13 + 19 * row, f"{value / total:.0%}", "faint"))
    return _svg(730, 19 * len(ranked) + 4, parts, "Shares of the error") if ranked else ""


def histogram(portrait: Record) -> str:
    """Counts on a logarithmic scale, over the range that the 8 bits cover."""
    (start, end), (low, high), counts = portrait["extent"], portrait["range"], portrait["counts"]
    left, right = min(start, low), max(end, high)
    scale, top = 230 / ((right - left) or 1), max(counts) or 1
    parts = [
        _text(0, 11, _short(portrait["tensor"], 36)),
        _rect((low - left) * scale, 16, (high - low) * scale, 56, "chosen"),
    ]
    for index, count in enumerate(counts):
        height, width = max(54 + 8 * math.log10(count / top), 1) if count else 0, (end - start) * scale / len(counts)
        parts += [_rect((start - left) * scale + index * width, 72 - height, width, height, "bar")] * bool(count)
    parts += [_text(0, 85, f"{left:.3g}", "faint"), _text(230, 85, f"{right:.3g}", "faint", "end")]
    parts.append(_text(115, 85, f"{low:.3g} to {high:.3g}", "range", "middle"))
    return _svg(230, 90, parts, f"The values of {portrait['tensor']}")
