"""How a recipe's entries follow one another: their order, their targets, and where each finds its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from optimizer.core.system.targets import Target
from optimizer.recipe.entries import Entry
from optimizer.recipe.parse import Recipe
from optimizer.runtime.errors import suggest


def in_order(needs: Mapping[str, Sequence[str]], cyclic: Callable[[list[str]], Exception] = ValueError) -> list[str]:
    """Each name after those that it needs, and otherwise as given. `cyclic` makes the error for a ring of names."""
    position = {name: index for index, name in enumerate(needs)}
    if all(position[need] < position[name] for name in needs for need in needs[name]):
        return list(needs)
    # Importing it would take an eighth of a fully cached run, and most recipes are written in order.
    import networkx as nx

    graph = nx.DiGraph()
    graph.add_nodes_from(needs)
    graph.add_edges_from((need, name) for name in needs for need in needs[name])
    if not nx.is_directed_acyclic_graph(graph):
        raise cyclic([edge[0] for edge in nx.find_cycle(graph)])
    return list(nx.lexicographical_topological_sort(graph, position.get))


class Chain:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._entries = recipe, recipe.entries
        for entry in self._entries.values():
            for need in entry.needs:
                if need not in self._entries:
                    problem = f": no entry has the id `{need}`. {suggest(need, self._entries)}"
                    raise recipe.document.error((*entry.place, "needs"), problem)
        needs = {name: entry.needs for name, entry in self._entries.items()}
        self.order = [self._entries[name] for name in in_order(needs, self._cyclic)]
        # The targets that each entry is for, after its own filter and those it inherits.
        self.targets: dict[str, list[Target]] = {}
        for entry in self.order:
            join = any if entry.definition.gathers else all
            inherited = [
                t for t in recipe.targets if not entry.needs or join(t in self.targets[n] for n in entry.needs)
            ]
            self.targets[entry.id] = [
                t for t in inherited if entry.only is None or {t.name, t.backend} & set(entry.only)
            ]

    def _cyclic(self, ring: list[str]) -> Exception:
        problem = f": these entries form a cycle: {' -> '.join([*ring, ring[0]])}. Change one's `needs`."
        return self._recipe.document.error((*self._entries[ring[0]].place, "needs"), problem)

    def givers(self, start: Sequence[str], kind: str) -> list[Entry]:
        """The nearest entries that give `kind`, walking back from those in `start`."""
        level = list(start)
        while level:
            if found := [self._entries[name] for name in level if kind in self._entries[name].definition.gives]:
                return found
            level = list(dict.fromkeys(need for name in level for need in self._entries[name].needs))
        return []

    def giver(self, entry: Entry, kind: str) -> Entry | None:
        found = self.givers(entry.needs, kind)
        if len(found) > 1:
            tied = " and ".join(f"`{other.id}`" for other in found)
            raise self._recipe.document.error((*entry.place, "needs"), f": {tied} both give its {kind}. Name only one.")
        return found[0] if found else None
