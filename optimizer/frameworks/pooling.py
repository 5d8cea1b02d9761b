"""Adds a sentence-embedding head to an encoder: one vector a text, in place of one a token."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from optimizer.frameworks import Exported, SourceRunner
from optimizer.runtime import Array, Feed, InputError

OUTPUT = "embedding"
_MASK = "attention_mask"


def _pool_in_numpy(feed: Feed, tokens: Array, method: str, normalize: bool) -> Feed:
    weights = feed[_MASK][..., None].astype(tokens.dtype)
    pooled = tokens[:, 0] if method == "cls" else (tokens * weights).sum(axis=1) / weights.sum(axis=1)
    return {OUTPUT: pooled / np.linalg.norm(pooled, axis=1, keepdims=True) if normalize else pooled}


def pooled_runner(source: SourceRunner, method: str, *, normalize: bool) -> SourceRunner:
    """Return `source` followed by the head that `add` gives its export, computed by NumPy."""
    return lambda feed: [_pool_in_numpy(feed, source(feed)[0], method, normalize)[OUTPUT]]


def add_pooling(exported: Exported, method: str, *, normalize: bool) -> Exported:
    """Return `exported` with the head as its only output, and checks to match. Its model may be changed in place."""
    model = graph.raise_opset(graph.normalize(exported.model), 18)
    tokens = model.graph.outputs[0]
    mask = next((v for v in model.graph.inputs if v.name == _MASK), None)
    if mask is None or tokens.shape is None or len(tokens.shape) != 3:
        raise InputError(f"`pooling` needs an `{_MASK}` input, and a first output with a vector for each token.")
    editor = graph.Editor(model)
    along, last = (editor.constant("pooling/axis", np.array([axis], np.int64)) for axis in (1, -1))
    if method == "cls":
        pooled = editor.add("Gather", [tokens, editor.constant("pooling/first", np.int64(0))], "pooling/cls", axis=1)
    else:
        wide = editor.add("Cast", [mask], "pooling/mask", to=ir.DataType.FLOAT)
        weights = editor.add("Unsqueeze", [wide, last], "pooling/weights")
        masked = editor.add("Mul", [tokens, weights], "pooling/masked")
        sums = [editor.add("ReduceSum", [value, along], "pooling/sum", keepdims=0) for value in (masked, weights)]
        pooled = editor.add("Div", sums, "pooling/mean")
    if normalize:
        pooled = editor.add("Div", [pooled, editor.add("ReduceL2", [pooled, last], "pooling/norm")], "pooling/unit")
    pooled.name = OUTPUT
    pooled.shape = ir.Shape([tokens.shape[0], tokens.shape[2]])
    model.graph.outputs.clear()
    model.graph.outputs.append(pooled)
    name = graph.name_of(tokens)
    checks = [(feed, _pool_in_numpy(feed, wanted[name], method, normalize)) for feed, wanted in exported.checks]
    return replace(exported, model=model, checks=checks, notes=exported.notes | {"pooling": method})
