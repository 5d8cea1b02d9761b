"""Finds a class that has collapsed, which a mean over many classes hides."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.verdicts import Gate

# The chance of an alarm for any class, even if each result of every class had only an even chance of being kept.
_FALSE_ALARMS = 0.05
_LISTED = 10


def _chance(kept: int, count: int) -> float:
    """Return the chance that so few or fewer are kept, if each has an even chance. It is 1 from a half on."""
    if 2 * kept >= count:
        return 1.0
    most = math.lgamma(count + 1) - count * math.log(2)
    return sum(math.exp(most - math.lgamma(k + 1) - math.lgamma(count - k + 1)) for k in range(kept + 1))


def counterpart(name: str, old: Sequence[str], new: Sequence[str]) -> str:
    """Return what a class is called among `new` names: the same, or else the new name that has taken its number."""
    number = old.index(name) if name in old else int(name) if name.isdecimal() else None
    if name in new or number is None:
        return name
    renamed = new[number] if number < len(new) else str(number)
    return name if renamed in old else renamed


def gates(after: Evaluation, before: Evaluation, may_lose: Sequence[str]) -> list[Gate]:
    """Return the gate on classes that keep clearly under half of their results. None has enough if it is left out."""
    if after.found is None or before.found is None:
        return []
    counts = {n: c for n, c in before.found.items() if not any(n == each or fnmatchcase(n, each) for each in may_lose)}
    # Classes that are too small ever to fail do not count towards the correction (Tarone, 1990).
    tested = next(k for k in range(1, len(counts) + 2) if sum(0.5**c < _FALSE_ALARMS / k for c in counts.values()) <= k)
    judged = {name: count for name, count in counts.items() if 0.5**count < _FALSE_ALARMS / tested}
    kept = {name: after.found.get(counterpart(name, before.class_names, after.class_names), 0) for name in judged}
    lost = [name for name in judged if _chance(kept[name], judged[name]) < _FALSE_ALARMS / tested]
    lost.sort(key=lambda name: kept[name] - judged[name])
    listed = ", ".join(f"`{name}` ({kept[name]} found, down from {judged[name]})" for name in lost[:_LISTED])
    many = "a class has" if len(lost) == 1 else f"{len(lost)} classes have"
    failure = f"{many} collapsed: {listed}. If that is meant, name each in `may_lose`."
    return (
        [Gate("lost_classes", len(lost), "max", 0, failure, {"classes": len(judged), "lost": lost})] if judged else []
    )
