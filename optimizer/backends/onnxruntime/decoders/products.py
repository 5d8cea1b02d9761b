"""Makes one MatMul of several that read the same tensor, since each kernel of a step has a fixed cost."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, constant, data_input, name_of, producer_of, sole_consumer, tidy
from optimizer.backends.onnxruntime.decoders.tokens import Nodes
from optimizer.backends.onnxruntime.fusion import DOMAIN, split_bias

GATED = "SwiGLU"


def join_products(parts: list[ir.Value], add: Nodes, merged: dict[str, list[str]]) -> ir.Value | None:
    """Return `parts` side by side from one MatMul, if they are products of one tensor, and note it in `merged`."""
    pairs, dtype = [split_bias(part) for part in parts], parts[0].dtype
    products = list(filter(None, (producer_of(product, "MatMul") for product, _ in pairs)))
    weights = [weight for node in products if (weight := constant(node.inputs[1])) is not None]
    if len(weights) != len(parts) or len({node.inputs[0] for node in products}) > 1:
        return None
    name = name_of(products[0])
    wide = add.editor.constant(f"{name}/joined", np.concatenate(weights, axis=1))
    joined = add("MatMul", data_input(products[0]), wide, dtype=dtype)
    merged[name_of(joined.producer())] = list(map(name_of, products))
    if all(bias is None for _, bias in pairs):
        return joined
    biases = [np.zeros_like(w[0]) if bias is None else bias for (_, bias), w in zip(pairs, weights, strict=True)]
    return add("Add", joined, add.editor.constant(f"{name}/biases", np.concatenate(biases)), dtype=dtype)


def join_gates(model: ir.Model, merged: dict[str, list[str]]) -> ir.Model:
    """Make two kernels of each `gate * sigmoid(gate) * up` in FP16 and its products, in place. Returns `model`."""
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "Sigmoid"]:
        gate, activated = data_input(node), sole_consumer(node.outputs[0], "Mul")
        gated = activated and sole_consumer(activated.outputs[0], "Mul")
        if not (activated and gated) or gate not in activated.inputs or gate.dtype != ir.DataType.FLOAT16:
            continue
        up = data_input(gated, int(gated.inputs[0] is activated.outputs[0]))
        alike = gate.shape is not None and up.shape == gate.shape and len(gate.uses()) + len(up.uses()) == 3
        if alike and (joined := join_products([gate, up], Nodes(editor, name_of(node)), merged)):
            result = editor.add(GATED, [joined], f"{name_of(node)}/gated", gate.dtype, domain=DOMAIN)
            result.shape, model.opset_imports[DOMAIN] = gate.shape, 1
            gated.outputs[0].replace_all_uses_with(result)
    return tidy(model)


def _block_weights(node: ir.Node) -> ir.Node | None:
    """Return the DequantizeLinear of a MatMul whose weights are in blocks, and are read by no other."""
    weights = producer_of(node.inputs[1], "DequantizeLinear") if node.op_type == "MatMul" else None
    if weights is None or not attribute(weights, "block_size", 0) or attribute(weights, "axis", 1) != 0:
        return None
    own = len(weights.outputs[0].uses()) == 1 and not node.outputs[0].is_graph_output()
    return weights if own and all(constant(part) is not None for part in weights.inputs) else None


def join_blocks(model: ir.Model, merged: dict[str, list[str]]) -> ir.Model:
    """Join a tensor's products by weights in blocks of one format, and split the result, in place. Returns `model`."""
    groups: dict[object, dict[ir.Node, ir.Node]] = defaultdict(dict)
    for node in model.graph:
        if weights := _block_weights(node):
            form = data_input(weights).dtype, len(weights.inputs), attribute(weights, "block_size", 0)
            groups[node.inputs[0], form][node] = weights
    editor = Editor(model)
    for group in (group for group in groups.values() if len(group) > 1):
        first, weights = next(iter(group.items()))
        name, dtype = f"{name_of(first)}/joined", first.outputs[0].dtype
        add = Nodes(editor, name)
        parts = [[np.asarray(constant(part)) for part in each.inputs] for each in group.values()]
        wide = [editor.constant(name, np.concatenate(arrays, axis=1)) for arrays in zip(*parts, strict=True)]
        matrix = add("DequantizeLinear", *wide, dtype=dtype, **weights.attributes)
        joined = add("MatMul", data_input(first), matrix, dtype=dtype)
        merged[name_of(joined.producer())] = list(map(name_of, group))
        widths = editor.constant(f"{name}/widths", [integers.shape[1] for integers, *_ in parts])
        pieces = [ir.val(editor.fresh(name), dtype, node.outputs[0].shape) for node in group]
        split = ir.node("Split", [joined, widths], {"axis": -1}, outputs=pieces, name=editor.fresh(f"{name}/split"))
        model.graph.append(split)
        for node, piece in zip(group, pieces, strict=True):
            node.outputs[0].replace_all_uses_with(piece)
    return tidy(model)
