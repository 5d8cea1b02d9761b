"""Divides a graph into regions, one for each layer, and finds the regions that are faster in float."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from math import prod

import networkx as nx
import onnx_ir as ir

from calibration.graphs.cost import Shapes, result_shape
from calibration.graphs.graph import activations, name_of

# The region of all that comes before the first layer, which is always in float.
INPUT = ""
_INTEGERS = object()
# Capacities are whole numbers, since a minimum cut over floats can be wrong.
_NANOSECONDS = 1e6


class Regions:
    """Each has a layer, and the nodes up to the next layers, which a runtime fuses with it or runs in its precision."""

    def __init__(self, model: ir.Model, layers: Collection[str], shapes: Shapes) -> None:
        self.layers = [name_of(node) for node in model.graph if node.name in layers]
        rank = {name: place for place, name in enumerate((INPUT, *self.layers))}
        # By node.
        self._owners: dict[str, str] = {}
        # Regions of one kind have the same operators and sizes, and so take the same time.
        self.kinds: dict[str, str] = {}
        # The values that pass between two regions, and are converted if only one of them is in integers.
        self._borders = Counter[tuple[str, str]]()
        for node in model.graph:
            name = name_of(node)
            sources = {value: self._owner_of(value) for value in activations(node)}
            self._owners[name] = owner = (
                name if name in rank else max(sources.values(), key=rank.__getitem__, default=INPUT)
            )
            if name in rank:
                sizes = [result_shape(value, shapes) for value in (*node.inputs[:2], node.outputs[0]) if value]
                self.kinds[name] = f"{sizes}"
            if owner != INPUT:
                self.kinds[owner] += f" {node.op_type}"
            for value, source in sources.items():
                # Only convolutions hand each other integers. A product converts its input and result by itself.
                if source != owner and len(shape := result_shape(value, shapes)) > 3:
                    self._borders[source, owner] += prod(shape) // len(value.consumers())

    def _owner_of(self, value: ir.Value) -> str:
        producer = value.producer()
        return self._owners.get(name_of(producer), INPUT) if producer else INPUT

    def times(self, model: ir.Model, kernels: Iterable[tuple[Sequence[str], float]]) -> dict[str, float]:
        """Return each region's time. `kernels` has the nodes and the time of each kernel of `model`, as they ran.

        A node that quantising has added counts for the region that it feeds, and a kernel that the runtime has added
        for the one before it.
        """
        owners = dict(self._owners)
        for node in reversed(model.graph):
            if node.name not in owners and (readers := [owners[n.name] for n in node.successors() if n.name in owners]):
                owners[name_of(node)] = readers[0]
        found, region = dict.fromkeys((INPUT, *self.layers), 0.0), next(iter(self.layers))
        for nodes, time in kernels:
            known = [name for name in nodes if name in self.kinds] or [owners[name] for name in nodes if name in owners]
            region = next(iter(known), region)
            found[region] += time
        return found

    def border(self, chosen: Collection[str]) -> int:
        """Return how many values pass between the `chosen` regions and the others."""
        return sum(size for (first, second), size in self._borders.items() if (first in chosen) != (second in chosen))

    def fastest(self, allowed: Collection[str], gains: Mapping[str, float], conversion: float) -> list[str]:
        """Return those of the `allowed` regions that are in integers in the fastest choice.

        `gains` has the milliseconds that each saves in integers, and `conversion` those for a value on a border.
        """
        # A cut between `_INTEGERS` and `INPUT` is a choice, and its capacity is the time that it loses.
        capacities = Counter[tuple[object, object]]()
        for name in allowed:
            capacities[(_INTEGERS, name) if gains[name] > 0 else (name, INPUT)] += round(
                abs(gains[name]) * _NANOSECONDS
            )
        for ends, size in self._borders.items():
            first, second = (name if name in allowed else INPUT for name in ends)
            for edge in ((first, second), (second, first)) if first != second else ():
                capacities[edge] += round(size * conversion * _NANOSECONDS)
        network = nx.DiGraph([(*edge, {"capacity": capacity}) for edge, capacity in capacities.items()])
        network.add_nodes_from((_INTEGERS, INPUT))
        _, (in_integers, _) = nx.minimum_cut(network, _INTEGERS, INPUT)
        return [name for name in self.layers if name in in_integers]
