"""From a metric's measure to an estimate with an interval, and the measures that are of the worst sample."""

from optimizer.evaluation.intervals import Estimate, Flips, Largest, Proportion, StudentMean
from optimizer.runtime import Array, np
from optimizer.runtime.metrics.measures import Mean, Measure

_TAIL = 200


class Maximum(Mean):
    def value(self, rows: Array) -> float:
        return float(self.spread(rows).max())


class Tail(Mean):
    """The largest value, once the worst of every `_TAIL` is set aside. A maximum would grow with the data."""

    def value(self, rows: Array) -> float:
        return float(np.sort(self.spread(rows))[-1 - len(rows) // _TAIL])


class Single(Tail):
    """One number for the whole data set, with the channel or value that it is of."""

    def __init__(self, value: float, where: str) -> None:
        super().__init__(np.array([value]))
        self.where = where


def estimate(measure: Measure, rows: Array) -> Estimate:
    value = measure.value(rows)
    if isinstance(measure, Maximum | Tail):
        return (Largest if isinstance(measure, Maximum) else Estimate)(value, len(rows))
    return Proportion(value, len(rows)) if measure.binary else StudentMean.of(value, len(rows), measure.spread(rows))


def estimate_drop(before: Measure, after: Measure, rows: Array) -> Estimate:
    """Return the estimate of a difference, paired by sample, which is far tighter than two separate intervals."""
    drop, differences = before.value(rows) - after.value(rows), before.spread(rows) - after.spread(rows)
    if before.binary and after.binary:
        return Flips(drop, len(rows), float((differences < 0).mean()))
    return StudentMean.of(drop, len(rows), differences)
