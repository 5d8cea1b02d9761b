"""Rewrites of single layers into forms that ONNX Runtime has faster CUDA kernels for. The build times each."""

from typing import cast

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, constant, data_input, name_of, operand, sole_consumer, tidy
from optimizer.backends.onnxruntime.fusion import Rewritten, substitute


def _find_patch_tokens(conv: ir.Node) -> ir.Value | None:
    """If `conv` cuts an image of fixed size into patches, return the tensor in which they have become tokens."""
    weight, image = constant(conv.inputs[1]), data_input(conv).shape
    flatten = sole_consumer(conv.outputs[0], "Reshape")
    turn = flatten and sole_consumer(flatten.outputs[0], "Transpose")
    if weight is None or image is None or turn is None or list(attribute(turn, "perm", ())) != [0, 2, 1]:
        return None
    plain = not any(attribute(conv, "pads", ())) and set(attribute(conv, "dilations", [1])) == {1}
    if not plain or tuple(attribute(conv, "strides", ())) != weight.shape[2:] or weight.ndim != 4:
        return None
    sizes = zip(image[2:], weight.shape[2:], strict=True)
    whole = image[1] == weight.shape[1] and all(isinstance(size, int) and size % step == 0 for size, step in sizes)
    tokens = turn.outputs[0].shape
    return turn.outputs[0] if whole and tokens and (tokens[0], tokens[2]) == (image[0], len(weight)) else None


def patch_conv_to_matmul(model: ir.Model) -> Rewritten | None:
    """cuDNN has no good kernel for a vision transformer's first layer, which is only a MatMul of the patches.

    Returns a changed copy of `model`, or None if it has no such layer.
    """
    model = model.clone()
    editor, merged = Editor(model), {}
    for conv in [node for node in model.graph if node.op_type == "Conv"]:
        tokens = _find_patch_tokens(conv)
        weight = constant(conv.inputs[1])
        image = data_input(conv)
        if tokens is None or weight is None or image.shape is None:
            continue
        name = name_of(conv)
        dtype = tokens.dtype
        channels, high, wide = weight.shape[1:]
        columns = cast("int", image.shape[3]) // wide
        grid = editor.constant(f"{name}/grid", np.array([0, channels, -1, high, columns, wide]))
        rows = editor.constant(f"{name}/rows", np.array([0, -1, weight[0].size]))
        value = editor.add("Reshape", [image, grid], f"{name}/cut", dtype)
        value = editor.add("Transpose", [value], f"{name}/patches", dtype, perm=[0, 2, 4, 1, 3, 5])
        value = editor.add("Reshape", [value, rows], f"{name}/flat", dtype)
        matrix = editor.constant(f"{name}/matrix", weight.reshape(len(weight), -1).T)
        value = editor.add("MatMul", [value, matrix], f"{name}/product", dtype)
        merged[name_of(value.producer())] = [name]
        if (bias := operand(conv, 2)) is not None:
            value = editor.add("Add", [value, bias], f"{name}/biased", dtype)
        substitute(tokens, value)
    return (tidy(model), merged) if merged else None
