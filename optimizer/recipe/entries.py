"""One pass with its options, at its place among a recipe's others."""

from dataclasses import dataclass
from typing import Any

from optimizer.api import Pass, Traits
from optimizer.core.options import Options
from optimizer.recipe import registry
from optimizer.recipe.document import Place


@dataclass(frozen=True)
class Entry:
    id: str
    name: str
    options: Options
    needs: tuple[str, ...]
    only: tuple[str, ...] | None
    place: Place
    timeout: float | None = None
    cpus: int | None = None
    # The id of an earlier entry that builds. This one runs only if that engine fails a gate.
    instead_of: str | None = None

    @property
    def definition(self) -> Pass[Any]:
        return registry.get(self.name)

    @property
    def traits(self) -> Traits:
        return self.definition.traits(self.options) if self.definition.traits else Traits()


def unique_id(name: str, taken: set[Any]) -> str:
    """Return the first of `NAME`, `NAME-2`, `NAME-3`... that is not taken."""
    candidates = (name if count == 1 else f"{name}-{count}" for count in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
