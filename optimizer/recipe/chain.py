"""How a recipe's entries follow one another: their order, their targets, and where each finds its inputs."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from optimizer.core.system.targets import Target
from optimizer.recipe.entries import Entry
from optimizer.recipe.parse import Recipe
from optimizer.runtime import suggest


def topological_sort(needs: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the names with each after those that it needs, and otherwise as given. May raise `CycleError`."""
    position = {name: index for index, name in enumerate(needs)}
    # The names go in first, so that a cycle is reported from the earliest.
    sorter = TopologicalSorter[str](dict.fromkeys(needs, ()))
    for name in needs:
        sorter.add(name, *needs[name])
    sorter.prepare()
    order, ready = [], list[str]()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=position.__getitem__)
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return order


class Chain:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._entries = recipe, recipe.entries
        for entry in self._entries.values():
            for need in entry.needs:
                if need not in self._entries:
                    problem = f": no entry has the id `{need}`. {suggest(need, self._entries)}"
                    raise recipe.document.error((*entry.place, "needs"), problem)
        try:
            names = topological_sort({name: entry.needs for name, entry in self._entries.items()})
        except CycleError as error:
            cycle = error.args[1]
            problem = f": these entries form a cycle: {' -> '.join(cycle)}. Change one's `needs`."
            raise recipe.document.error((*self._entries[cycle[0]].place, "needs"), problem) from None
        self.order = [self._entries[name] for name in names]
        # The targets that each entry is for, after its own filter and those it inherits.
        self.targets: dict[str, list[Target]] = {}
        for entry in self.order:
            join = any if entry.definition.gathers else all
            targets = [t for t in recipe.targets if not entry.needs or join(t in self.targets[n] for n in entry.needs)]
            self.targets[entry.id] = [t for t in targets if entry.only is None or {t.name, t.backend} & set(entry.only)]

    def producers(self, start: Sequence[str], kind: str) -> list[Entry]:
        """Return the nearest entries that give `kind`, walking back from those in `start`."""
        level = list(start)
        while level:
            if found := [self._entries[name] for name in level if kind in self._entries[name].definition.gives]:
                return found
            level = list(dict.fromkeys(need for name in level for need in self._entries[name].needs))
        return []

    def producer(self, entry: Entry, kind: str) -> Entry | None:
        found = self.producers(entry.needs, kind)
        if len(found) > 1:
            tied = " and ".join(f"`{other.id}`" for other in found)
            raise self._recipe.document.error((*entry.place, "needs"), f": {tied} both give its {kind}. Name only one.")
        return found[0] if found else None
