"""A run's results for a CI system: JUnit XML, and Markdown for a pull request. Users' text stays text in both."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal
from xml.etree import ElementTree

from optimizer.release.manifest import Manifest
from optimizer.release.report import summary

_CaseOutcome = Literal["failure", "error", "skipped"]
_STEP_OUTCOMES: dict[str, _CaseOutcome] = {"failed": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _TestCase:
    group: str
    name: str
    # JUnit's element for what became of it. None if it passed.
    outcome: _CaseOutcome | None = None
    message: str = ""
    seconds: float = 0


def _xml_safe(text: object) -> str:
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(text))


def _add_element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {key: _xml_safe(value) for key, value in attributes.items()})


def _cases(manifest: Manifest) -> list[_TestCase]:
    """Return a case for each gate, rejected engine and step. A failed run always has a failure or an error."""
    cases = []
    for engine in manifest.engines:
        for gate in engine.gates:
            name = f"{gate.step.partition('@')[0]}: {gate.name} {gate.bound}"
            cases.append(_TestCase(engine.id, name, outcome=None if gate.passed else "failure", message=gate.message))
    for loser in manifest.rejected:
        cases.append(_TestCase(loser.id, "selected", outcome="skipped", message=loser.selection or ""))
    for step in manifest.steps:
        message = step.error or step.reason or ""
        cases.append(_TestCase("steps", step.id, _STEP_OUTCOMES.get(step.status), message, step.seconds))
    if manifest.errors and not any(case.outcome in ("failure", "error") for case in cases):
        cases.append(_TestCase("steps", "run", outcome="error", message="\n".join(manifest.errors)))
    return cases


def junit(manifests: Sequence[Manifest], error: str) -> str:
    """Return the runs as JUnit XML. `error` is for a run that ended before it had any manifest."""
    suites = {manifest.recipe.name: _cases(manifest) for manifest in manifests}
    if not suites:
        suites["optimize"] = [_TestCase("steps", "run", outcome="error", message=error)]
    root = ElementTree.Element("testsuites", name="optimize")
    for name, cases in suites.items():
        outcomes = [case.outcome for case in cases]
        counts = {"tests": len(cases), "failures": outcomes.count("failure"), "errors": outcomes.count("error")}
        counts["skipped"] = outcomes.count("skipped")
        suite = _add_element(root, "testsuite", **counts, name=name)
        for case in cases:
            test = _add_element(suite, "testcase", classname=f"{name}.{case.group}", name=case.name, time=case.seconds)
            if case.outcome:
                _add_element(test, case.outcome, message=case.message).text = _xml_safe(case.message)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _escape_markdown(text: object) -> str:
    """Escape text so that no markup, link or mention can come of it."""
    escaped = re.sub(r"[\\`*_\[\]|~#$!]", r"\\\g<0>", " ".join(_xml_safe(text).split()))
    escaped = re.sub("[&<>@]|:(?=//)", lambda found: f"&#{ord(found[0])};", escaped)
    # A zero-width space after the at sign keeps it from being a mention.
    return escaped.replace("&#64;", "&#64;&#8203;")


def _table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[str]:
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in (columns, ["---"] * len(columns), *rows)]
    return [*lines, ""] if rows else []


def markdown(manifests: Sequence[Manifest], error: str) -> str:
    lines = [] if manifests else ["### optimize: failed", "", _escape_markdown(error), ""]
    for manifest in manifests:
        lines += [f"### {_escape_markdown(manifest.recipe.name)}: {manifest.status}", ""]
        lines += _table(summary.COLUMNS, summary.rows(manifest))
        lines += [f"- {_escape_markdown(line)}" for line in (*manifest.errors, *summary.remarks(manifest))]
        gates = [(engine.id, *summary.gate_row(gate)) for engine in manifest.engines for gate in engine.gates]
        if gates:
            table = _table(("Engine", *summary.GATE_COLUMNS), gates)
            lines += ["", f"<details><summary>{len(gates)} gates</summary>", "", *table, "</details>", ""]
    return "\n".join(lines) + "\n"
