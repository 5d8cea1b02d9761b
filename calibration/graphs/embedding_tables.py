"""Embedding tables, and the last layers of language models, which multiply by the same weights."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir._core import Usage

from calibration.graphs.graph import Array, Editor, attribute, constant, name_of, tidy


@dataclass(frozen=True)
class EmbeddingTable:
    """An embedding matrix of shape (rows, width), with the nodes that read it."""

    value: ir.Value
    lookups: list[ir.Node]
    # MatMuls by its transpose.
    heads: list[ir.Node]

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def weights(self) -> Array:
        found = constant(self.value)
        assert found is not None
        return found


def is_lookup(use: Usage) -> bool:
    return use.node.op_type == "Gather" and use.idx == 0 and attribute(use.node, "axis", 0) == 0


def _heads(use: Usage) -> list[ir.Node]:
    if use.node.op_type != "Transpose" or use.node.outputs[0].is_graph_output():
        return []
    readers = use.node.outputs[0].uses()
    return [node for node, _ in readers] if all(n.op_type == "MatMul" and index == 1 for n, index in readers) else []


def find_tables(model: ir.Model) -> list[EmbeddingTable]:
    """Return the FP32 matrices that are read only by lookups, and by MatMuls with their transpose."""
    tables = []
    for value in model.graph.initializers.values():
        lookups = [use.node for use in value.uses() if is_lookup(use)]
        matrix = value.dtype == ir.DataType.FLOAT and len(value.shape or ()) == 2 and not value.is_graph_output()
        if matrix and lookups and all(is_lookup(use) or _heads(use) for use in value.uses()):
            tables.append(EmbeddingTable(value, lookups, [head for use in value.uses() for head in _heads(use)]))
    return tables


def tie(model: ir.Model) -> ir.Model:
    """Where a MatMul has a transposed copy of a table, have it read the table, in place. Returns `model`."""
    editor = Editor(model)
    for table in find_tables(model):
        weights = table.weights
        for node in [node for node in model.graph if node.op_type == "MatMul"]:
            copy = constant(node.inputs[1])
            if copy is not None and copy.shape[::-1] == weights.shape and np.array_equal(copy.T, weights):
                node.replace_input_with(1, editor.add("Transpose", [table.value], f"{table.name}/tied", perm=[1, 0]))
    return tidy(model)
