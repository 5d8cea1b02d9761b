"""Which of a graph's outputs hold something that others do not."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from calibration.graphs import graph

_OWN_WORK = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "MatMulInteger", "ConvInteger", "Slice", "Split")


def _ancestors(values: Iterable[ir.Value]) -> set[ir.Value]:
    found, waiting = set[ir.Value](), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += filter(None, node.inputs) if (node := value.producer()) else ()
    return found


def other_heads(model: ir.Model, used: Collection[str]) -> list[str]:
    """Return the float outputs that are neither a step towards the `used` ones nor another form of such a step."""
    shared = _ancestors(value for value in model.graph.outputs if value.name in used)

    def is_new(value: ir.Value) -> bool:
        if (node := value.producer()) is None:
            return (
                value.const_value is not None
                and value.const_value.size > 4
                and value.const_value.dtype.is_floating_point()
            )
        return node.op_type in _OWN_WORK and (value.dtype is None or value.dtype.is_floating_point())

    floats = (value for value in model.graph.outputs if value.dtype and value.dtype.is_floating_point())
    return [graph.name_of(value) for value in floats if any(map(is_new, _ancestors([value]) - shared))]
