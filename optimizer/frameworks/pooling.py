"""Adds a sentence-embedding head to an encoder: one vector a text, in place of one a token."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.session import Session
from optimizer.core.system import tools
from optimizer.frameworks import Exported, SourceRunner
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.sentence_transformers import ACTIVATIONS, Layer, SentenceHead
from optimizer.runtime import Array, Feed, InputError
from optimizer.runtime.generation import MASK
from optimizer.runtime.preprocess.text import POOLING_MASK

OUTPUT = "embedding"
_TOKENS = "tokens"
_OPSET = 18


def _weights(model: ModelFiles, layer: Layer) -> dict[str, Array]:
    if path := model.file(f"{layer.folder}/model.safetensors"):
        tools.require(["safetensors"], f"the module {layer.folder}")
        import ml_dtypes  # noqa: F401  It gives NumPy bfloat16.
        from safetensors.numpy import load_file

        return {name: array.astype(np.float32) for name, array in load_file(path).items()}
    if (path := model.file(f"{layer.folder}/pytorch_model.bin")) is None:
        raise InputError(f"the module {layer.folder} of {model.reference} has no weights. Copy the model again.")
    tools.require(["torch"], f"{layer.folder}/pytorch_model.bin")
    import torch

    return {name: tensor.float().numpy() for name, tensor in torch.load(path, "cpu", weights_only=True).items()}


class _HeadWriter:
    def __init__(self, model: ir.Model, files: ModelFiles) -> None:
        self._editor, self._files = graph.Editor(model), files

    def op(self, op_type: str, *operands: Any, dtype: ir.DataType = ir.DataType.FLOAT, **attributes: Any) -> ir.Value:
        """Add a node. An operand that is a float or an array is a constant, and a list is one of axes."""
        constants = (np.float32(each) if isinstance(each, float) else each for each in operands)
        values = [v if isinstance(v, ir.Value) else self._editor.constant("pooling/constant", v) for v in constants]
        return self._editor.add(op_type, values, f"pooling/{op_type.lower()}", dtype, **attributes)

    def pool(self, mode: str, tokens: ir.Value, real: ir.Value, pooled: ir.Value) -> ir.Value:
        """`real` and `pooled` are masks of `[batch, tokens, 1]`."""
        if mode in ("cls", "lasttoken"):
            last = int(mode == "lasttoken")
            place = self.op("ArgMax", pooled, axis=1, keepdims=0, select_last_index=last, dtype=ir.DataType.INT64)
            return self.op("GatherND", tokens, place, batch_dims=1)
        if mode == "max":
            hidden = self.op("Mul", self.op("Sub", pooled, 1.0), 6e4)
            return self.op("ReduceMax", self.op("Add", self.op("Mul", tokens, pooled), hidden), [1], keepdims=0)
        if mode == "weightedmean":
            pooled = self.op("Mul", pooled, self.op("CumSum", real, np.int64(1)))
        count = self.op("Max", self.op("ReduceSum", pooled, [1], keepdims=0), 1e-4)
        total = self.op("ReduceSum", self.op("Mul", tokens, pooled), [1], keepdims=0)
        return self.op("Div", total, self.op("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)

    def _dense(self, vector: ir.Value, layer: Layer, weights: Mapping[str, Array]) -> ir.Value:
        result = self.op("MatMul", vector, weights["linear.weight"].T)
        if "linear.bias" in weights:
            result = self.op("Add", result, weights["linear.bias"])
        if layer.activation == "GELU":
            gate = self.op("Add", self.op("Erf", self.op("Div", result, 2**0.5)), 1.0)
            result = self.op("Mul", self.op("Mul", result, gate), 0.5)
        else:
            result = self.op(ACTIVATIONS[layer.activation], result)
        if "residual.weight" in weights:
            vector = self.op("MatMul", vector, weights["residual.weight"].T)
        return self.op("Add", result, vector) if layer.residual else result

    def write(self, head: SentenceHead, tokens: ir.Value, masks: Mapping[str, ir.Value]) -> ir.Value:
        wide = {n: self.op("Unsqueeze", self.op("Cast", v, to=ir.DataType.FLOAT), [-1]) for n, v in masks.items()}
        parts = [self.pool(mode, tokens, wide[MASK], wide.get(POOLING_MASK, wide[MASK])) for mode in head.modes]
        vector = parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=1)
        assert tokens.shape is not None
        width = tokens.shape[2] * len(parts) if isinstance(tokens.shape[2], int) else None
        for layer in head.layers:
            if layer.kind == "Normalize":
                vector = self.op("Div", vector, self.op("Max", self.op("ReduceL2", vector, [-1]), 1e-7))
            elif (weights := _weights(self._files, layer)) and layer.kind == "Dense":
                vector, width = self._dense(vector, layer, weights), len(weights["linear.weight"])
            else:
                vector = self.op("LayerNormalization", vector, weights["norm.weight"], weights["norm.bias"])
        if head.width:
            vector, width = self.op("Slice", vector, [0], [head.width], [1]), width and min(width, head.width)
        vector.name, vector.shape = OUTPUT, ir.Shape([tokens.shape[0], width])
        return vector


def _head_runner(head: SentenceHead, files: ModelFiles) -> Any:
    """Return a function from a feed and an encoder's tokens to the embedding. The library judges the head itself."""
    tokens = ir.val(_TOKENS, ir.DataType.FLOAT, ["batch", "sequence", "width"])
    names = [MASK, POOLING_MASK] if head.skips_prompt else [MASK]
    masks = {name: ir.val(name, ir.DataType.INT64, ["batch", "sequence"]) for name in names}
    model = ir.Model(
        ir.Graph([tokens, *masks.values()], [], nodes=[], opset_imports={"": _OPSET}, name="head"), ir_version=10
    )
    model.graph.outputs.append(_HeadWriter(model, files).write(head, tokens, masks))
    session = Session(model)
    return lambda feed, found: session.run({n: feed[n].astype(np.int64) for n in masks} | {_TOKENS: found})


def pooled_runner(source: SourceRunner, head: SentenceHead, files: ModelFiles) -> SourceRunner:
    """Return `source` followed by the head that `add_pooling` gives its export."""
    pool = _head_runner(head, files)
    return lambda feed: [pool(feed, source(feed)[0])[OUTPUT]]


def add_pooling(exported: Exported, head: SentenceHead, files: ModelFiles) -> Exported:
    """Return `exported` with the head as its only output, and checks to match. Its model may be changed in place."""
    model = graph.raise_opset(graph.normalize(exported.model), _OPSET)
    tokens = model.graph.outputs[0]
    mask = next((value for value in model.graph.inputs if value.name == MASK), None)
    if mask is None or tokens.shape is None or len(tokens.shape) != 3:
        raise InputError(f"`pooling` needs an `{MASK}` input, and a first output with a vector for each token.")
    masks = {MASK: mask}
    if head.skips_prompt:
        masks[POOLING_MASK] = ir.val(POOLING_MASK, mask.dtype, mask.shape)
        model.graph.inputs.append(masks[POOLING_MASK])
    vector = _HeadWriter(model, files).write(head, tokens, masks)
    model.graph.outputs.clear()
    model.graph.outputs.append(vector)
    pool, checks = _head_runner(head, files), list[tuple[Feed, Feed]]()
    for feed, wanted in exported.checks:
        whole = feed | dict.fromkeys(masks, feed[MASK])
        checks.append((whole, pool(whole, wanted[graph.name_of(tokens)])))
    return replace(exported, model=model, checks=checks, notes=exported.notes | {"pooling": "+".join(head.modes)})
