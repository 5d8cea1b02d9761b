"""Finds the convolutions that are faster in float, given that each change between floats and integers takes time."""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any

import networkx as nx
import onnx_ir as ir

from calibration.graphs.activations import activation_of
from calibration.graphs.cost import Shapes, result_shape
from calibration.graphs.graph import activations, name_of
from calibration.quantize.placement import QdqPlacement
from calibration.quantize.schemes import KernelTimes

_INTEGERS, _FLOATS = "integers", "floats"
# An estimate is rough, so it must promise so many picoseconds a sample, and this share of the time in float.
_MIN_SAVING, _MIN_SHARE = 50e6, 0.03


def faster_in_float(
    model: ir.Model,
    placement: QdqPlacement,
    convolutions: Collection[str],
    costs: Mapping[str, int],
    shapes: Shapes,
    times: KernelTimes,
) -> list[str]:
    """Return those of the `convolutions`, all in integers in `placement`, that the fastest choice leaves in float."""
    # A cut between `_INTEGERS` and `_FLOATS` is a choice of kernels, and its capacity is the time that they take.
    network = nx.DiGraph()
    kernels: dict[ir.Node | None, Any] = {}
    network.add_nodes_from((_INTEGERS, _FLOATS))

    def link(first: object, second: object, time: float) -> None:
        if first != second:
            before = network.get_edge_data(first, second, {"capacity": 0})["capacity"]
            network.add_edge(first, second, capacity=before + round(time))

    for node in model.graph:
        result = node.outputs[0]
        found, size = activation_of(result), prod(result_shape(result, shapes))
        fused = found.nodes if found and (found.output.name in placement.outputs) else ()
        if node.name in convolutions:
            link(_INTEGERS, node, costs[name_of(node)] * times.float_product)
            link(node, _FLOATS, costs[name_of(node)] * times.integer_product + size * times.integer_output)
            if found and not fused:
                link(node, _FLOATS, size * times.float_activation)
            elif result.name in placement.gated:
                link(node, _FLOATS, size * times.integer_gate)
            if found and found.nodes[0].op_type == "Sigmoid":
                link(_INTEGERS, node, size * times.float_activation)
        elif (name_of(node), 0) not in placement.edges or node in kernels:
            continue
        kernels |= dict.fromkeys((node, *fused), node)
    for node in model.graph:
        for value in activations(node):
            ends = kernels.get(value.producer(), _FLOATS), kernels.get(node, _FLOATS)
            time = prod(result_shape(value, shapes)) * times.conversion / len(value.consumers())
            link(*ends, time)
            link(*ends[::-1], time)
    least, (_, in_float) = nx.minimum_cut(network, _INTEGERS, _FLOATS)
    saving = network.in_degree(_FLOATS, "capacity") - least
    batch = next((shapes[name_of(value)][0] for value in model.graph.inputs if shapes.get(name_of(value))), 1)
    if saving < max(_MIN_SAVING * batch, _MIN_SHARE * network.out_degree(_INTEGERS, "capacity")):
        return []
    return [name_of(node) for node in model.graph if node in in_float and node.name in convolutions]
