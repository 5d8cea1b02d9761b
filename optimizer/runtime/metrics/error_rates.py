"""Error rates of texts, for the tasks whose result is one."""

import re
import unicodedata
from dataclasses import replace
from functools import partial
from typing import Literal

from optimizer.runtime.metrics import Metric, SampleStats, Thresholds, Tolerance, ratio
from optimizer.runtime.metrics.measures import Measure, Ratio
from optimizer.runtime.packages import require


def _normalize(text: str) -> str:
    """Return it in lower case and without punctuation, which transcripts write in many ways."""
    text = re.sub("['\N{RIGHT SINGLE QUOTATION MARK}]", "", unicodedata.normalize("NFKC", text).casefold())
    return " ".join("".join(" " if unicodedata.category(c).startswith("P") else c for c in text).split())


def _as_written(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def count_edits(
    result: object, expected: object, unit: Literal["words", "characters"], *, exact: bool = False
) -> tuple[int, int]:
    """Return how many words or characters are wrong, and how many are wanted. `exact` counts case and punctuation."""
    require(["jiwer"], "an error rate")
    import jiwer

    got, wanted = map(_as_written if exact else _normalize, (str(result), str(expected)))
    size = len if unit == "characters" else lambda text: len(text.split())
    if not wanted or not got or got == wanted:
        return abs(size(wanted) - size(got)), size(wanted)
    found = getattr(jiwer, f"process_{unit}")(wanted, got)
    return found.substitutions + found.deletions + found.insertions, size(wanted)


def _against_target(task: object, result: object, target: str) -> tuple[int, ...]:
    return *count_edits(result, target, "words"), *count_edits(result, target, "characters")


def word_count(stats: SampleStats) -> int:
    """Return how many words the true texts have, from the statistics of `WER` or `CER`."""
    return int(stats.columns[1].sum())


def _rate(column: int, stats: SampleStats) -> Measure | None:
    return Ratio(*stats.columns[column : column + 2]) if word_count(stats) else None


def _drop_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets one word change, since any rounding can tip a near tie."""
    return {"max_drop": max(allowed.drop, 1 / word_count(stats))}


def _change_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that is stricter without labels, where nothing shows that a change is harmless."""
    share = 1 - (allowed.agreement if stats.labelled else allowed.decisions)
    return {"max": round(max(share, 5 / stats.columns[1].sum()), 9)}


WER = Metric(
    "wer",
    "The word error rate, without case or punctuation.",
    _against_target,
    partial(_rate, 0),
    _drop_limit,
    against="annotations",
    lower_is_better=True,
    needs="true texts, from the data's `target` column",
)
CER = replace(WER, name="cer", description="The same of characters.", reduce=partial(_rate, 2))
TRANSCRIPT_ERROR = Metric(
    "transcript_error",
    "The character error rate against the reference.",
    lambda task, result, reference: count_edits(result, reference, "characters"),
    ratio,
    _change_limit,
    lower_is_better=True,
    drop=None,
    needs="a sample for which the reference writes some text",
)
