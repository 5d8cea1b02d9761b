"""A classifier reads one token of its encoder's output, so the layers after the last attention need no other."""

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, constant, data_input, tidy

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "Cast", "Identity"}
    | {"QuantizeLinear", "DequantizeLinear"}
)


def _token_inputs(node: ir.Node) -> list[int] | None:
    """Return the inputs that have a row for each token. None unless each token's result needs only its own rows."""
    shape, shapes = node.outputs[0].shape, [value.shape for value in node.inputs if value is not None]
    if node.domain or len(node.outputs) > 1 or shape is None or len(shape) != 3 or shape.is_unknown_dim(1):
        return None
    if node.op_type == "MatMul":
        return [0] if len(shapes[1] or ()) == 2 else None
    if node.op_type == "LayerNormalization":
        if attribute(node, "axis", -1) not in (-1, 2):
            return None
    elif node.op_type not in _ELEMENTWISE or (node.op_type.endswith("Linear") and shapes[1] != ()):
        return None
    found = []
    for index, given in enumerate(shapes):
        if given is not None and len(given) == 3 and given[1] == shape[1]:
            found.append(index)
        elif given is None or (len(given) > 1 and given[-2] != 1):
            return None
    return found


def _nodes_feeding(gather: ir.Node, nodes: list[ir.Node]) -> dict[ir.Node, list[int]]:
    """Return the token-wise nodes whose results reach nothing but `gather`, with their token inputs."""
    region = {gather: [0]}
    for node in reversed(nodes):
        result = node.outputs[0]
        private = result.uses() and all(index in region.get(reader, ()) for reader, index in result.uses())
        if private and not result.is_graph_output() and (inputs := _token_inputs(node)):
            region[node] = inputs
    return region


def _picked_token(node: ir.Node) -> int | None:
    if node.op_type != "Gather" or attribute(node, "axis", 0) != 1 or len(data_input(node).shape or ()) != 3:
        return None
    token = constant(node.inputs[1])
    return None if token is None or token.size != 1 else int(token.item())


def _one_row(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([shape[0], 1, shape[2]])


def narrow(model: ir.Model) -> ir.Model | None:
    """Return a copy that picks the token as early as it can. None if that would shrink no MatMul."""
    model = model.clone()
    editor = Editor(model)
    nodes = list(model.graph)
    changed = False
    for gather in nodes:
        token = _picked_token(gather)
        region = {} if token is None else _nodes_feeding(gather, nodes)
        if not any(node.op_type == "MatMul" for node in region):
            continue
        changed = True
        place = editor.constant(f"{gather.name}/token", np.array([token], np.int64))
        for node, inputs in region.items():
            for index in inputs:
                if (whole := data_input(node, index)).producer() not in region:
                    row = editor.add("Gather", [whole, place], f"{whole.name}/token", whole.dtype, axis=1)
                    row.shape = _one_row(whole.shape)
                    node.replace_input_with(index, row)
            if node is not gather:
                node.outputs[0].shape = _one_row(node.outputs[0].shape)
        editor.set_input(gather, 1, np.zeros_like(constant(gather.inputs[1])), f"{gather.name}/only")
    return tidy(model) if changed else None
