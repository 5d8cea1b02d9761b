"""What a metric's reduction gives. Each has a value on any subset of the samples, and says how much it varies there."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from optimizer.runtime import Array, np

_JACKKNIFE_GROUPS = 20


class Measure:
    # How many units it has: samples, or pairs of them, or batches for an output with no batch axis.
    count: int
    samples_per_unit: int = 1

    def value(self, rows: Array) -> float:
        raise NotImplementedError

    def spread(self, rows: Array) -> Array:
        """Return values that vary about their mean as the metric does about its true value, had it been their mean."""
        raise NotImplementedError

    @property
    def rows(self) -> Array:
        return np.arange(self.count)

    @property
    def binary(self) -> bool:
        """Whether each unit is a success or a failure."""
        return False


class Mean(Measure):
    """`decisions` says that values of only 0 and 1 are successes and failures, and not scores that happen to be so."""

    def __init__(self, values: Array, *, decisions: bool = False) -> None:
        self._values, self._decisions, self.count = np.asarray(values, np.float64), decisions, len(values)

    def value(self, rows: Array) -> float:
        return float(self._values[rows].mean())

    def spread(self, rows: Array) -> Array:
        return np.asarray(self._values[rows])

    @property
    def binary(self) -> bool:
        return self._decisions and bool(np.isin(self._values[self.rows], (0, 1)).all())


class NanMean(Mean):
    """NaN stands for a sample that has nothing to score, such as one whose label is ignored."""

    @property
    def rows(self) -> Array:
        return np.flatnonzero(~np.isnan(self._values))


class Ratio(Measure):
    """One sum over another, to some power. It is linearised for its interval."""

    def __init__(self, above: Array, below: Array, power: float = 1) -> None:
        self._above, self._below, self._power, self.count = above, below, power, len(above)

    def value(self, rows: Array) -> float:
        below = self._below[rows].sum()
        return float(self._above[rows].sum() / below) ** self._power if below else math.nan

    def spread(self, rows: Array) -> Array:
        above, below, value = self._above[rows], self._below[rows], self.value(rows)
        if not value > 0:
            return np.full(len(rows), value)
        return np.asarray(value * (1 + self._power * (above / above.mean() - below / below.mean())))


@dataclass
class Pooled(Measure):
    """Any function of a set of samples. Its spread is a jackknife's, leaving out one random group at a time."""

    function: Callable[[Array], float]
    count: int

    def __post_init__(self) -> None:
        self._known: dict[bytes, float] = {}

    def value(self, rows: Array) -> float:
        if (key := rows.tobytes()) not in self._known:
            self._known[key] = float(self.function(rows))
        return self._known[key]

    def spread(self, rows: Array) -> Array:
        groups = min(len(rows), _JACKKNIFE_GROUPS)
        member = np.random.default_rng(0).permutation(len(rows)) % groups
        without = np.array([self.value(rows[member != group]) for group in range(groups if groups > 1 else 0)])
        return np.asarray(groups * self.value(rows) - (groups - 1) * without)
