"""Finds a class that has collapsed, which a mean over many classes hides."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.verdicts import Gate

# A harmless engine keeps each result with at least this chance. Then it raises an alarm, for any class, so seldom.
_KEPT, _FALSE_ALARMS = 0.7, 0.05
# A class that has collapsed had so many results or more, and keeps no more than this share of them.
_FEWEST, _MOST_KEPT = 5, 1 / 3
_LISTED = 10


def _chance(kept: int, count: int) -> float:
    """Return the chance that a harmless engine keeps so few or fewer. It is 1 where that is no collapse."""
    if count < _FEWEST or kept > _MOST_KEPT * count:
        return 1.0
    ways = (math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(kept + 1))
    return sum(math.exp(way + k * math.log(_KEPT) + (count - k) * math.log(1 - _KEPT)) for k, way in enumerate(ways))


def counterpart(name: str, old: Sequence[str], new: Sequence[str]) -> str:
    """Return what a class is called among `new` names: the same, or else the new name that has taken its number."""
    number = old.index(name) if name in old else int(name) if name.isdecimal() else None
    if name in new or number is None:
        return name
    renamed = new[number] if number < len(new) else str(number)
    return name if renamed in old else renamed


def gates(after: Evaluation, before: Evaluation, may_lose: Sequence[str]) -> list[Gate]:
    """Return the gate on classes that have collapsed. There is none if no class has enough results to tell."""
    if after.found is None or before.found is None:
        return []
    counts = {n: c for n, c in before.found.items() if not any(n == each or fnmatchcase(n, each) for each in may_lose)}
    # Classes that are too small ever to fail do not count towards the correction (Tarone, 1990).
    least = {name: _chance(0, count) for name, count in counts.items()}
    tested = next(k for k in range(1, len(counts) + 2) if sum(p < _FALSE_ALARMS / k for p in least.values()) <= k)
    judged = {name: count for name, count in counts.items() if least[name] < _FALSE_ALARMS / tested}
    kept = {name: after.found.get(counterpart(name, before.class_names, after.class_names), 0) for name in judged}
    lost = [name for name in judged if _chance(kept[name], judged[name]) < _FALSE_ALARMS / tested]
    lost.sort(key=lambda name: kept[name] - judged[name])
    listed = ", ".join(f"`{name}` ({kept[name]} found, down from {judged[name]})" for name in lost[:_LISTED])
    many = "a class has" if len(lost) == 1 else f"{len(lost)} classes have"
    failure = f"{many} collapsed: {listed}. If that is meant, name each in `may_lose`."
    return (
        [Gate("lost_classes", len(lost), "max", 0, failure, {"classes": len(judged), "lost": lost})] if judged else []
    )
