"""Error rates of texts, for the tasks whose result is one."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from functools import partial

from optimizer.errors import InputError
from optimizer.system import tools
from optimizer.system.lazy import np
from optimizer.tasks import Ceiling, ErrorRate, Limit, Ratio, Score, Tally, Task, Tolerance


def plain(text: str) -> str:
    """In lower case and without punctuation, which transcripts write in many ways. An apostrophe joins its word."""
    text = (
        unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\N{RIGHT SINGLE QUOTATION MARK}", "")
    )
    return " ".join("".join(" " if unicodedata.category(c).startswith("P") else c for c in text).split())


def _edits(wanted: str, got: str, unit: str) -> tuple[int, int]:
    """How many words or characters are wrong, and how many are wanted."""
    tools.require(["jiwer"], "an error rate")
    import jiwer

    size = len if unit == "characters" else lambda text: len(text.split())
    if not wanted or not got:
        return size(wanted) + size(got), size(wanted)
    found = getattr(jiwer, f"process_{unit}")(wanted, got)
    return found.substitutions + found.deletions + found.insertions, size(wanted)


def tally(result: str, reference: str, truth: str | None) -> Tally:
    got = plain(result)
    found = {"changed": _edits(plain(reference), got, "characters")}
    if truth is not None:
        found |= {unit: _edits(plain(truth), got, unit) for unit in ("words", "characters")}
    return found


def total(tallies: Sequence[Tally], key: str) -> int:
    return sum(int(each[key][1]) for each in tallies if key in each)


def _rate(key: str, task: Task, tallies: Sequence[Tally], limit: Limit) -> Ratio:
    if not total(tallies, key):
        raise InputError("there is no text to compare with. Check the data, and its `target` column.")
    return Ratio(*np.array([each[key] for each in tallies], float).T)


SCORES = {
    "wer": Score(
        "The word error rate, without case or punctuation.", partial(_rate, "words"), ErrorRate, labelled=True
    ),
    "cer": Score("The same of characters.", partial(_rate, "characters"), ErrorRate, labelled=True),
    "transcript_error": Score("The character error rate against the reference.", partial(_rate, "changed"), Ceiling),
}


def limits(tallies: Sequence[Tally], allowed: Tolerance) -> dict[str, Limit]:
    """One word that changes is let pass, since any rounding can tip a near tie."""
    found: dict[str, Limit] = {}
    if words := total(tallies, "words"):
        found["wer"] = found["cer"] = ErrorRate(max_drop=max(allowed.drop, 1 / words))
    if characters := total(tallies, "changed"):
        # Without labels, nothing shows that a change is harmless.
        share = 1 - (allowed.agreement if words else allowed.decisions)
        found["transcript_error"] = Ceiling(max=round(max(share, 5 / characters), 9))
    return found


def change(tally: Tally) -> float:
    return float(tally["changed"][0] / max(tally["changed"][1], 1))
