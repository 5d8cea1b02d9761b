"""Recognises one layer's self-attention in a decoder's graph, from its cache onward."""

from dataclasses import dataclass
from typing import Self

import onnx_ir as ir

from calibration.graphs.graph import attribute, constant, data_input, operand, producer_of
from calibration.rewrites.grouped_attention import LAST_TWO_SWAPPED, before_repeat
from optimizer.backends.onnxruntime.fusion import next_node, skip_casts, split_scale

HEADS_FIRST = (0, 2, 1, 3)


def before_transpose(value: ir.Value | None, order: tuple[int, ...]) -> ir.Value | None:
    node = producer_of(value, "Transpose")
    return node.inputs[0] if node and tuple(attribute(node, "perm", ())) == order else None


def _extension(value: ir.Value | None) -> ir.Node | None:
    """Return the Concat that adds new tokens to a cache input, if `value` is its result or repeats its heads."""
    value = skip_casts(value)
    node = producer_of(skip_casts(before_repeat(value) or value), "Concat")
    past = skip_casts(node.inputs[0]) if node else None
    joins = node and len(node.inputs) == 2 and attribute(node, "axis") in (2, -2)
    return node if joins and past is not None and past.is_graph_input() else None


@dataclass(frozen=True)
class Attention:
    # The two MatMuls, and the Concats that extend the keys and the values.
    scoring: ir.Node
    mixing: ir.Node
    keys: ir.Node
    values: ir.Node
    # As `[batch, heads, tokens, size]`.
    query: ir.Value
    scale: float
    # What is added to the scores.
    biases: list[ir.Value]
    # As `[batch, tokens, heads, size]`.
    result: ir.Value

    @classmethod
    def match(cls, softmax: ir.Node) -> Self | None:
        mixing = next_node(softmax.outputs[0], "MatMul")
        joining = mixing and next_node(mixing.outputs[0], "Transpose")
        if not (mixing and joining) or attribute(softmax, "axis", -1) not in (-1, 3):
            return None
        scores, biases = softmax.inputs[0], []
        while add := producer_of(skip_casts(scores), "Add"):
            scores = add.inputs[0]
            biases.append(data_input(add, 1))
        scores, scale = split_scale(scores)
        scoring = producer_of(scores, "MatMul")
        if scoring is None or tuple(attribute(joining, "perm", ())) != HEADS_FIRST:
            return None
        (query, query_scale), (turned, key_scale) = map(split_scale, scoring.inputs)
        keys, values = _extension(before_transpose(turned, LAST_TWO_SWAPPED)), _extension(mixing.inputs[1])
        if query is None or keys is None or values is None:
            return None
        return cls(scoring, mixing, keys, values, query, scale * query_scale * key_scale, biases, joining.outputs[0])


def _half(value: ir.Value | None, size: int, *, second: bool) -> ir.Value | None:
    """Return the tensor of which `value` is this half of the last axis."""
    if (node := producer_of(value, "Slice")) is None:
        return None
    bounds = [constant(operand(node, index)) for index in range(1, 5)]
    if any(bound is None or bound.size != 1 for bound in bounds):
        return None
    start, end, axis, step = (int(bound.item()) for bound in bounds if bound is not None)
    wanted = (size // 2, size) if second else (0, size // 2)
    return skip_casts(node.inputs[0]) if (start, min(end, size), axis % 4, step) == (*wanted, 3, 1) else None


def before_rotation(value: ir.Value | None, size: int) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Return x, cos and sin, if `value` is `x * cos + (-second half, first half) * sin`."""
    add = producer_of(skip_casts(value), "Add")
    straight, crossed = (producer_of(skip_casts(term), "Mul") for term in add.inputs) if add else (None, None)
    swapped = crossed and producer_of(skip_casts(crossed.inputs[0]), "Concat")
    negated = swapped and producer_of(swapped.inputs[0], "Neg")
    if not (straight and crossed and swapped and negated) or len(swapped.inputs) != 2:
        return None
    source = skip_casts(straight.inputs[0])
    halves = _half(negated.inputs[0], size, second=True), _half(swapped.inputs[1], size, second=False)
    if source is None or halves != (source, source) or attribute(swapped, "axis") not in (-1, 3):
        return None
    return source, data_input(straight, 1), data_input(crossed, 1)
