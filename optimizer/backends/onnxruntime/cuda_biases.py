"""Takes the biases out of convolutions. ONNX Runtime adds them with cudnnAddTensor, which can cost more than the rest.

A tensor is stored without its bias, and owes one number a channel. Nodes that can work on it so pass the debt on, and a
Sub pays it for the others. An Add would be folded back into the Conv.
"""

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, Editor, attribute, constant, data_input, operand, tidy
from optimizer.backends.onnxruntime.fusion import Rewritten

# A debt is paid once it is this many times the largest bias, or FP16 would round away the values beside it.
_GROWTH = 2


def _is_movable(node: ir.Node) -> bool:
    weight, bias = operand(node, 1), operand(node, 2)
    known = constant(weight) is not None and (bias is None or constant(bias) is not None)
    return node.op_type == "Conv" and known and not node.outputs[0].is_graph_output()


def _passes_debt(node: ir.Node, graph: ir.Graph) -> bool:
    """Whether a constant added to each channel of the node's input only adds one to each of its output."""
    if node.graph is not graph or node.domain or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
        return False
    if node.op_type == "Conv":
        padded = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET").startswith("SAME")
        return _is_movable(node) and not padded and attribute(node, "group", 1) == 1
    if node.op_type == "Add":
        first, second = (data_input(node, index).shape for index in (0, 1))
        return first is not None and second is not None and (len(first), first[1:2]) == (len(second), second[1:2])
    if node.op_type == "Relu":
        # relu(x + b) is max(x, -b) + b, which saves nothing if b must be paid right after.
        return all(_passes_debt(reader, graph) for reader in node.outputs[0].consumers())
    return node.op_type == "MaxPool"


def _take_bias(conv: ir.Node, owed: Array | None) -> Array | None:
    weight, bias = constant(conv.inputs[1]), constant(operand(conv, 2))
    assert weight is not None
    if bias is None and owed is None:
        return None
    conv.resize_inputs(2)
    debt = np.zeros(len(weight)) if bias is None else bias.astype(np.float64)
    if owed is not None:
        debt += weight.reshape(*weight.shape[:2], -1).sum(axis=2, dtype=np.float64) @ owed.reshape(-1)
    return debt.astype(weight.dtype).reshape(1, -1, *[1] * (weight.ndim - 2))


def split_conv_biases(model: ir.Model, *, carry: bool) -> Rewritten | None:
    """Return a copy of `model` with its convolutions' biases taken out of them, or None if none can be.

    Without `carry`, each bias is added at once. That takes more kernels, and rounds as the model itself does.
    """
    model = model.clone()
    editor, nodes = Editor(model), list(model.graph)
    passing = {node for node in nodes if carry and _passes_debt(node, model.graph)}
    biases = [bias for node in nodes if _is_movable(node) and (bias := constant(operand(node, 2))) is not None]
    limit = _GROWTH * max((float(np.abs(bias).max()) for bias in biases), default=0)
    debts: dict[ir.Value | None, Array] = {}
    for node in nodes:
        owed = [debts[value] for value in node.inputs if value in debts]
        if node.op_type == "Conv" and not node.domain and _is_movable(node):
            debt = _take_bias(node, debts.get(data_input(node)))
        else:
            debt = sum(owed[1:], owed[0]) if owed else None
        if debt is None:
            continue
        result = node.outputs[0]
        debts[result] = debt
        if node.op_type == "Relu":
            node.op_type = "Max"
            editor.set_input(node, 1, -debt, f"{node.name}/floor")
        if readers := [use for use in result.uses() if use.node not in passing or np.abs(debt).max() > limit]:
            negative = editor.constant(f"{node.name}/bias", -debt)
            paid = editor.add("Sub", [result, negative], f"{node.name}/biased", result.dtype)
            paid.shape = result.shape
            for reader, index in readers:
                reader.replace_input_with(index, paid)
    return (tidy(model), {}) if debts else None
