"""`export.inputs` for a model that states its own input shapes: other sizes, or a batch that varies."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from calibration.graphs.session import Session
from optimizer.core.tensors import feeds
from optimizer.core.tensors.comparison import distance
from optimizer.frameworks import Exported, InputSpec
from optimizer.frameworks.onnx_file import input_tensors
from optimizer.runtime import Feed, InputError, Tensor, suggest
from optimizer.runtime.batching import run_batched
from optimizer.runtime.tensors import spell

_RESIZE_SIZES = 3


def _apply_spec(own: Tensor, spec: InputSpec) -> Tensor:
    if own.shape is not None and len(own.shape) != len(spec.shape):
        raise InputError(f"export.inputs: {spell(spec.shape)} has another number of axes than the model's {own}.")
    if "dtype" in spec.model_fields_set and spec.dtype != own.dtype:
        raise InputError(f"export.inputs: the type of the model's input {own} cannot be changed. Remove `dtype`.")
    return replace(own, shape=spec.shape)


def _free_batch(editor: graph.Editor, node: ir.Node, batch: int) -> None:
    sizes = graph.constant(node.inputs[1])
    if sizes is None or not len(sizes) or sizes[0] <= 0 or sizes[0] % batch:
        return
    if -1 not in sizes or sizes[0] == batch:
        editor.set_input(node, 1, np.array([0 if -1 in sizes else -1, *sizes[1:]]), f"{node.name}/shape")
        node.attributes.pop("allowzero", None)


def _resize_by_factors(editor: graph.Editor, node: ir.Node) -> None:
    sizes, shape = graph.constant(graph.operand(node, _RESIZE_SIZES)), graph.data_input(node).shape
    if sizes is None or shape is None or not shape.is_static() or len(sizes) != len(shape):
        return
    if not (sizes % shape.numpy()).any():
        editor.set_input(node, 2, (sizes / shape.numpy()).astype(np.float32), f"{node.name}/scales")
        node.resize_inputs(_RESIZE_SIZES)


def _pool_globally(node: ir.Node) -> None:
    """Rewrite a pooling over the whole map, which is how an adaptive one is exported, as a global pooling."""
    sides = list(graph.data_input(node).shape or ())[2:]
    if list(graph.attribute(node, "kernel_shape")) == sides and not any(graph.attribute(node, "pads", ())):
        graph.set_operator(node, "GlobalAveragePool", inputs=1)


def _free_constants(model: ir.Model, batch: int | None) -> None:
    """Take the old sizes out of the constants that exporters write them into, in place. `batch` is the old one."""
    editor = graph.Editor(model)
    for node in [node for node in model.graph if node.inputs and not graph.is_constant(node.inputs[0])]:
        if node.op_type == "Reshape" and batch:
            _free_batch(editor, node, batch)
        elif node.op_type == "Resize":
            _resize_by_factors(editor, node)
        elif node.op_type == "AveragePool":
            _pool_globally(node)


def _set_input_shapes(model: ir.Model, inputs: list[Tensor], batch: int | None) -> ir.Model:
    model = graph.normalize(model.clone())
    _free_constants(model, batch)
    for value, tensor in zip(model.graph.inputs, inputs, strict=True):
        value.shape = None if tensor.shape is None else ir.Shape([None if n == "?" else n for n in tensor.shape])
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        ranked = value.is_graph_output() and value.shape is not None
        value.shape = ir.Shape([None] * len(value.shape or ())) if ranked else None
    return graph.normalize(model)


def _check_reshaped(
    old: ir.Model, new: ir.Model, inputs: list[Tensor], specs: Mapping[str, InputSpec], *, batched: bool
) -> Feed:
    """Return inputs that `new` takes. If its batch is new, it must treat samples as `old` does, each by itself."""
    own = input_tensors(old)
    shapes = feeds.fill_shapes(inputs, 3, 64)
    for before, after in zip(own, inputs, strict=True):
        # A size that was fixed is one that the model is known to take.
        for axis, (was, now) in enumerate(zip(before.shape or (), after.shape or (), strict=False)):
            if axis and isinstance(was, int) and isinstance(now, str):
                shapes[after.name][axis] = was
    shapes |= {name: list(spec.example) for name, spec in specs.items() if spec.example}
    feed = feeds.random_feed(inputs, shapes, np.random.default_rng(0))
    way_out = "It was exported with its sizes as constants, so export it again from its framework"
    try:
        outputs = Session(new).run(feed)
        if batched:
            both = zip(own, inputs, strict=True)
            resized = [replace(a, shape=(*(a.shape or ())[:1], *(b.shape or ())[1:])) for a, b in both]
            wanted = run_batched(Session(_set_input_shapes(old, resized, None)).run, feed, resized)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        listed = ", ".join(f"{name} {spell(shape)}" for name, shape in shapes.items())
        raise InputError(f"export.inputs: the model does not run on {listed} ({cause}).\n  {way_out}.") from error
    if batched and distance(wanted, outputs) > 1e-3:
        raise InputError(f"export.inputs: with another batch, the model mixes its samples up.\n  {way_out}.")
    return feed


def override(exported: Exported, specs: Mapping[str, InputSpec]) -> Exported:
    old = graph.normalize(exported.model)
    own = input_tensors(old)
    names = [tensor.name for tensor in own]
    if unknown := [name for name in specs if name not in names]:
        raise InputError(f"export.inputs: the model has no input `{unknown[0]}`. {suggest(unknown[0], names)}")
    inputs = [_apply_spec(tensor, specs[tensor.name]) if tensor.name in specs else tensor for tensor in own]
    firsts = ((a.shape[0], b.shape[0]) for a, b in zip(own, inputs, strict=True) if a.shape and b.shape)
    batch = next((was for was, now in firsts if isinstance(was, int) and was != now), None)
    model = _set_input_shapes(old, inputs, batch)
    feed = _check_reshaped(old, model, inputs, specs, batched=batch is not None)
    checks = [check for check in exported.checks if all(t.admits(check[0][t.name].shape) for t in inputs)]
    accepted = {name: list(array.shape) for name, array in feed.items()}
    return replace(exported, model=model, checks=checks, accepted=accepted)
