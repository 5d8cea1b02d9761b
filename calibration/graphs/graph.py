"""Reading, writing and small edits of ONNX graphs, on onnx-ir.

Throughout this package, a function leaves its arguments as they are unless its docstring says "in place".
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common

from calibration import GraphError

Array = NDArray[Any]
Feed = dict[str, Array]

# Protocol Buffers stop at 2 GiB; the rest is room for the graph itself.
_SINGLE_FILE_LIMIT = 2**31 - 2**26
# Shape inference reads small constants, and cannot when they are external.
_INLINE_BYTES = 1024

MOVEMENT = frozenset(
    {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"}
    | {"Concat", "Gather", "GatherElements", "GatherND", "Trilu"}
)
# The size of their output depends on the values of their input.
DATA_DEPENDENT = frozenset({"NonMaxSuppression", "NonZero", "Compress", "Unique"})


def load(path: Path) -> ir.Model:
    return ir.load(path)


def inline(weights: Iterable[ir.Value]) -> None:
    """Load these weights in place, so that they are saved with the graph and not as a reference to their file."""
    for value in weights:
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = ir.tensor(value.const_value.numpy(), name=value.name)


def large_weights(model: ir.Model) -> Iterator[tuple[ir.Value, tuple[Any, ...]]]:
    """Yield each with a key that equal ones share."""
    for value in list(model.graph.initializers.values()):
        tensor = value.const_value
        if tensor is not None and tensor.nbytes > _INLINE_BYTES and not value.is_graph_output():
            yield value, (tensor.dtype, *tensor.shape, hashlib.sha256(tensor.tobytes()).digest())


def deduplicate(model: ir.Model) -> ir.Model:
    """Store large weights that are equal once, in place. Returns `model`."""
    first: dict[tuple[Any, ...], ir.Value] = {}
    for value, key in large_weights(model):
        if (kept := first.setdefault(key, value)) is not value:
            value.replace_all_uses_with(kept)
    return tidy(model)


def save(model: ir.Model, path: Path, *, single_file: bool = False) -> None:
    """Write `model`, with its weights beside it unless `single_file` is set and fits. May `inline` them in place."""
    weights = [v for graph in model.graphs() for v in graph.initializers.values() if v.const_value is not None]
    sizes = [v.const_value.nbytes for v in weights if v.const_value is not None]
    if max(sizes, default=0) <= _INLINE_BYTES or (single_file and sum(sizes) < _SINGLE_FILE_LIMIT):
        inline(weights)
        ir.save(model, path)
    else:
        inline(value for value, size in zip(weights, sizes, strict=True) if size <= _INLINE_BYTES)
        ir.save(model, path, external_data=path.name + ".data", size_threshold_bytes=_INLINE_BYTES)


def name_of(item: ir.Value | ir.Node | None) -> str:
    return (item.name or "") if item is not None else ""


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def data_input(node: ir.Node, index: int = 0) -> ir.Value:
    value = operand(node, index)
    if value is None:
        raise GraphError(f"node {node.name} ({node.op_type}) lacks input {index}")
    return value


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and ir.convenience.get_const_tensor(value) is not None


def constant(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_activation(value: ir.Value) -> bool:
    """Whether it is FP32 and computed at run time. A transposed constant is not: the runtime folds it."""
    source = value
    while node := producer_of(source, "Transpose"):
        source = data_input(node)
    return value.dtype == ir.DataType.FLOAT and not is_constant(source)


def activations(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and is_activation(value)]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def reduction_axes(node: ir.Node) -> Any:
    """Return the axes of a Reduce node, from its attribute or its constant input. None if it has neither."""
    return attribute(node, "axes") if operand(node, 1) is None else constant(node.inputs[1])


def set_operator(node: ir.Node, op_type: str, *, inputs: int) -> None:
    """Turn `node` into this operator in place, with no attributes and only its first `inputs` inputs."""
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(inputs)


def producer_of(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in op_types else None


def sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the only node that reads the contents of `value`, if it is of one of these types."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    if len(readers) == 1 and not value.is_graph_output() and readers[0].op_type in op_types:
        return readers[0]
    return None


def matches(node: ir.Node, patterns: Iterable[str]) -> bool:
    """Whether a pattern is the node's operator, its name, or a wildcard that fits its name."""
    return any(p in (node.op_type, node.name) or fnmatchcase(name_of(node), p) for p in patterns)


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def has_static_flow(model: ir.Model) -> bool:
    """Whether the inputs' shapes alone decide what runs, as a CUDA graph needs."""
    return not any(node.op_type in DATA_DEPENDENT | {"If", "Loop", "Scan"} for node in model.graph)


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH:
            yield attr.as_graph()
        elif attr.type == ir.AttributeType.GRAPHS:
            yield from attr.as_graphs()


class Editor:
    """Adds nodes and constants to a model in place, under unused names. `tidy` puts them in order afterwards."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken = {name_of(v) for g in model.graphs() for v in (*g.inputs, *g.initializers.values())}
        for node in model.graph.all_nodes():
            self._taken.update([name_of(node), *map(name_of, node.outputs)])
        self._counts: dict[str, int] = {}

    def fresh(self, name: str) -> str:
        candidate, count = name, self._counts.get(name, 1)
        while candidate in self._taken:
            count += 1
            candidate = f"{name}_{count}"
        self._taken.add(candidate)
        self._counts[name] = count
        return candidate

    def constant(self, name: str, array: Any) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=self.fresh(name))
        value = ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        dtype: ir.DataType | None = ir.DataType.FLOAT,
        *,
        graph: ir.Graph | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        output = ir.val(self.fresh(name), dtype)
        label = self.fresh(f"{name}/{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=label)
        (self.model.graph if graph is None else graph).append(node)
        return output

    def compact_constant(self, name: str, array: Array) -> ir.Value:
        """Return a constant that is stored in FP16 if that is exact. The runtime widens it once, as it loads."""
        with np.errstate(over="ignore"):
            narrow = array.astype(np.float16)
        if array.dtype != np.float32 or not np.array_equal(narrow, array):
            return self.constant(name, array)
        wide = self.add("Cast", [self.constant(name, narrow)], f"{name}/wide", to=ir.DataType.FLOAT)
        wide.shape = ir.Shape(array.shape)
        return wide

    def set_input(self, node: ir.Node, index: int, array: Any, name: str) -> None:
        """Give `node` a constant of its own, so that others who shared the old one keep it."""
        if len(node.inputs) <= index:
            node.resize_inputs(index + 1)
        node.replace_input_with(index, self.constant(name, array))

    def redirect_uses(self, value: ir.Value, result: ir.Value) -> None:
        """Make every reader of `value` read `result` instead, except the node that computes `result`."""
        for node, index in list(value.uses()):
            if node is not result.producer():
                node.replace_input_with(index, result)
        if value.is_graph_output():
            self.detach_output(value, result)

    def detach_output(self, value: ir.Value, replacement: ir.Value) -> None:
        """Make `replacement` the graph output that `value` was, under the same name."""
        graph, name = value.graph, name_of(value)
        assert graph is not None
        value.name = self.fresh(f"{name}/inner")
        replacement.name, replacement.shape = name, value.shape
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = replacement


def tidy(model: ir.Model) -> ir.Model:
    """Put nodes in order and drop what nothing reads, in place. Returns `model`."""
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    return model


def infer_types(model: ir.Model) -> ir.Model:
    """Fill in types and shapes, in place. Returns `model`."""
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    return model


def normalize(model: ir.Model) -> ir.Model:
    """Inline functions, lift constants, make names unique and infer types, in place. Returns `model`."""
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 7)
    if model.functions:
        common.InlinePass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for node in model.graph.all_nodes():
        node.name = node.name or f"{name_of(node.outputs[0])}/{node.op_type}"
    common.NameFixPass()(model)
    return infer_types(tidy(model))


def without_weights(
    model: ir.Model, weights: Iterable[str], convert: Callable[[onnx.ModelProto], onnx.ModelProto]
) -> ir.Model:
    """Return a copy of `model` after `convert`, which sees `weights` as inputs, so they are never read or copied."""
    model = model.clone()
    held = {}
    for name in weights:
        value = model.graph.initializers.pop(name)
        held[name] = tensor = value.const_value
        assert tensor is not None
        value.const_value, value.dtype, value.shape = None, tensor.dtype, ir.Shape(tensor.shape.numpy())
        if not value.is_graph_input():
            model.graph.inputs.append(value)
    inline(value for graph in model.graphs() for value in graph.initializers.values())
    converted = ir.from_proto(convert(ir.to_proto(model)))
    for value in [v for v in converted.graph.inputs if v.name in held]:
        converted.graph.inputs.remove(value)
        value.const_value = held[name_of(value)]
        converted.graph.register_initializer(value)
    return converted


def weight_sizes(model: ir.Model) -> dict[str, int]:
    return {name: v.const_value.nbytes for name, v in model.graph.initializers.items() if v.const_value is not None}


def raise_opset(model: ir.Model, version: int) -> ir.Model:
    """Return a copy of `model` at opset `version`, or `model` itself if it is at that or a later one."""
    if opset(model) >= version:
        return model
    large = [name for name, size in weight_sizes(model).items() if size > _INLINE_BYTES]
    try:
        converted = without_weights(model, large, lambda proto: onnx.version_converter.convert_version(proto, version))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise GraphError(
            f"the model cannot be converted from opset {opset(model)} to {version} ({error}). "
            f"Export it again at opset {version}."
        ) from error
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    converted.ir_version = max(converted.ir_version, needed)
    return normalize(converted)
