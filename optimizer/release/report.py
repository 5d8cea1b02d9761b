"""`report.html`: the manifest as one self-contained page, verdict first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from optimizer.release import summary

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 70rem; padding: 0 1rem; color: #1c2330 }
table { border-collapse: collapse; width: 100%; margin: .5rem 0 1.5rem }
th, td { text-align: left; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #d8dde6; vertical-align: top }
.validated, .passed { color: #11703a } .failed { color: #b3261e; font-weight: 600 } .unvalidated { color: #8a5a00 }
li { white-space: pre-wrap } summary { cursor: pointer }
"""
_COLOURED = ("validated", "unvalidated", "passed", "failed")


def _cell(value: Any) -> str:
    text = f"{value:.6g}" if isinstance(value, float) else "-" if value is None else str(value)
    return f'<td class="{text}">{text}</td>' if text in _COLOURED else f"<td>{escape(text)}</td>"


def _table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    body = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in rows)
    return f"<table><tr>{''.join(f'<th>{name}</th>' for name in columns)}</tr>\n{body}</table>" if body else ""


def _engine(engine: Mapping[str, Any]) -> str:
    gates = [
        (g["step"], g["name"], g["value"], f"{g['bound']} {g['threshold']:g}", "passed" if g["passed"] else "failed")
        for g in engine["gates"]
    ]
    layers = [
        (x["name"], x["op"], f"{x['share']:.1%}", x["asked"], x["built"], x.get("reason")) for x in engine["layers"]
    ]
    return (
        f"<h2>{escape(engine['id'])}</h2><p>{escape(engine['runtime'])} on {escape(engine['device'])}</p>"
        + _table(("Step", "Gate", "Value", "Threshold", "Result"), gates)
        + f"<details><summary>{len(layers)} layers</summary>"
        + _table(("Layer", "Operator", "Compute", "Asked", "Built", "Why"), layers)
        + "</details>"
    )


def render(manifest: Mapping[str, Any]) -> str:
    name, status = escape(manifest["recipe"]["name"]), escape(manifest["status"])
    notes = "".join(f"<li>{escape(line)}</li>" for line in (*manifest["errors"], *summary.remarks(manifest)))
    steps = [
        (s["id"], ", ".join(s["needs"]), s["status"], s["seconds"], (s["key"] or "")[:12]) for s in manifest["steps"]
    ]
    facts = {"model": manifest["source"]["model"], "commit": manifest["environment"]["git_commit"]}
    facts |= {f"{data} data": entry["sha256"] for data, entry in manifest["data"].items()}
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{name}: {status}</title><style>{_STYLE}</style>
<h1>{name}: <span class="{status}">{status}</span></h1>
{_table(summary.COLUMNS, summary.rows(manifest))}
<ul>{notes}</ul>
{"".join(map(_engine, manifest["engines"] + manifest["rejected"]))}
<h2>Steps</h2>
{_table(("Step", "After", "Status", "Seconds", "Key"), steps)}
<h2>Provenance</h2>
{_table(("What", "Which"), (facts | manifest["environment"]["packages"]).items())}
</html>
"""
