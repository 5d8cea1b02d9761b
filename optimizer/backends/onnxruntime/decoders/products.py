"""Makes one MatMul of several that read the same tensor, since a step on a GPU is bound by its count of kernels."""

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, constant, data_input, name_of, producer_of, sole_consumer, tidy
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
