"""A run's results for a CI system: JUnit XML, and Markdown for a pull request. Users' text stays text in both."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from optimizer.release.report import summary

Manifest = Mapping[str, Any]


def _legal(text: object) -> str:
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(text))


def _cases(manifest: Manifest) -> Iterable[tuple[str, str, str | None, str, float]]:
    """Class, name, the kind of trouble, its message, and seconds. A run that failed always has some trouble."""
    troubled = False
    for engine in manifest["engines"]:
        for gate in engine["gates"]:
            troubled |= not gate["passed"]
            name = f"{gate['step'].partition('@')[0]}: {gate['name']} {gate['bound']}"
            yield engine["id"], name, None if gate["passed"] else "failure", gate.get("message", ""), 0
    for engine in manifest["rejected"]:
        yield engine["id"], "selected", "skipped", engine["selection"], 0
    for step in manifest["steps"]:
        kind = {"failed": "error", "skipped": "skipped"}.get(step["status"])
        troubled |= kind == "error"
        yield "steps", step["id"], kind, step.get("error") or step.get("reason", ""), step["seconds"]
    if manifest["errors"] and not troubled:
        yield "steps", "run", "error", "\n".join(manifest["errors"]), 0


def junit(manifests: Sequence[Manifest], error: str | None = None) -> str:
    """`error` is for a run that ended before it had any manifest."""
    suites = {m["recipe"]["name"]: list(_cases(m)) for m in manifests} or {
        "optimize": [("steps", "run", "error", error or "", 0)]
    }
    root = ElementTree.Element("testsuites", name="optimize")
    for name, cases in suites.items():
        kinds = [case[2] for case in cases]
        counts = {"tests": len(cases), "failures": kinds.count("failure"), "errors": kinds.count("error")}
        counts["skipped"] = kinds.count("skipped")
        suite = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in counts.items()}, name=_legal(name))
        for group, title, kind, message, seconds in cases:
            named = {"classname": _legal(f"{name}.{group}"), "name": _legal(title), "time": str(seconds)}
            case = ElementTree.SubElement(suite, "testcase", named)
            if kind:
                ElementTree.SubElement(case, kind, message=_legal(message)).text = _legal(message)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _plain(text: object) -> str:
    """No markup, link or mention can come of it."""
    escaped = re.sub(r"[\\`*_\[\]|~#$!]", r"\\\g<0>", " ".join(_legal(text).split()))
    return re.sub("[&<>@]|:(?=//)", lambda found: f"&#{ord(found[0])};" + "&#8203;" * (found[0] == "@"), escaped)


def _table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    lines = [f"| {' | '.join(map(_plain, row))} |" for row in (columns, ["---"] * len(columns), *rows)]
    return [*lines, ""] if rows else []


def markdown(manifests: Sequence[Manifest], error: str | None = None) -> str:
    lines = [] if manifests else ["### optimize: failed", "", _plain(error), ""]
    for manifest in manifests:
        lines += [f"### {_plain(manifest['recipe']['name'])}: {manifest['status']}", ""]
        lines += _table(summary.COLUMNS, summary.rows(manifest))
        lines += [f"- {_plain(line)}" for line in (*manifest["errors"], *summary.remarks(manifest))]
        gates = [(engine["id"], *summary.gate_row(gate)) for engine in manifest["engines"] for gate in engine["gates"]]
        if gates:
            table = _table(("Engine", *summary.GATE_COLUMNS), gates)
            lines += ["", f"<details><summary>{len(gates)} gates</summary>", "", *table, "</details>", ""]
    return "\n".join(lines) + "\n"
