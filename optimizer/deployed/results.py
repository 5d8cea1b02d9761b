"""How far apart two of `predict`'s results are, beyond what ties explain. They are JSON, of any task."""

import math
from dataclasses import dataclass
from typing import Any

from optimizer.core.tensors.comparison import distance
from optimizer.runtime import Array, InputError, np
from optimizer.runtime.masks import from_run_lengths


def _class_map(entries: list[dict[str, Any]], labels: list[str]) -> Array:
    found = np.zeros(math.prod(entries[0]["mask"]["size"]) if entries else 1, int)
    for entry in entries:
        found[from_run_lengths(entry["mask"]).ravel()] = 1 + labels.index(entry["label"])
    return found


def _mask_distance(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> float:
    """Return the share of the pixels that have another class."""
    if len({tuple(entry["mask"]["size"]) for entry in (*ours, *theirs)}) > 1:
        return math.inf
    labels = [entry["label"] for entry in (*ours, *theirs)]
    return float((_class_map(ours, labels) != _class_map(theirs, labels)).mean())


@dataclass(frozen=True)
class ResultComparer:
    # The score under which a task gives no entry, if it has one.
    threshold: float | None = None
    # Only so many characters of our text count, and it may have been cut within the last of them. After one tie, two
    # generated texts go their own ways.
    characters: int | None = None
    # An output may end in padding, which is as long as its batch made it.
    padded: bool = False

    def distance(self, ours: Any, theirs: Any) -> float:
        """Return a relative error, which for a score is an absolute one. Other words or forms are infinitely far."""
        match ours, theirs:
            case InputError(), InputError():
                return 0
            case int() | float(), int() | float():
                return float(abs(ours - theirs) / max(abs(ours), 1))
            case str(), str() if self.characters and ours:
                return (
                    0 if theirs.startswith(ours[: self.characters].rstrip(" \N{REPLACEMENT CHARACTER}")) else math.inf
                )
            case {"mask": {"size": size}, "area": _}, {"mask": {"size": other}, "area": _} if size == other:
                moved = from_run_lengths(ours["mask"]) != from_run_lengths(theirs["mask"])
                rest = ({k: v for k, v in side.items() if k not in ("mask", "area")} for side in (ours, theirs))
                return max(self.distance(*rest), float(moved.mean()))
            case dict(), dict() if ours.keys() == theirs.keys():
                return max((self.distance(ours[key], theirs[key]) for key in ours), default=0)
            case list(), list():
                return self._of_lists(ours, theirs)
        return 0 if ours == theirs else math.inf

    def _of_lists(self, ours: list[Any], theirs: list[Any]) -> float:
        if (entries := [*ours, *theirs]) and all(isinstance(entry, dict) for entry in entries):
            if all(entry.keys() == {"label", "area", "mask"} for entry in entries):
                return _mask_distance(ours, theirs)
            return max(self._furthest(ours, theirs), self._furthest(theirs, ours))
        try:
            wanted, got = (np.nan_to_num(np.array(side, float)) for side in (ours, theirs))
        except (ValueError, TypeError):
            alike = len(ours) == len(theirs)
            return max(map(self.distance, ours, theirs), default=0) if alike else math.inf
        if self.padded and wanted.ndim == got.ndim:
            shared = tuple(map(slice, np.minimum(wanted.shape, got.shape)))
            wanted, got = wanted[shared], got[shared]
        return distance({"": wanted}, {"": got})

    def _furthest(self, entries: list[dict[str, Any]], others: list[dict[str, Any]]) -> float:
        """Return how far any entry is from the nearest of `others`, or its score from the one that ends their list."""
        cuts = [] if self.threshold is None else [self.threshold]
        if len(entries) == len(others) > 1 and all(isinstance(other.get("score"), float) for other in others):
            cuts.append(min(other["score"] for other in others))

        def nearest(entry: dict[str, Any]) -> float:
            ties = [abs(entry["score"] - cut) for cut in cuts if isinstance(entry.get("score"), float)]
            return min([*ties, *(self.distance(entry, other) for other in others)], default=math.inf)

        return max(map(nearest, entries), default=0)
