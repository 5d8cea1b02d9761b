"""Recognises activation functions, in one node or written out in several."""

from dataclasses import dataclass

import onnx_ir as ir

from calibration.graphs.graph import attribute, sole_consumer

# Below this, each is flat to within a fraction of one step of an 8-bit grid.
_FLAT_BELOW = {"Relu": 0.0, "HardSwish": -3.0, "Gelu": -4.0, "Sigmoid": -8.0}


@dataclass(frozen=True)
class Activation:
    input: ir.Value
    # The last gives the result.
    nodes: tuple[ir.Node, ...]
    flat_below: float

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def gate(self) -> ir.Node | None:
        """The Sigmoid or HardSigmoid in x * gate(x), or a HardSwish, which is both nodes in one."""
        first = self.nodes[0]
        return first if len(self.nodes) == 2 or first.op_type == "HardSwish" else None


def ramp_limits(gate: ir.Node) -> tuple[float, float]:
    """Return the inputs between which a HardSigmoid, or the one within a HardSwish, rises from 0 to 1."""
    slope = attribute(gate, "alpha", 0.2) if gate.op_type == "HardSigmoid" else 1 / 6
    offset = attribute(gate, "beta", 0.5)
    return -offset / slope, (1 - offset) / slope


def _match_gelu(value: ir.Value, scaling: ir.Node, other: ir.Node) -> Activation | None:
    nodes = [scaling]
    for op_type in ("Erf", "Add", "Mul"):
        if (following := sole_consumer(nodes[-1].outputs[0], op_type)) is None:
            return None
        nodes.append(following)
    if other is nodes[-1] and (halving := sole_consumer(other.outputs[0], "Mul")):
        return Activation(value, (*nodes, halving), _FLAT_BELOW["Gelu"])
    if sole_consumer(other.outputs[0], "Mul") is nodes[-1]:
        return Activation(value, (other, *nodes), _FLAT_BELOW["Gelu"])
    return None


def activation_of(value: ir.Value) -> Activation | None:
    """Return the activation that is the only reader of `value`, if there is one."""
    if node := sole_consumer(value, *_FLAT_BELOW):
        return Activation(value, (node,), _FLAT_BELOW[node.op_type])
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(readers) != 2 or value.is_graph_output():
        return None
    for first, other in (readers, readers[::-1]):
        gates = sole_consumer(first.outputs[0], "Mul") is other
        if gates and first.op_type == "Sigmoid":
            return Activation(value, (first, other), _FLAT_BELOW["Sigmoid"])
        if gates and first.op_type == "HardSigmoid" and attribute(first, "alpha", 0.2) > 0:
            return Activation(value, (first, other), ramp_limits(first)[0])
        if first.op_type in ("Div", "Mul") and (found := _match_gelu(value, first, other)):
            return found
    return None
