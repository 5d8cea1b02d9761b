"""`report.html`: the manifest as one self-contained page, verdict first. It has no script and loads nothing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from optimizer.release.report import charts, summary

Record = Mapping[str, Any]
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; margin: 1.5rem auto; max-width: 72rem; padding: 0 1rem; color: #1c2330 }
h1 { margin-bottom: .2rem } h2 { margin: 1.8rem 0 .5rem; font-size: 1.2rem }
h3 { margin: 1rem 0 .3rem; font-size: 1rem }
table { border-collapse: collapse; width: 100%; margin: .5rem 0 } th { color: #5b6575; font-weight: 500 }
th, td { text-align: left; padding: .25rem .8rem .25rem 0; border-bottom: 1px solid #e1e5ec; overflow-wrap: anywhere }
.validated, .passed { color: #11703a } .failed { color: #b3261e; font-weight: 600 } .unvalidated { color: #8a5a00 }
p { margin: .2rem 0; color: #5b6575 } li { white-space: pre-wrap } summary { cursor: pointer; margin: .4rem 0 }
svg { max-width: 100%; font-size: 12px; fill: #1c2330; vertical-align: middle }
.faint { fill: #5b6575; font-size: 11px }
.strong { font-weight: 600 } .step { rx: 5px; fill: #e8f3ec; stroke: #7fb593 } .edge { fill: none; stroke: #a9b1bf }
.step.cached { fill: #f3f5f8; stroke: #b9c0cc } .step.skipped { fill: #fff; stroke: #b9c0cc; stroke-dasharray: 3 }
.step.failed { fill: #fbe9e7; stroke: #b3261e } .grid { stroke: #e1e5ec }
.whisker { stroke: #1c2330; stroke-width: 1.5 }
.engine, .bar { fill: #2563b0 } .reference { fill: #8a93a3 } .beyond { fill: #f6cfcb } .chosen { fill: #ffe9b8 }
.range { fill: #8a5a00; font-size: 11px } .layer { stroke: #fff; stroke-width: .6 }
.tensors svg { margin: 0 2.5rem .6rem 0 }
.int8 { --c: #2563b0 } .fp16, .bf16 { --c: #2fa39a } .fp32 { --c: #e39b2d } .layer { fill: var(--c, #b9c0cc) }
.key::before { content: "■ "; color: var(--c, #b9c0cc) } .key { margin-right: 1rem }
"""
_COLOURED = ("validated", "unvalidated", "passed", "failed")
_HISTOGRAMS = 8


class _Markup(str):
    """Already HTML."""


def _cell(value: Any) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)
    if text in _COLOURED:
        return f'<td class="{text}">{text}</td>'
    return f"<td>{text if isinstance(value, _Markup) else escape(text)}</td>"


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in rows)
    return f"<table><tr>{''.join(f'<th>{escape(name)}</th>' for name in columns)}</tr>\n{body}</table>" if body else ""


def _titled(level: int, title: str, body: str, caption: str = "") -> str:
    return f"<h{level}>{escape(title)}</h{level}>{f'<p>{escape(caption)}</p>' * bool(caption)}{body}\n" if body else ""


def _folded(title: str, body: str, *, opened: bool = False) -> str:
    return f"<details{' open' * opened}><summary>{escape(title)}</summary>{body}</details>" if body else ""


def _quantisation(engine: Record, steps: Mapping[str, Record]) -> str:
    lineage = [engine["id"]]
    for name in lineage:
        lineage += [need for need in steps[name]["needs"] if need not in lineage]
    notes = next((steps[name]["notes"] for name in lineage if "ranges" in steps[name]["notes"]), None)
    if notes is None:
        return ""
    if "sensitivity" in notes:
        errors, caption = (
            notes["sensitivity"],
            "Each layer's share of the output error, measured with it alone in INT8.",
        )
    else:
        errors = {portrait["tensor"]: portrait["noise"] for portrait in notes["ranges"]}
        caption = "The noisiest tensors, estimated from the statistics. `optimize diagnose` measures layers."
    pictures = "".join(map(charts.histogram, notes["ranges"][:_HISTOGRAMS]))
    ranges = pictures and f'<div class="tensors">{pictures}</div>'
    return _titled(3, "Sensitivity", charts.bars(errors), caption) + _titled(
        3, "Activations", ranges, "Counts on a log scale, after equalisation. The chosen range is shaded."
    )


def _engine(engine: Record, steps: Mapping[str, Record]) -> str:
    gates = [(*summary.gate_row(gate), _Markup(charts.interval(gate))) for gate in engine["gates"]]
    layers = [
        (x["name"], x["op"], f"{x['share']:.1%}", x["asked"], x["built"], x.get("reason")) for x in engine["layers"]
    ]
    shares = (
        f'<span class="key {escape(name)}">{escape(name)} {share:.1%}</span>'
        for name, share in engine["precision"].items()
    )
    changed = engine.get("changed", [])
    columns = [
        key for key in ("index", "name", "label", "reference", "engine", "error") if changed and key in changed[0]
    ]
    body = (
        _table((*summary.GATE_COLUMNS, ""), gates)
        + _folded(
            "The samples that changed most",
            _table([column.title() for column in columns], ([sample[c] for c in columns] for sample in changed)),
            opened=engine["status"] == "failed",
        )
        + _titled(
            3, "Precision", (layers and f"{charts.precision_map(engine['layers'])}<p>{''.join(shares)}</p>") or ""
        )
        + _folded(f"{len(layers)} layers", _table(("Layer", "Operator", "Compute", "Asked", "Built", "Why"), layers))
        + _quantisation(engine, steps)
    )
    return _titled(2, engine["id"], body, f"{engine['runtime']} on {engine['device']}")


def render(manifest: Record) -> str:
    name, status = escape(manifest["recipe"]["name"]), escape(manifest["status"])
    engines, steps = manifest["engines"] + manifest["rejected"], {step["id"]: step for step in manifest["steps"]}
    notes = "".join(f"<li>{escape(line)}</li>" for line in (*manifest["errors"], *summary.remarks(manifest)))
    facts = {"model": manifest["source"]["model"], "model digest": manifest["source"]["sha256"]}
    facts |= {f"{data} data": entry["sha256"] for data, entry in manifest["data"].items()}
    facts |= {"commit": manifest["environment"]["git_commit"]} | manifest["environment"]["packages"]
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name}: {status}</title><style>{_STYLE}</style>
<h1>{name}: <span class="{status}">{status}</span></h1>
<p>{escape(manifest["source"]["model"])}, {escape(manifest["created"])}</p>
{_table(summary.COLUMNS, summary.rows(manifest))}
{notes and f"<ul>{notes}</ul>"}
{_titled(2, "Steps", charts.dag(manifest["steps"]))}
{_titled(2, "Accuracy and latency", charts.trade_off(engines))}
{"".join(_engine(engine, steps) for engine in engines)}
{_titled(2, "Provenance", _table(("What", "Which"), facts.items()))}
</html>
"""
