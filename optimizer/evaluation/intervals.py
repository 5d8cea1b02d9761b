"""Confidence intervals from per-sample results. Each is two-sided, so either bound errs half as often as stated."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import NormalDist

from optimizer.runtime import Array, np

_MOST_SAMPLES = 10**8


def _bisect(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    for _ in range(50):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def _student(z: float, freedom: float) -> float:
    """Return the quantile of Student's t that matches the normal one, by Wallace's approximation."""
    return math.sqrt(freedom * math.expm1(min((z * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom, 600)))


@dataclass(frozen=True)
class Estimate:
    """A metric on `samples` samples, with what its interval needs. As it stands, the interval is unbounded."""

    value: float
    samples: float

    def _bounds(self, z: float) -> tuple[float, float]:
        return -math.inf, math.inf

    def interval(self, confidence: float) -> tuple[float, float]:
        if not math.isfinite(self.value):
            return math.nan, math.nan
        return self._bounds(NormalDist().inv_cdf((1 + confidence) / 2))

    def samples_to_decide(self, threshold: float, confidence: float) -> int | None:
        """Return about how many samples like these would put the interval on one side of `threshold`."""

        def decides(samples: float) -> bool:
            low, high = replace(self, samples=samples).interval(confidence)
            return not low <= threshold <= high

        if not decides(_MOST_SAMPLES):
            return None
        needed = math.ceil(_bisect(decides, _MOST_SAMPLES, self.samples))
        step: int = 10 ** max(len(str(needed)) - 2, 0)
        return -(-needed // step) * step


class Largest(Estimate):
    """A maximum: more samples can only raise it."""

    def _bounds(self, z: float) -> tuple[float, float]:
        return self.value, math.inf


class Proportion(Estimate):
    """Wilson's score interval with a continuity correction, which stays honest when no sample has failed."""

    def _bounds(self, z: float) -> tuple[float, float]:
        def plausible(share: float) -> bool:
            return abs(self.value - share) - 0.5 / self.samples <= z * math.sqrt(share * (1 - share) / self.samples)

        return _bisect(plausible, self.value, 0), _bisect(plausible, self.value, 1)


@dataclass(frozen=True)
class Flips(Estimate):
    """The difference of two proportions on the same samples: Tango's score interval with a continuity correction."""

    # The share of samples that went the other way.
    opposed: float

    def _bounds(self, z: float) -> tuple[float, float]:
        def plausible(difference: float) -> bool:
            linear = (2 - self.value) * difference - self.value - 2 * self.opposed
            root = math.sqrt(max(linear**2 + 8 * self.opposed * difference * (1 - difference), 0))
            variance = max((root - linear) / 2 + difference * (1 - difference), 0) / self.samples
            return abs(self.value - difference) - 0.5 / self.samples <= z * math.sqrt(variance)

        return _bisect(plausible, self.value, -1), _bisect(plausible, self.value, 1)


@dataclass(frozen=True)
class StudentMean(Estimate):
    """Student's interval, widened by Hall's correction on the side of a long tail, which errors nearly always have."""

    deviation: float
    skew: float
    # Independent values for each sample: 1, or less where samples were pooled in groups.
    density: float

    @classmethod
    def of(cls, value: float, samples: int, spread: Array) -> Estimate:
        if len(spread) < 2 or not np.isfinite(spread).all():
            return Estimate(value, samples)
        centred, deviation = spread - spread.mean(), float(spread.std(ddof=1))
        skew = float(np.mean((centred / deviation) ** 3)) if deviation else 0.0
        return cls(value, samples, deviation, skew, len(spread) / samples)

    def _bounds(self, z: float) -> tuple[float, float]:
        count = self.samples * self.density
        t, lean = _student(z, count - 1), abs(self.skew) / math.sqrt(count)
        longer = max(t, 3 / lean * (1 - math.cbrt(1 - lean * (t + lean / 6)))) if lean > 1e-6 else t
        below, above = (t, longer) if self.skew > 0 else (longer, t)
        error = self.deviation / math.sqrt(count)
        return self.value - below * error, self.value + above * error
