"""Measurements held against thresholds."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

# 0.85 - 0.01 is not quite 0.84 in binary.
_SLACK = 1e-12
# In a gate's details, until it is worded: the threshold that would have passed.
ADVICE = "advice"


@dataclass(frozen=True)
class Gate:
    name: str
    value: float
    # "min" or "max": which side of the value the threshold is on.
    bound: str
    threshold: float
    # What to tell the user if it fails, the threshold that would have passed included.
    failure: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    # What is held against the threshold in place of the value, such as a confidence bound.
    judged: float | None = None

    @property
    def margin(self) -> float:
        judged = self.value if self.judged is None else self.judged
        return judged - self.threshold if self.bound == "min" else self.threshold - judged

    @property
    def passed(self) -> bool:
        """NaN compares false, so it fails."""
        return bool(self.margin >= -_SLACK * max(abs(self.threshold), self.details.get("max_drop", 0)))

    @classmethod
    def limit(cls, name: str, value: float, bound: str, threshold: float, key: str = "", **details: Any) -> Self:
        """Return a gate with the usual wording. `key` is how the recipe spells the threshold."""
        side = "at least" if bound == "min" else "at most"
        failure = f"{name} is {value:.6g}, and must be {side} {threshold:g}."
        # A floor of zero is no gate at all.
        if math.isfinite(value) and (bound == "max" or value > 0):
            failure += f" `{key or bound}: {passing(value, bound)}` would have passed."
        return cls(name, value, bound, threshold, failure, details)

    def to_json(self) -> dict[str, Any]:
        """Return its JSON, in which the details cannot replace the outcome."""
        record = {"name": self.name, "value": finite(self.value), "bound": self.bound}
        record |= {"threshold": finite(self.threshold), "passed": self.passed}
        if not self.passed:
            record["message"] = self.failure
        return record | self.details | record


@dataclass(frozen=True)
class Verdict:
    gates: list[Gate]
    # Laid over the engine's entry in the manifest.
    measured: dict[str, Any] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(gate.passed for gate in self.gates)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls([Gate(**gate) for gate in stored["gates"]], stored["measured"], stored["caveats"])


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def passing(value: float, bound: str) -> str:
    """Return `value` in four digits, rounded to the side on which it passes, and spelt as YAML reads a number."""
    if value == 0:
        return "0"
    places = 3 - math.floor(math.log10(abs(value)))
    scaled = round(value * 10.0**places, 9)
    return f"{(math.floor(scaled) if bound == 'min' else math.ceil(scaled)) / 10.0**places:.{max(places, 0)}f}"
