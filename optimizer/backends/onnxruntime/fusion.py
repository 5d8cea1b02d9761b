"""Replaces a transformer's attention and residual normalisation with ONNX Runtime's fused operators."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import (
    Array,
    Editor,
    attribute,
    constant,
    data_input,
    name_of,
    operand,
    producer_of,
    sole_consumer,
    tidy,
)

DOMAIN = "com.microsoft"
# Far enough below any score to vanish in a softmax, and far enough from FP16's limit to be added to one.
_MASKED = -30000.0
# A changed copy of a model, with the compute nodes that each new node stands for.
Rewritten = tuple[ir.Model, dict[str, list[str]]]


def _uncast(value: ir.Value | None) -> ir.Value | None:
    while cast := producer_of(value, "Cast"):
        value = cast.inputs[0]
    return value


def _unscaled(value: ir.Value | None) -> tuple[ir.Value | None, float]:
    """`value` before any casts and multiplications by a number, and that number."""
    factor = 1.0
    while node := producer_of(value := _uncast(value), "Mul", "Div"):
        number = constant(node.inputs[1])
        if number is None or number.size != 1:
            break
        factor *= float(number.item()) ** (1 if node.op_type == "Mul" else -1)
        value = node.inputs[0]
    return value, factor


def _biased(value: ir.Value | None) -> tuple[ir.Value | None, Array | None]:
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
    def behind(cls, value: ir.Value | None, wanted: list[int]) -> _Projection | None:
        order, factor = [0, 1, 2, 3], 1.0
        while True:
            value, number = _unscaled(value)
            factor *= number
            if not (transpose := producer_of(value, "Transpose")):
                break
            order = [attribute(transpose, "perm", [3, 2, 1, 0])[axis] for axis in order]
            value = transpose.inputs[0]
        split = producer_of(value, "Reshape")
        if split is None or order != wanted:
            return None
        product, bias = _biased(split.inputs[0])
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


def _after(value: ir.Value, op_type: str) -> ir.Node | None:
    while cast := sole_consumer(value, "Cast"):
        value = cast.outputs[0]
    return sole_consumer(value, op_type)


class _Fuser:
    def __init__(self, model: ir.Model, packed: bool) -> None:
        self.editor, self._packed = Editor(model), packed
        self.merged: dict[str, list[str]] = {}
        self._biases: dict[ir.Value, ir.Value] = {}

    def _bias(self, mask: ir.Value, source: ir.Value) -> ir.Value:
        """The mask in the layers' type, with both of its sequence axes spelt out."""
        if mask not in self._biases:
            add = self.editor.add
            number = self.editor.constant
            name = name_of(mask)
            floor = number(f"{name}/floor", np.array(_MASKED, (mask.dtype or ir.DataType.FLOAT).numpy()))
            narrow = add(
                "Cast",
                [add("Max", [mask, floor], f"{name}/bounded", mask.dtype)],
                f"{name}/bias",
                source.dtype,
                to=source.dtype,
            )
            shape = add("Shape", [source], f"{name}/shape", ir.DataType.INT64)
            length = add(
                "Gather",
                [shape, number(f"{name}/axes", np.array([1, 1], np.int64))],
                f"{name}/length",
                ir.DataType.INT64,
            )
            full = add(
                "Concat",
                [number(f"{name}/ones", np.array([1, 1], np.int64)), length],
                f"{name}/full",
                ir.DataType.INT64,
                axis=0,
            )
            self._biases[mask] = add("Expand", [narrow, full], f"{name}/spread", source.dtype)
        return self._biases[mask]

    def attention(self, softmax: ir.Node) -> None:
        mixing = _after(softmax.outputs[0], "MatMul")
        joining = mixing and _after(mixing.outputs[0], "Transpose")
        merging = joining and _after(joining.outputs[0], "Reshape")
        if not (mixing and joining and merging) or attribute(softmax, "axis", -1) not in (-1, 3):
            return
        masking = producer_of(_uncast(softmax.inputs[0]), "Add")
        scores, factor = _unscaled(masking.inputs[0] if masking else softmax.inputs[0])
        product = producer_of(scores, "MatMul")
        if (
            product is None
            or list(attribute(joining, "perm", ())) != [0, 2, 1, 3]
            or len(merging.outputs[0].shape or ()) != 3
        ):
            return
        query = _Projection.behind(product.inputs[0], [0, 2, 1, 3])
        key = _Projection.behind(product.inputs[1], [0, 2, 3, 1])
        value = _Projection.behind(mixing.inputs[1], [0, 2, 1, 3])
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
            values = value.node.outputs[0] if self._defer(value.bias, result) else self._with_bias(value)
            inputs = [self._with_bias(query), key.node.outputs[0], values]
        if masking:
            inputs += [None, None, self._bias(data_input(masking, 1), source)]
        heads = query.weight.shape[1] // query.head_size
        scale = factor * query.factor * key.factor
        fused = self.editor.add(
            op_type, inputs, f"{name}/fused", source.dtype, domain=DOMAIN, num_heads=heads, scale=scale
        )
        self.merged[name_of(fused.producer())] = list(map(name_of, replaced))
        substitute(result, fused)

    def _with_bias(self, part: _Projection) -> ir.Value:
        product, name = part.node.outputs[0], name_of(part.node)
        bias = self.editor.constant(f"{name}/bias", part.bias)
        return self.editor.add("Add", [product, bias], f"{name}/biased", product.dtype) if part.bias.any() else product

    def _defer(self, bias: Array, mixed: ir.Value) -> bool:
        """Attention's weights sum to one, so the values' bias passes through it and can join the next layer's."""
        while token := sole_consumer(mixed, "Gather"):
            if attribute(token, "axis", 0) != 1:
                return False
            mixed = token.outputs[0]
        layer = sole_consumer(mixed, "MatMul")
        add = layer and sole_consumer(layer.outputs[0], "Add")
        if layer is None or add is None:
            return False
        weight = constant(layer.inputs[1])
        _, own = _biased(add.outputs[0])
        if weight is None or own is None or weight.ndim != 2:
            return False
        joined = own + bias.astype(np.float32) @ weight.astype(np.float32)
        self.editor.set_input(add, 1 - add.inputs.index(layer.outputs[0]), joined.astype(own.dtype), f"{add.name}/bias")
        return True

    def residual_norm(self, norm: ir.Node) -> None:
        add, source = producer_of(norm.inputs[0], "Add"), data_input(norm)
        if (
            add is None
            or attribute(norm, "axis", -1) not in (-1, 2)
            or len(norm.outputs) > 1
            or source.is_graph_output()
        ):
            return
        for index in (0, 1):
            # Only a projection's result is known to have the whole shape of the stream that it is added to.
            product, bias = _biased(add.inputs[index])
            skip = data_input(add, 1 - index)
            if producer_of(product, "MatMul") and len(source.shape or ()) == len(skip.shape or ()) == 3:
                break
        else:
            return
        editor, name = self.editor, name_of(norm)
        inputs = [product, skip, norm.inputs[1], operand(norm, 2)]
        if bias is not None:
            inputs.append(editor.constant(f"{name}/bias", bias))
        outputs = [ir.val(editor.fresh(f"{name}/fused"), source.dtype)]
        # Before-norm blocks go on reading the sum, which the fused operator can give as well.
        if len(source.uses()) > 1:
            outputs += [ir.val(""), ir.val(""), ir.val(editor.fresh(f"{name}/sum"), source.dtype)]
            substitute(source, outputs[3])
        epsilon = {"epsilon": attribute(norm, "epsilon", 1e-5)}
        label = editor.fresh(f"{name}/SkipLayerNormalization")
        editor.model.graph.append(
            ir.node("SkipLayerNormalization", inputs, epsilon, domain=DOMAIN, outputs=outputs, name=label)
        )
        substitute(norm.outputs[0], outputs[0])


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the uses, shape and name of `old`, in place."""
    new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def fuse(model: ir.Model, *, packed: bool = True) -> Rewritten | None:
    """A copy of `model` with attention and residual norms fused, or None if there is nothing to fuse.

    `packed` attention has one projection for queries, keys and values. Apart, they can go straight to cuDNN's kernel.
    """
    model = model.clone()
    fuser = _Fuser(model, packed)
    for node in list(model.graph):
        if node.op_type == "Softmax":
            fuser.attention(node)
    tidy(model)
    for node in list(model.graph):
        if node.op_type == "LayerNormalization":
            fuser.residual_norm(node)
    if not any(node.domain == DOMAIN for node in model.graph):
        return None
    model.opset_imports[DOMAIN] = 1
    return tidy(model), fuser.merged
