"""The reasons to keep a node in FP32. Each rule yields the nodes that it keeps, and why."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.cost import COMPUTE
from calibration.graphs.graph import MOVEMENT, attribute, constant, is_constant, name_of, operand, producer_of

KeptNodes = Iterator[tuple[ir.Node, str]]
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Neg", "Where", "Sum", "Min", "Max", "Cast", "Pad"})
_SUMS = frozenset({"ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd", "ReduceLogSumExp", "CumSum"})
_PERIODIC = frozenset({"Sin", "Cos", "Tan", "Mod"})
# FP16 counts exactly up to here, and a sum of like terms stops growing at about as many.
_MAX_SUM_LENGTH = 2048
# FP16 holds an angle up to this size to a few thousandths of a radian.
_MAX_ANGLE = 8


@dataclass(frozen=True)
class RuleInput:
    nodes: list[ir.Node]
    # The largest magnitude that each tensor reached, where it was observed.
    peaks: Mapping[str, float]
    # The narrow type's largest number, and its smallest one with full precision.
    largest: float
    smallest: float
    headroom: float


def _floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
    return [v for v in values if v is not None and v.dtype == ir.DataType.FLOAT]


def _adjacent_nodes(value: ir.Value) -> list[ir.Node]:
    return [node for node in (value.producer(), *value.consumers()) if node is not None and node.op_type != "Shape"]


def out_of_range(given: RuleInput) -> KeptNodes:
    for value in dict.fromkeys(v for node in given.nodes for v in _floats((*node.inputs, *node.outputs))):
        peak = given.peaks.get(name_of(value))
        if peak is not None and peak * given.headroom > given.largest:
            yield from ((node, f"{value.name} reaches {peak:.3g}") for node in _adjacent_nodes(value))
        elif peak is not None and 0 < peak < given.smallest * given.headroom:
            yield from ((node, f"{value.name} never exceeds {peak:.3g}") for node in _adjacent_nodes(value))


def _constant_peak(node: ir.Node, value: ir.Value | None) -> float | None:
    array = constant(value) if value is not None else attribute(node, "value").numpy()
    if array is None or array.dtype != np.float32 or not array.size:
        return None
    return float(max(array.max(), -array.min()))


def extreme_constants(given: RuleInput) -> KeptNodes:
    """Keep a mask of -1e9 in FP32 until a Softmax has used it, and an epsilon that would become zero."""
    carrying: dict[ir.Value | None, str] = {}
    for node in given.nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear", "Resize"):
            continue
        sources: list[ir.Value | None] = [v for v in node.inputs if is_constant(v)]
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            sources.append(None)
        peaks = [peak for value in sources if (peak := _constant_peak(node, value))]
        reason = next((carrying[v] for v in node.inputs if v in carrying), None)
        if max(peaks, default=0) > given.largest:
            reason = f"a constant of magnitude {max(peaks):.3g}"
        if reason:
            yield node, reason
            if node.op_type in MOVEMENT | _ARITHMETIC | {"ConstantOfShape"}:
                # To these three, the constant is a bound or a divisor and does not reach the result.
                large = [v for v in _floats(node.outputs) if node.op_type not in ("Min", "Max", "Div")]
                carrying.update(dict.fromkeys(large, reason))
        elif node.op_type in COMPUTE:
            weight = _constant_peak(node, node.inputs[1]) if is_constant(operand(node, 1)) else None
            if weight and weight < given.smallest:
                yield node, f"weights no larger than {weight:.3g}"
        elif node.op_type in _ARITHMETIC | {"Clip"} and min(peaks, default=1) < given.smallest:
            for kept in (node, *_downstream(node, {"Sqrt", "Log", "Reciprocal", "Div", "Pow", "Expand"})):
                yield kept, f"a constant of magnitude {min(peaks):.3g}"


def fine_scales(given: RuleInput) -> KeptNodes:
    """Keep an int32 bias with a tiny scale: its integers are large, so it needs all of the scale's digits."""
    for node in given.nodes:
        if node.op_type == "DequantizeLinear" and graph.data_input(node).dtype == ir.DataType.INT32:
            scales = constant(node.inputs[1])
            if scales is not None and scales.min() < given.smallest:
                yield node, f"a bias with a scale of {scales.min():.3g}"


def _downstream(node: ir.Node, through: Iterable[str]) -> list[ir.Node]:
    allowed, found = set(through), [node]
    for current in found:
        found += [n for n in current.successors() if n.op_type in allowed and n not in found]
    return found[1:]


def decomposed_normalisation(given: RuleInput) -> KeptNodes:
    """Keep a normalisation written out in nodes: a mean of squares overflows long before its input does."""
    for node in given.nodes:
        square = producer_of(operand(node, 0), "Pow", "Mul") if node.op_type in ("ReduceMean", "ReduceSum") else None
        if square is None or (square.op_type == "Mul" and square.inputs[0] is not square.inputs[1]):
            continue
        kept = [square, node]
        while len(kept) < 8 and (
            kept[-1].op_type not in ("Div", "Mul") or kept[-1] is square or _is_by_constant(kept[-1])
        ):
            steps = {"Add", "Sqrt", "Reciprocal", "Pow", "Div", "Mul", "Clip", "Max", "Expand"}
            following = [n for n in kept[-1].successors() if n.op_type in steps]
            if not following:
                break
            kept.append(following[0])
        centring = producer_of(square.inputs[0], "Sub")
        if centring and (mean := producer_of(centring.inputs[1], "ReduceMean")):
            kept += [centring, mean]
        yield from ((member, "part of a decomposed normalisation") for member in kept)


def _is_by_constant(node: ir.Node) -> bool:
    """Whether a Div or Mul is by a constant. One by the activation is the end of a normalisation."""
    return len(graph.activations(node)) == 1


def long_reductions(given: RuleInput) -> KeptNodes:
    for node in given.nodes:
        if node.op_type not in _SUMS | {"ReduceMean"} or not _floats(node.inputs):
            continue
        shape = _floats(node.inputs)[0].shape
        axes = graph.reduction_axes(node)
        dims = [None] if shape is None else list(shape) if axes is None else [shape[int(a)] for a in np.ravel(axes)]
        known = [d for d in dims if isinstance(d, int)]
        if prod(known) > _MAX_SUM_LENGTH:
            yield node, f"a reduction over {prod(known)} values"
        elif len(known) < len(dims) and node.op_type in _SUMS:
            yield from ((n, "a sum of unbounded length") for n in (node, *_downstream(node, {"Div", "Clip", "Expand"})))


def unobserved_growth(given: RuleInput) -> KeptNodes:
    for node in given.nodes:
        if node.op_type in ("Exp", "Pow") and node.outputs[0].name not in given.peaks:
            reason = f"{node.op_type} can overflow, and there are no statistics for it"
            following = (*node.successors(), *_downstream(node, _SUMS | _ARITHMETIC | {"Log"}))
            yield from ((member, reason) for member in (node, *following))


def coordinates(given: RuleInput) -> KeptNodes:
    """Keep what computes sizes, indices and boxes, from the last layer on: they need more than 11 bits."""
    seen: set[ir.Node] = set()
    for node in given.nodes:
        integer = node.op_type == "Cast" and ir.DataType(attribute(node, "to")).is_integer()
        slots = {"Resize": node.inputs[1:], "NonMaxSuppression": node.inputs, "Range": node.inputs}
        slots |= {"GridSample": node.inputs[1:], "RoiAlign": node.inputs[1:]}
        stack = _floats(node.inputs if integer else slots.get(node.op_type, ()))
        if stack and node.op_type != "Resize":
            yield node, "it works on coordinates"
        while stack:
            source = stack.pop().producer()
            if source is not None and source not in seen and source.op_type not in COMPUTE:
                seen.add(source)
                yield source, f"it computes an input of {node.op_type}"
                stack += _floats(source.inputs)


def angles(given: RuleInput) -> KeptNodes:
    """Keep what computes an angle: position times frequency can be thousands of radians, whose last digits matter."""
    for node in given.nodes:
        if node.op_type in _PERIODIC and given.peaks.get(name_of(node.inputs[0]), np.inf) > _MAX_ANGLE:
            found = [node]
            for current in found:
                sources = (value.producer() for value in _floats(current.inputs))
                found += [n for n in sources if n and n not in found and (n.op_type not in COMPUTE or _is_outer(n))]
            yield from ((member, f"it computes the angle of {node.op_type}") for member in found)


def _is_outer(node: ir.Node) -> bool:
    """Whether `node` is an outer product, which sums over nothing."""
    is_outer = node.op_type == "MatMul" and list(graph.data_input(node).shape or ())[-1:] == [1]
    return is_outer or node.op_type == "Einsum"


def shape_arithmetic(given: RuleInput) -> KeptNodes:
    derived: set[ir.Value | None] = set()
    for node in given.nodes:
        inputs = [v for v in node.inputs if v is not None and not is_constant(v)]
        if node.op_type in ("Shape", "Size"):
            derived.update(node.outputs)
        elif inputs and derived.issuperset(inputs) and node.op_type not in COMPUTE:
            # A table that is only cut or spread to a size holds values, not sizes.
            table = node.op_type == "ConstantOfShape" or (node.op_type in MOVEMENT and node.inputs[0] not in derived)
            if not (table and _floats(node.outputs)):
                derived.update(node.outputs)
                yield node, "arithmetic on sizes"


RULES: tuple[Callable[[RuleInput], KeptNodes], ...] = (
    extreme_constants,
    fine_scales,
    decomposed_normalisation,
    out_of_range,
    long_reductions,
    unobserved_growth,
    coordinates,
    angles,
    shape_arithmetic,
)
