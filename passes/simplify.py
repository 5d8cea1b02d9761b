"""`simplify`: onnxsim and a few exact rewrites, checked on seeded inputs to compute the same outputs."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from optimizer.api import MODEL, Context, Names, Options, Pass
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.description import describe_model

if TYPE_CHECKING:
    import onnx_ir as ir

# The first wraps every MatMul in two Reshapes, and the second joins weights that need scales of their own.
# The rest make fused operators that `fp16` and `int8` cannot see into, and that only ONNX Runtime loads.
_HARMFUL = ("fuse_matmul_add_bias_into_gemm_batched", "fuse_qkv", "fuse_attention", "fuse_gqa", "fuse_rope")
# Folding must not blow a mask or a table up into a large constant.
_LARGEST_FOLD = "64MB"
# onnxsim holds about six copies of what it is given. Past this size, it gets only the weights that it may fold.
_WHOLE_BYTES = 2**29
_LAYERS = ("MatMul", "Gemm", "Gather", "Conv")


class SimplifyOptions(Options):
    skip: Names = ()
    """onnxsim optimisers to leave out."""
    tolerance: float = Field(1e-3, gt=0)
    """The relative error allowed. Past it the model goes on unsimplified, with a warning."""


def _is_final(weight: ir.Value) -> bool:
    """Whether only layers read `weight`, with no normalisation to fold into it."""
    return not weight.is_graph_output() and all(
        node.op_type in _LAYERS and all(after.op_type != "BatchNormalization" for after in node.successors())
        for node in weight.consumers()
    )


def _run_onnxsim(model: ir.Model, options: SimplifyOptions) -> ir.Model:
    """Return a copy of `model` after onnxsim."""
    import onnxsim

    from calibration.graphs import graph, precision

    def simplify(proto: Any) -> Any:
        return onnxsim.simplify(
            proto,
            skipped_optimizers=[*_HARMFUL, *options.skip],
            # It would fold integer weights and their DequantizeLinear back into floats.
            skip_constant_folding=precision.is_quantized(model),
            tensor_size_threshold=_LARGEST_FOLD,
            certify=False,
        )[0]

    sizes = graph.weight_sizes(model)
    large = [name for name, size in sizes.items() if size > 1024] if sum(sizes.values()) > _WHOLE_BYTES else []
    held = {name for name in large if _is_final(model.graph.initializers[name])}
    return graph.without_weights(model, sorted(held), simplify)


def _try_to_simplify(options: SimplifyOptions, context: Context, folder: Path) -> str | None:
    """Give the simplified model, or return why not."""
    from calibration.graphs import embedding_tables, graph
    from calibration.graphs.session import Session
    from calibration.rewrites import fusable
    from optimizer.core.tensors import trials

    source, original = context.inputs["model"], context.load_model()
    check = trials.find(source.folder / MODEL, source.inputs, source.model.example)
    if check is None:
        return "ONNX Runtime cannot run it on seeded inputs, so the result could not be checked"
    feed, expected = check
    try:
        model = embedding_tables.tie(fusable.rewrite(graph.normalize(_run_onnxsim(original, options))))
        model.metadata_props.clear()
        model.metadata_props.update(original.metadata_props)
        for value, before in zip(model.graph.outputs, original.graph.outputs, strict=True):
            value.shape = value.shape if before.shape is None else before.shape
        graph.save(model, folder / MODEL)
        error = distance(expected, Session(folder / MODEL, packed=False).run(feed))
    except Exception as raised:
        return f"onnxsim failed on it ({str(raised).strip()[:200]})"
    domains = {node.domain for node in original.graph.all_nodes()} | {""}
    if foreign := sorted({node.op_type for node in model.graph.all_nodes() if node.domain not in domains}):
        return f"onnxsim made {', '.join(foreign)}, which not every runtime has. `skip` the optimiser that does"
    if error > options.tolerance:
        return f"simplifying changed its outputs by a relative error of {error:.3g}"
    if describe_model(model)["inputs"] != describe_model(original)["inputs"]:
        return "simplifying changed its inputs"
    context.give_model(model)
    nodes_before, nodes = original.graph.num_nodes(), model.graph.num_nodes()
    context.notes |= {"nodes_before": nodes_before, "nodes": nodes, "relative_error": error}
    return None


def run(options: SimplifyOptions, context: Context) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if context.inputs["model"].model.opaque:
            context.unchanged["model"] = "model"
        elif obstacle := _try_to_simplify(options, context, Path(folder)):
            context.warnings.append(f"the model goes on unsimplified: {obstacle}")
            context.unchanged["model"] = "model"
    context.give_fp32()


PASS = Pass(
    SimplifyOptions, run, takes=("model", "fp32"), gives=("model", "fp32"), tools=("onnxsim", "onnx", "onnx-ir")
)
