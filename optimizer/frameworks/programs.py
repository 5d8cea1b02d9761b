"""A module as a `torch.export` program, for targets that compile PyTorch and not ONNX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.utils import _pytree

from optimizer.core.tensors.feeds import format_shapes
from optimizer.runtime import Feed, InputError

_DOMAIN = "org.pytorch"


def trace_program(module: Any, arguments: tuple[Any, ...], dynamic_shapes: Any) -> Any:
    try:
        return torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        cause = str(error).strip().split("\n")[0]
        raise InputError(f"`torch.export` cannot trace the model: {cause}\n  Branch with `torch.cond`.") from error


def tensor_leaves(tree: Any) -> list[Any]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def io_tensors(program: Any) -> tuple[list[Any], list[Any]]:
    """Return the program's fake input and output tensors, whose dynamic sizes are symbols."""
    values, signature = {node.name: node.meta.get("val") for node in program.graph.nodes}, program.graph_signature
    inputs, outputs = ([values.get(name) for name in side] for side in (signature.user_inputs, signature.user_outputs))
    return [v for v in inputs if isinstance(v, torch.Tensor)], [v for v in outputs if isinstance(v, torch.Tensor)]


def placeholder_model(
    program: Any, inputs: Sequence[str], outputs: Sequence[str], axes: Mapping[str, Mapping[int, str]]
) -> ir.Model:
    """Return an ONNX model of one node, which has the program's inputs and outputs under these names."""
    taken, given = io_tensors(program)
    labels = {str(t.shape[a]): axis for n, t in zip(inputs, taken, strict=True) for a, axis in axes.get(n, {}).items()}

    def value(name: str, tensor: Any) -> ir.Value:
        dtype = ir.DataType.from_numpy(torch.empty(0, dtype=tensor.dtype).numpy().dtype)
        sizes = map(str, tensor.shape)
        return ir.val(name, dtype, [int(size) if size.isdecimal() else labels.get(size, size) for size in sizes])

    sources, results = list(map(value, inputs, taken)), list(map(value, outputs, given))
    node = ir.node("Program", sources, domain=_DOMAIN, outputs=results, name="program")
    graph = ir.Graph(sources, results, nodes=[node], opset_imports={"": 18, _DOMAIN: 1}, name="program")
    return ir.Model(graph, ir_version=10)


def as_function(program: Any) -> Callable[..., list[Any]]:
    """Return the program as a function from tensors to tensors, however its example inputs are nested."""
    module = program.module()

    def call(*tensors: Any) -> list[Any]:
        given = iter(tensors)
        arguments, keywords = _pytree.tree_map_only(torch.Tensor, lambda _: next(given), program.example_inputs)
        return tensor_leaves(module(*arguments, **keywords))

    return call


class ProgramSession:
    """Runs a saved program in PyTorch, as `calibration.graphs.session.Session` runs a graph."""

    def __init__(self, path: Path, inputs: list[str], outputs: list[str]) -> None:
        self._call, self.inputs, self.outputs = as_function(torch.export.load(path)), inputs, outputs

    def run(self, feed: Feed) -> Feed:
        try:
            with torch.no_grad():
                results = self._call(*(torch.tensor(feed[name]) for name in self.inputs))
        except (RuntimeError, AssertionError, IndexError) as error:
            shapes = format_shapes(feed)
            raise InputError(f"the traced model fails on {shapes}. Check the data and the profiles. {error}") from error
        return {name: tensor.numpy() for name, tensor in zip(self.outputs, results, strict=True)}
