"""Replaces every layer's self-attention with ONNX Runtime's GroupQueryAttention, or none."""

from dataclasses import dataclass
from functools import cache, reduce
from math import prod
from typing import Any

import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as state

from calibration.graphs.graph import Editor, attribute, data_input, name_of, producer_of, tidy
from optimizer.backends.onnxruntime.decoders.layers import HEADS_FIRST, Attention, before_rotation, before_transpose
from optimizer.backends.onnxruntime.decoders.probing import Prober, read_inputs
from optimizer.backends.onnxruntime.decoders.products import join_products
from optimizer.backends.onnxruntime.decoders.tokens import Nodes, move_padding_last
from optimizer.backends.onnxruntime.fusion import DOMAIN, skip_casts
from optimizer.runtime.engines.onnxruntime import REFUSALS
from optimizer.runtime.generation import DECODER_IDS, DECODER_MASK, IDS, MASK, PAST, POSITIONS, present

OPERATOR = "GroupQueryAttention"
# The kernels take heads of such multiples, without and with rotary embedding.
_HEAD_MULTIPLE, _ROTARY_MULTIPLE, _LARGEST_HEAD = 8, 16, 256


class NoMatch(Exception):
    """Why the attention stays as it is."""


@dataclass(frozen=True)
class Fused:
    model: ir.Model
    merged: dict[str, list[str]]
    # Where the row of each new token is.
    places: ir.Value
    static: bool


@cache
def operator_inputs(operator: str = OPERATOR) -> list[str]:
    """Return the inputs of one of ONNX Runtime's own operators, or none if this version lacks it."""
    schemas = (each for each in state.get_all_operator_schema() if (each.domain, each.name) == (DOMAIN, operator))
    return next(([each.name for each in schema.inputs] for schema in schemas), [])


def _heads(value: ir.Value) -> tuple[int, int]:
    """Return the count and the size of the heads of `[batch, heads, tokens, size]`, or zeros if they are not known."""
    count, size = tuple(value.shape or ())[1::2] if len(value.shape or ()) == 4 else (0, 0)
    return (count, size) if isinstance(count, int) and isinstance(size, int) else (0, 0)


def _cache_of(extension: ir.Node) -> ir.Value:
    past = skip_casts(extension.inputs[0])
    assert past is not None
    return past


def _match_all(model: ir.Model, dtype: ir.DataType) -> list[Attention]:
    if "query_seqlens" not in operator_inputs():
        raise NoMatch("this ONNX Runtime's fused attention takes no padded batches")
    layers = list(filter(None, (Attention.match(node) for node in model.graph if node.op_type == "Softmax")))
    matched = [_cache_of(node) for layer in layers for node in (layer.keys, layer.values)]
    if sorted(map(name_of, matched)) != sorted(n for n in map(name_of, model.graph.inputs) if n.startswith(PAST)):
        raise NoMatch("its attention is not of the usual form")
    if any(node.outputs[0].dtype != dtype for layer in layers for node in (layer.scoring, layer.mixing)):
        raise NoMatch(f"this device fuses attention only in {dtype.numpy().name}")
    (groups, size), *others = set(map(_heads, matched))
    if (
        others
        or not all((groups, size, *(_heads(a.query)[0] for a in layers)))
        or size % _HEAD_MULTIPLE
        or size > _LARGEST_HEAD
    ):
        raise NoMatch("the kernel does not take heads of its sizes")
    return layers


class _Fuser:
    def __init__(self, model: ir.Model, context: int, dtype: ir.DataType, *, joins_projections: bool) -> None:
        self._layers, self._dtype, self._joins_projections = _match_all(model, dtype), dtype, joins_projections
        self._model, self._inputs = model, {name_of(value): value for value in model.graph.inputs}
        self._outputs = {name_of(value): value for value in model.graph.outputs}
        # After an encoder, a decoder's own tokens have no padding, and the mask is the encoder's.
        self._padded = DECODER_IDS not in self._inputs
        if self._padded and MASK not in self._inputs:
            raise NoMatch("it takes no mask")
        self._groups, self._size = _heads(_cache_of(self._layers[0].keys))
        prober = Prober(model.clone(), context)
        biases = {bias for layer in self._layers for bias in layer.biases}
        self._windows = {bias: prober.causal_window(bias, padded=self._padded) for bias in biases}
        self._editor, self._probe_tables = Editor(model), prober.rotary_tables
        self._tables: dict[tuple[ir.Value, ir.Value], list[ir.Value]] = {}
        self.merged: dict[str, list[str]] = {}
        tokens = self._inputs[IDS if self._padded else DECODER_IDS]
        if not self._padded:
            model.graph.inputs.append(
                ir.val(DECODER_MASK, ir.DataType.INT64, ir.Shape([next(iter(tokens.shape or "?")), "total"]))
            )
        self._mask = self._inputs[MASK] if self._padded else model.graph.inputs[-1]
        self._old_nodes = list(model.graph)
        given = [tokens, *filter(None, [self._inputs.get(POSITIONS)])]
        self.lengths = move_padding_last(self._editor, self._mask, given)
        self._positions = self.lengths.moved.get(POSITIONS)

    def _rotary_tables(self, cos: ir.Value, sin: ir.Value) -> list[ir.Value]:
        # Each layer gives them their axis of heads anew.
        spread = [producer_of(value, "Unsqueeze") for value in (cos, sin)]
        key = data_input(spread[0]) if spread[0] else cos, data_input(spread[1]) if spread[1] else sin
        if key not in self._tables:
            tables = self._probe_tables(cos, sin) or []
            self._tables[key] = [self._editor.constant("rotary", own.astype(self._dtype.numpy())) for own in tables]
        return self._tables[key]

    def _by_token(self, heads: ir.Value, add: Nodes) -> ir.Value:
        """Return `[batch, heads, tokens, size]` as `[batch, tokens, heads * size]`."""
        if heads.dtype != self._dtype:
            heads = add("Cast", heads, dtype=self._dtype, to=self._dtype)
        apart = before_transpose(heads, HEADS_FIRST) or add("Transpose", heads, dtype=self._dtype, perm=HEADS_FIRST)
        split = producer_of(apart, "Reshape")
        if split and tuple(data_input(split).shape or ())[2:] == (prod(_heads(heads)),):
            return data_input(split)
        return add("Reshape", apart, [0, 0, -1], dtype=self._dtype)

    def _projections(self, layer: Attention, add: Nodes) -> dict[str, ir.Value]:
        """Return the operator's inputs for the new tokens, with the tables if it can rotate them itself."""
        heads, found = [layer.query, data_input(layer.keys, 1), data_input(layer.values, 1)], {}
        query, key = (before_rotation(value, self._size) for value in heads[:2])
        rotates = query and key and query[1:] == key[1:] and not self._size % _ROTARY_MULTIPLE
        if query and key and rotates and self._positions and (tables := self._rotary_tables(*query[1:])):
            heads[:2] = query[0], key[0]
            found = {"cos_cache": tables[0], "sin_cache": tables[1], "position_ids": self._positions}
        parts = [self._by_token(value, add) for value in heads]
        if self._joins_projections and (joined := join_products(parts, add, self.merged)):
            return found | {"query": joined}
        return found | dict(zip(("query", "key", "value"), parts, strict=True))

    def _replace_result(self, result: ir.Value, mixed: ir.Value, heads: int, add: Nodes) -> None:
        """The operator gives a token's heads side by side, which is what the graph usually makes of them next."""
        if result.dtype != self._dtype:
            mixed = add("Cast", mixed, dtype=result.dtype, to=result.dtype)
        mixed.shape = result.shape and ir.Shape([*result.shape[:2], heads * self._size])
        for node in result.consumers():
            if node.op_type == "Reshape" and mixed.shape and node.outputs[0].shape == mixed.shape:
                node.outputs[0].replace_all_uses_with(mixed)
        apart = add("Reshape", mixed, [0, 0, heads, self._size], dtype=result.dtype)
        apart.shape = result.shape
        result.replace_all_uses_with(apart)

    def fuse(self, layer: Attention) -> None:
        name = name_of(layer.scoring)
        add, given = Nodes(self._editor, name), {}
        windows = [window for bias in layer.biases if (window := self._windows[bias]) is not None]
        others = [bias for bias in layer.biases if self._windows[bias] is None]
        if len(windows) != 1 or (others and self._padded) or any(map(read_inputs, others)):
            raise NoMatch("its mask is not a plain causal one")
        if others:
            bias = reduce(lambda a, b: add("Add", a, b, dtype=a.dtype), others)
            given["attention_bias"] = add("Cast", bias, dtype=self._dtype, to=self._dtype)
        pasts = [_cache_of(layer.keys), _cache_of(layer.values)]
        given |= self._projections(layer, add) | {"past_key": pasts[0], "past_value": pasts[1]}
        lengths = self.lengths
        given |= {"seqlens_k": lengths.last, "total_sequence_length": lengths.total, "query_seqlens": lengths.new}
        heads, _ = _heads(layer.query)
        attributes: dict[str, Any] = {"num_heads": heads, "kv_num_heads": self._groups, "scale": layer.scale}
        attributes |= {"do_rotary": int("cos_cache" in given), "local_window_size": windows[0]}
        outputs = [ir.val(self._editor.fresh(f"{name}/{part}"), self._dtype) for part in ("mixed", "keys", "values")]
        inputs, label = list(map(given.get, operator_inputs())), self._editor.fresh(f"{name}/{OPERATOR}")
        self._model.graph.append(ir.node(OPERATOR, inputs, attributes, domain=DOMAIN, outputs=outputs, name=label))
        self.merged[label] = [name, name_of(layer.mixing)]
        self._replace_result(layer.result, outputs[0], heads, add)
        for past, extended in zip(pasts, outputs[1:], strict=True):
            past.dtype = self._dtype
            self._editor.detach_output(self._outputs[present(name_of(past))], extended)
            extended.shape = past.shape and ir.Shape([past.shape[0], self._groups, "held", self._size])

    def _replace_past_lengths(self, nodes: list[ir.Node]) -> bool:
        """Have what reads the cache's length, which is now its buffer's, read the mask's. Return whether any does."""
        add, found = Nodes(self._editor, "past"), False
        for node in (node for node in nodes if node.op_type == "Shape"):
            past, axes = data_input(node), range(4)[attribute(node, "start", 0) : attribute(node, "end", 4)]
            if name_of(past).startswith(PAST) and past.is_graph_input() and 2 in axes:
                sizes = [self.lengths.past if a == 2 else add("Shape", past, start=a, end=a + 1) for a in axes]
                node.outputs[0].replace_all_uses_with(add("Concat", *sizes, axis=0))
                found = True
        return found

    def finish(self) -> Fused:
        for layer in self._layers:
            self.fuse(layer)
        self._model.opset_imports[DOMAIN] = 1
        # Nothing reads these yet, and they must outlast the nodes that were replaced.
        self._model.graph.outputs.extend([self.lengths.places, self.lengths.past])
        tidy(self._model)
        for _ in range(2):
            self._model.graph.outputs.pop()
        live = [node for node in self._old_nodes if node.graph]
        reads = [(node.op_type, value) for node in live for value in node.inputs if value and value.is_graph_input()]
        if any(name_of(value).startswith(PAST) and op_type != "Shape" for op_type, value in reads):
            raise NoMatch("more than its attention reads its cache")
        by_length = self._replace_past_lengths(live)
        # Padding would then count as tokens.
        if self._padded and (by_length or any(value is self._mask for _, value in reads)):
            raise NoMatch("it finds a token's position from the mask or the cache")
        return Fused(self._model, self.merged, self.lengths.places, static=self._padded)


def fuse(model: ir.Model, context: int, dtype: ir.DataType, *, joins_projections: bool) -> Fused:
    """Fuse in place, with the cache in `dtype`. Raises NoMatch, after which `model` is of no use."""
    try:
        return _Fuser(model, context, dtype, joins_projections=joins_projections).finish()
    except REFUSALS as error:
        raise NoMatch("its mask or its angles cannot be computed for its whole context") from error


def read_joined(model: ir.Model) -> ir.Model:
    """Where one product gives queries, keys and values, let attention read it unsplit, in place. Returns `model`."""
    for node in (node for node in model.graph if node.op_type == OPERATOR):
        if (split := producer_of(node.inputs[0], "Split")) and tuple(split.outputs) == tuple(node.inputs[:3]):
            for index, value in enumerate((split.inputs[0], None, None)):
                node.replace_input_with(index, value)
    return tidy(model)
