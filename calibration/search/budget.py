"""Finds the least compute to leave in float so that an accuracy budget is met."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from calibration.search.sensitivity import rank_layers


@dataclass
class BudgetSearch:
    """A search for the layers to leave in float. `meets` says whether the budget is met with these in float."""

    meets: Callable[[Sequence[str]], bool]
    costs: Mapping[str, int]
    # The most compute that may be left in float.
    allowance: float
    # On `time.monotonic`.
    deadline: float
    best: list[str] | None = None
    tried: dict[frozenset[str], bool] = field(default_factory=dict)

    @property
    def timed_out(self) -> bool:
        return time.monotonic() > self.deadline

    def cost(self, layers: Sequence[str]) -> int:
        return sum(self.costs[name] for name in layers)

    def attempt(self, layers: Sequence[str]) -> bool:
        if (key := frozenset(layers)) not in self.tried:
            self.tried[key] = self.meets(layers)
        if self.tried[key] and (self.best is None or self.cost(layers) < self.cost(self.best)):
            self.best = list(layers)
        return self.tried[key]

    def run(self, errors: Mapping[str, float], layers: int) -> None:
        """Bisect on the ranking. Of all the `layers`, one at least stays INT8: a float model is no answer."""
        order: list[str] = []
        for name in rank_layers(errors, self.costs):
            if self.cost([*order, name]) <= self.allowance and len(order) < layers - 1:
                order.append(name)
        failing, passing = 0, len(order) + 1
        while passing - failing > 1 and not self.timed_out:
            middle = (failing + passing) // 2
            failing, passing = (failing, middle) if self.attempt(order[:middle]) else (middle, passing)
        if self.best is None and not self.timed_out and layers > 1:
            # The best bargains can leave the most harmful layer for last, if it is also the largest.
            worst = sorted(errors, key=lambda name: -errors[name])[: layers - 1]
            while self.cost(worst) > self.allowance:
                worst.pop()
            self.attempt(worst)
        self._trim(errors)

    def _trim(self, errors: Mapping[str, float]) -> None:
        """Bisect on quantising layers of `best` again: the last one added may have made cheaper ones unnecessary."""
        if not self.best:
            return
        *others, decisive = self.best
        removable: list[str] = []
        for name in reversed(rank_layers({name: errors[name] for name in others}, self.costs)):
            if sum(errors[n] for n in (*removable, name)) < errors[decisive]:
                removable.append(name)
        passing, failing = 0, len(removable) + 1
        while failing - passing > 1 and not self.timed_out:
            middle = (passing + failing) // 2
            kept = [name for name in (*others, decisive) if name not in removable[:middle]]
            passing, failing = (middle, failing) if self.attempt(kept) else (passing, middle)
