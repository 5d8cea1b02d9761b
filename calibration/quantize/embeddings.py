"""Stores large embedding tables in 8 bits, once for the lookups and for a last layer that is tied to them."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from calibration.graphs.embedding_tables import EmbeddingTable, find_tables
from calibration.graphs.graph import Array, Editor, data_input, name_of, weight_sizes
from calibration.precisions import FP16, FP32, INT8
from calibration.quantize.scales import round_scale
from calibration.quantize.schemes import Scheme
from calibration.statistics import RequiredStats, Statistics

# A table is worth it from this many bytes, and this share of the model's.
_MIN_BYTES, _MIN_SHARE = 2**18, 0.05
# A head keeps up to so many of its inputs in float: those with this many times the median's power, if they have most.
_MAX_OUTLIERS, _OUTLIER_FACTOR = 16, 25


def needs(model: ir.Model) -> RequiredStats:
    heads = [head for table in find_tables(model) for head in table.heads]
    return RequiredStats(histograms={name_of(head.inputs[0]): -1 for head in heads})


def large_tables(model: ir.Model, excluded: Collection[str]) -> list[EmbeddingTable]:
    """Return the tables that are large enough to quantise, and that no node named in `excluded` reads."""
    least = max(_MIN_BYTES, _MIN_SHARE * sum(weight_sizes(model).values()))
    large = (table for table in find_tables(model) if table.weights.nbytes >= least)
    return [table for table in large if not any(node.name in excluded for node in table.lookups + table.heads)]


def _outliers(head: ir.Node, statistics: Statistics) -> Array:
    channels = statistics.channels.get(name_of(head.inputs[0]))
    power = channels.mean_squares() if channels else np.ones(1)
    strongest = np.argsort(-power, kind="stable")[:_MAX_OUTLIERS]
    found = np.sort(strongest[power[strongest] > _OUTLIER_FACTOR * np.median(power)])
    return found if 2 * power[found].sum() > power.sum() else found[:0]


def _split_off_outliers(editor: Editor, head: ir.Node, weights: Array, columns: Array, *, narrow: bool) -> None:
    """Multiply these inputs in float. They would magnify the table's rounding, and leave the others few levels.

    If `narrow`, their weights are stored in FP16.
    """
    source, result, name = data_input(head), head.outputs[0], f"{head.name}/outliers"
    others = np.ones(weights.shape[1], np.float32)
    others[columns] = 0
    head.replace_input_with(0, editor.add("Mul", [source, editor.constant(f"{name}/mask", others)], f"{name}/without"))
    few = editor.add("Gather", [source, editor.constant(f"{name}/columns", columns)], f"{name}/inputs", axis=-1)
    own = weights[:, columns].T.astype(np.float32)
    if narrow:
        stored = editor.compact_constant(f"{name}/weight", own.astype(np.float16).astype(np.float32))
    else:
        stored = editor.constant(f"{name}/weight", own)
    exact = editor.add("MatMul", [few, stored], name)
    editor.redirect_uses(result, editor.add("Add", [result, exact], f"{name}/joined"))


def quantize(model: ir.Model, names: Collection[str], statistics: Statistics, scheme: Scheme) -> None:
    """Quantise the named tables in place, with a scale for each row. `tidy` must follow."""
    editor = Editor(model)
    for table in (table for table in find_tables(model) if table.name in names):
        weights = table.weights
        scales = round_scale(np.maximum(weights.max(axis=1), -weights.min(axis=1)) / INT8.largest, FP16)
        integers = editor.constant(f"{table.name}/quantized", np.rint(weights / scales[:, None]).astype(np.int8))
        inputs = [integers, editor.constant(f"{table.name}/scale", scales)]
        table.value.replace_all_uses_with(editor.add("DequantizeLinear", inputs, f"{table.name}/table", axis=0))
        for head in table.heads:
            if len(columns := _outliers(head, statistics)):
                _split_off_outliers(editor, head, weights, columns, narrow=scheme.float_format == FP32)
