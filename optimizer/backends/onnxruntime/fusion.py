"""Replaces a transformer's attention and residual normalisation with ONNX Runtime's fused operators."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.graph import Array, attribute, constant, data_input, name_of, producer_of, sole_consumer, tidy

DOMAIN = "com.microsoft"
# Far enough below any score to vanish in a softmax, and far enough from FP16's limit to be added to one.
_MASKED_SCORE = -30000.0
# A changed copy of a model, with the compute nodes that each new node stands for.
Rewritten = tuple[ir.Model, dict[str, list[str]]]


def skip_casts(value: ir.Value | None) -> ir.Value | None:
    while cast := producer_of(value, "Cast"):
        value = cast.inputs[0]
    return value


def split_scale(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """Return `value` before any casts and multiplications by a number, and that number."""
    factor = 1.0
    while node := producer_of(value := skip_casts(value), "Mul", "Div"):
        number = constant(node.inputs[1])
        if number is None or number.size != 1:
            break
        factor *= float(number.item()) ** (1 if node.op_type == "Mul" else -1)
        value = node.inputs[0]
    return value, factor


def split_bias(value: ir.Value | None) -> tuple[ir.Value | None, Array | None]:
    add = producer_of(value, "Add")
    if add is None:
        return value, None
    for index in (0, 1):
        if (bias := constant(add.inputs[index])) is not None and bias.ndim == 1:
            return add.inputs[1 - index], bias
    return value, None


@dataclass(frozen=True)
class _Projection:
    """A MatMul whose result is split into heads."""

    node: ir.Node
    weight: Array
    bias: Array
    head_size: int
    factor: float

    @classmethod
    def match(cls, value: ir.Value | None, wanted: list[int]) -> Self | None:
        order, factor = [0, 1, 2, 3], 1.0
        while True:
            value, number = split_scale(value)
            factor *= number
            if not (transpose := producer_of(value, "Transpose")):
                break
            order = [attribute(transpose, "perm", [3, 2, 1, 0])[axis] for axis in order]
            value = transpose.inputs[0]
        split = producer_of(value, "Reshape")
        if split is None or order != wanted:
            return None
        product, bias = split_bias(split.inputs[0])
        node = producer_of(product, "MatMul")
        weight = constant(node.inputs[1]) if node else None
        if node is None or weight is None or weight.ndim != 2 or len(data_input(node).shape or ()) != 3:
            return None
        size = _head_size(split, weight.shape[1])
        bias = np.zeros(weight.shape[1], weight.dtype) if bias is None else bias
        return cls(node, weight, bias, size, factor) if size else None


def _head_size(split: ir.Node, width: int) -> int | None:
    joined = producer_of(split.inputs[1], "Concat")
    parts = [constant(value) for value in joined.inputs] if joined else [constant(split.inputs[1])]
    sizes = [size for part in parts for size in ([-1] if part is None else part.tolist())]
    if len(sizes) != 4 or max(sizes[2:]) <= 0:
        return None
    return int(sizes[3] if sizes[3] > 0 else width // sizes[2])


def next_node(value: ir.Value, op_type: str) -> ir.Node | None:
    while cast := sole_consumer(value, "Cast"):
        value = cast.outputs[0]
    return sole_consumer(value, op_type)


class _Fuser:
    def __init__(self, model: ir.Model, packed: bool) -> None:
        self.editor, self._packed = graph.Editor(model), packed
        self.merged: dict[str, list[str]] = {}
        self._mask_biases: dict[ir.Value, ir.Value] = {}

    def _mask_bias(self, mask: ir.Value, source: ir.Value) -> ir.Value:
        """Return the mask in the layers' type, with both of its sequence axes spelt out."""
        if mask not in self._mask_biases:
            editor, name, int64 = self.editor, name_of(mask), ir.DataType.INT64
            floor = editor.constant(f"{name}/floor", np.array(_MASKED_SCORE, (mask.dtype or ir.DataType.FLOAT).numpy()))
            bounded = editor.add("Max", [mask, floor], f"{name}/bounded", mask.dtype)
            narrow = editor.add("Cast", [bounded], f"{name}/bias", source.dtype, to=source.dtype)
            shape = editor.add("Shape", [source], f"{name}/shape", int64)
            axes = editor.constant(f"{name}/axes", np.array([1, 1], np.int64))
            length = editor.add("Gather", [shape, axes], f"{name}/length", int64)
            ones = editor.constant(f"{name}/ones", np.array([1, 1], np.int64))
            full = editor.add("Concat", [ones, length], f"{name}/full", int64, axis=0)
            self._mask_biases[mask] = editor.add("Expand", [narrow, full], f"{name}/spread", source.dtype)
        return self._mask_biases[mask]

    def fuse_attention(self, softmax: ir.Node) -> None:
        mixing = next_node(softmax.outputs[0], "MatMul")
        joining = mixing and next_node(mixing.outputs[0], "Transpose")
        merging = joining and next_node(joining.outputs[0], "Reshape")
        if not (mixing and joining and merging) or attribute(softmax, "axis", -1) not in (-1, 3):
            return
        masking = producer_of(skip_casts(softmax.inputs[0]), "Add")
        scores, factor = split_scale(masking.inputs[0] if masking else softmax.inputs[0])
        product = producer_of(scores, "MatMul")
        merges_heads = list(attribute(joining, "perm", ())) == [0, 2, 1, 3] and len(merging.outputs[0].shape or ()) == 3
        if product is None or not merges_heads:
            return
        query = _Projection.match(product.inputs[0], [0, 2, 1, 3])
        key = _Projection.match(product.inputs[1], [0, 2, 3, 1])
        value = _Projection.match(mixing.inputs[1], [0, 2, 1, 3])
        if query is None or key is None or value is None or value.factor != 1:
            return
        parts = (query, key, value)
        source = data_input(query.node)
        result = merging.outputs[0]
        if len({(p.node.inputs[0], p.weight.shape, p.head_size) for p in parts}) > 1 or result.dtype != source.dtype:
            return
        name = name_of(softmax)
        if self._packed:
            op_type, replaced = "Attention", [*(p.node for p in parts), product, mixing]
            weight = self.editor.constant(f"{name}/weight", np.concatenate([p.weight for p in parts], axis=1))
            bias = self.editor.constant(f"{name}/bias", np.concatenate([p.bias for p in parts]))
            inputs: list[ir.Value | None] = [source, weight, bias]
        else:
            op_type, replaced = "MultiHeadAttention", [product, mixing]
            # The keys' bias adds one number to all of a query's scores, which a softmax does not notice.
            values = value.node.outputs[0] if self._move_bias_onward(value.bias, result) else self._with_bias(value)
            inputs = [self._with_bias(query), key.node.outputs[0], values]
        if masking:
            inputs += [None, None, self._mask_bias(data_input(masking, 1), source)]
        heads = query.weight.shape[1] // query.head_size
        scale = factor * query.factor * key.factor
        attributes: dict[str, Any] = {"domain": DOMAIN, "num_heads": heads, "scale": scale}
        fused = self.editor.add(op_type, inputs, f"{name}/fused", source.dtype, **attributes)
        self.merged[name_of(fused.producer())] = list(map(name_of, replaced))
        substitute(result, fused)

    def _with_bias(self, part: _Projection) -> ir.Value:
        product, name = part.node.outputs[0], name_of(part.node)
        bias = self.editor.constant(f"{name}/bias", part.bias)
        return self.editor.add("Add", [product, bias], f"{name}/biased", product.dtype) if part.bias.any() else product

    def _move_bias_onward(self, bias: Array, mixed: ir.Value) -> bool:
        """Add the values' bias to the next layer's, and return whether it can. Attention's weights sum to one."""
        while token := sole_consumer(mixed, "Gather"):
            if attribute(token, "axis", 0) != 1:
                return False
            mixed = token.outputs[0]
        layer = sole_consumer(mixed, "MatMul")
        add = layer and sole_consumer(layer.outputs[0], "Add")
        if layer is None or add is None:
            return False
        weight = constant(layer.inputs[1])
        _, own = split_bias(add.outputs[0])
        if weight is None or own is None or weight.ndim != 2:
            return False
        joined = own + bias.astype(np.float32) @ weight.astype(np.float32)
        self.editor.set_input(add, 1 - add.inputs.index(layer.outputs[0]), joined.astype(own.dtype), f"{add.name}/bias")
        return True

    def fuse_residual_norm(self, norm: ir.Node) -> None:
        add, source = producer_of(norm.inputs[0], "Add"), data_input(norm)
        over_last_axis = attribute(norm, "axis", -1) in (-1, 2)
        if add is None or not over_last_axis or len(norm.outputs) > 1 or source.is_graph_output():
            return
        for index in (0, 1):
            # Only a projection's result is known to have the whole shape of the stream that it is added to.
            product, bias = split_bias(add.inputs[index])
            skip = data_input(add, 1 - index)
            if producer_of(product, "MatMul") and len(source.shape or ()) == len(skip.shape or ()) == 3:
                break
        else:
            return
        editor, name = self.editor, name_of(norm)
        inputs = [product, skip, norm.inputs[1], graph.operand(norm, 2)]
        if bias is not None:
            inputs.append(editor.constant(f"{name}/bias", bias))
        outputs = [ir.val(editor.fresh(f"{name}/fused"), source.dtype)]
        # Before-norm blocks go on reading the sum, which the fused operator can give as well.
        if len(source.uses()) > 1:
            outputs += [ir.val(""), ir.val(""), ir.val(editor.fresh(f"{name}/sum"), source.dtype)]
            substitute(source, outputs[3])
        epsilon = {"epsilon": attribute(norm, "epsilon", 1e-5)}
        label = editor.fresh(f"{name}/SkipLayerNormalization")
        fused = ir.node("SkipLayerNormalization", inputs, epsilon, domain=DOMAIN, outputs=outputs, name=label)
        editor.model.graph.append(fused)
        substitute(norm.outputs[0], outputs[0])


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the uses, shape and name of `old`, in place."""
    new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def fuse(model: ir.Model, *, packed: bool) -> Rewritten | None:
    """Return a copy of `model` with attention and residual norms fused, or None if there is nothing to fuse.

    `packed` attention has one projection for queries, keys and values. Apart, they can go straight to cuDNN's kernel.
    """
    model = model.clone()
    fuser = _Fuser(model, packed)
    for node in list(model.graph):
        if node.op_type == "Softmax":
            fuser.fuse_attention(node)
    tidy(model)
    for node in list(model.graph):
        if node.op_type == "LayerNormalization":
            fuser.fuse_residual_norm(node)
    if not any(node.domain == DOMAIN for node in model.graph):
        return None
    model.opset_imports[DOMAIN] = 1
    return tidy(model), fuser.merged
