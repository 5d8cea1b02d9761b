"""The ONNX operators of convolutional networks as LiteRT's. The graph's own Q/DQ scales are carried over exactly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph, precision
from calibration.graphs.graph import attribute, constant, name_of, operand
from calibration.precisions import BF16
from calibration.rewrites import widen
from optimizer.backends.litert.flatbuffer import TO_FIRST, TO_LAST, Tensor
from optimizer.backends.litert.walk import Unsupported, Walk, clip_bounds, fixed, grid_of, shape_of
from optimizer.runtime.errors import InputError

_VALID, _SAME = 1, 0
_UNARY = {"Sigmoid": "LOGISTIC", "Tanh": "TANH", "HardSwish": "HARD_SWISH", "Relu": "RELU", "Exp": "EXP"}
_UNARY |= {"Sqrt": "SQRT", "Abs": "ABS", "Neg": "NEG"}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_UNFIXED = "with a dynamic size: fix it with `shapes: {fix: ...}`"


def _padded(walk: Walk, node: ir.Node, source: Tensor, fill: float = 0) -> tuple[Tensor, dict[str, int]]:
    """ONNX pads both sides alike, and LiteRT's SAME does not, so padding is an operator of its own."""
    mode, pads = attribute(node, "auto_pad", "NOTSET"), attribute(node, "pads", [0] * 4)
    if mode == "SAME_LOWER" or attribute(node, "ceil_mode", 0):
        raise Unsupported("with SAME_LOWER or ceil_mode")
    if any(pads):
        sides = [-1 if size < 0 else size + pads[i] + pads[i + 2] for i, size in enumerate(source.shape[2:])]
        inputs = [source.index, walk.file.constant([[0, 0], pads[0::2], pads[1::2], [0, 0]])]
        if fill and source.grid:
            inputs.append(walk.file.constant(np.int8(-128), scales=np.array(source.grid[0]), zero=source.grid[1]))
        elif fill:
            inputs.append(walk.file.constant(np.float32(fill)))
        source = walk.step("PADV2" if fill else "PAD", inputs, replace(source, shape=(*source.shape[:2], *sides)))
    height, width = attribute(node, "strides", (1, 1))
    return source, {"padding": _SAME if mode == "SAME_UPPER" else _VALID, "strideH": height, "strideW": width}


def _bias(node: ir.Node, count: int) -> graph.Array:
    bias = np.zeros(count, np.float32) if operand(node, 2) is None else fixed(node.inputs[2])
    if bias is None or bias.size != count:
        raise Unsupported("with a computed or broadcast bias")
    return bias.reshape(-1)


def _conv(walk: Walk, node: ir.Node) -> None:
    values, fused, grid = walk.ending(node)
    source = walk.source(node)
    count, groups = shape_of(node.outputs[0])[1], attribute(node, "group", 1)
    depthwise = 1 < groups == source.shape[1]
    order, axis = ((1, 2, 3, 0), 3) if depthwise else (TO_LAST, 0)
    weights, scales = walk.weights(node, order, axis, integer=bool(grid and source.grid))
    source, options = _padded(walk, node, walk.read(node, last=True, integer=scales is not None))
    if scales is not None and source.grid:
        steps = scales * np.float32(source.grid[0])
        bias = walk.file.constant(np.rint(_bias(node, count) / steps).astype(np.int32), scales=steps)
    else:
        bias, grid = walk.file.constant(_bias(node, count)), None
    options["dilationHFactor"], options["dilationWFactor"] = attribute(node, "dilations", (1, 1))
    options |= {"fusedActivationFunction": fused} | ({"depthMultiplier": count // groups} if depthwise else {})
    name, kind = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
    walk.file.operator(name, [source.index, weights, bias], walk.write(values, True, grid), kind, **options)


def _conv_transpose(walk: Walk, node: ir.Node) -> None:
    source, shape = walk.read(node, last=True), shape_of(node.outputs[0])
    odd = any(attribute(node, "pads", ())) or any(attribute(node, "output_padding", ()))
    if odd or attribute(node, "group", 1) > 1 or set(attribute(node, "dilations", [1])) != {1}:
        raise Unsupported("with groups, padding or dilation")
    if min(shape) < 0:
        raise Unsupported(_UNFIXED)
    size = walk.file.constant([shape[axis] for axis in TO_LAST])
    bias = walk.file.constant(_bias(node, shape[1]))
    inputs = [size, walk.weights(node, (1, 2, 3, 0), 0, integer=False)[0], source.index, bias]
    options = dict(zip(("strideH", "strideW"), attribute(node, "strides", (1, 1)), strict=True), padding=_VALID)
    walk.file.operator("TRANSPOSE_CONV", inputs, walk.write(node.outputs, True), "TransposeConv", **options)


def _dense(walk: Walk, node: ir.Node) -> None:
    """With INT8 weights and a float input, LiteRT quantises each row as it runs and multiplies in integers."""
    if (attribute(node, "transA", 0), attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (0, 1, 1):
        raise Unsupported("with transA, alpha or beta")
    weights, _ = walk.weights(node, (0, 1) if attribute(node, "transB", 0) else (1, 0), 0, integer=True)
    inputs = [
        walk.read(node, last=False).index,
        weights,
        walk.file.constant(_bias(node, shape_of(node.outputs[0])[-1])),
    ]
    options = {"keepNumDims": True, "asymmetricQuantizeInputs": True}
    walk.file.operator("FULLY_CONNECTED", inputs, walk.write(node.outputs, False), "FullyConnected", **options)


def _pool(walk: Walk, node: ir.Node) -> None:
    largest = node.op_type == "MaxPool"
    uncounted = any(attribute(node, "pads", ())) and not (largest or attribute(node, "count_include_pad", 0))
    if uncounted or len(node.outputs) > 1 or set(attribute(node, "dilations", [1])) != {1}:
        raise Unsupported("with indices, dilation or padding that is not counted")
    source = walk.read(node, last=True, integer=largest)
    # After a ReLU nothing is below zero, and zeros are padding that LiteRT has a fast kernel for.
    positive = source.grid[1] == -128 if source.grid else graph.producer_of(node.inputs[0], "Relu")
    source, options = _padded(walk, node, source, -3e38 if largest and not positive else 0)
    options["filterHeight"], options["filterWidth"] = attribute(node, "kernel_shape")
    name = "MAX_POOL_2D" if largest else "AVERAGE_POOL_2D"
    result = walk.write(node.outputs, True, source.grid)
    walk.file.operator(name, [source.index], result, "Pool2D", **options)


def _mean(walk: Walk, node: ir.Node) -> None:
    rank, kept = len(walk.source(node).shape), bool(attribute(node, "keepdims", 1))
    axes = attribute(node, "axes") if operand(node, 1) is None else constant(node.inputs[1])
    if node.op_type == "ReduceMean" and axes is None:
        raise Unsupported("without constant axes")
    axes = list(range(2, rank)) if axes is None else sorted(int(axis) % rank for axis in axes)
    source = walk.read(node, last=None if kept or axes == [2, 3] else False)
    inputs = [source.index, walk.file.constant([TO_FIRST[axis] if source.last else axis for axis in axes])]
    walk.file.operator("MEAN", inputs, walk.write(node.outputs, source.last and kept), "Reducer", keepDims=kept)


def _binary(walk: Walk, node: ir.Node) -> None:
    values, fused, grid = walk.ending(node, activation=node.op_type != "PRelu")
    arrays = list(map(fixed, node.inputs))
    computed = [index for index, array in enumerate(arrays) if array is None]
    sources = [walk.source(node, index) for index in computed or [0]]
    last = any(source.last for source in sources) and all(len(source.shape) == 4 for source in sources)
    integer = bool(grid) and node.op_type == "Add" and len(sources) == 2 and all(source.grid for source in sources)
    read = {index: walk.read(node, index, last=last, integer=integer) for index in computed}
    inputs = [read[i].index if a is None else walk.operand(a, read[computed[0]]) for i, a in enumerate(arrays)]
    result = walk.write(values, last, grid if integer else None)
    kind = "" if node.op_type == "PRelu" else node.op_type
    walk.file.operator(node.op_type.upper(), inputs, result, kind, fusedActivationFunction=fused)


def _elementwise(walk: Walk, node: ir.Node) -> None:
    tensor, steps = walk.read(node), list[tuple[str, float | graph.Array]]()
    if node.op_type in _UNARY:
        tensor = walk.step(_UNARY[node.op_type], [tensor.index], tensor)
    elif node.op_type == "LeakyRelu":
        tensor = walk.step("LEAKY_RELU", [tensor.index], tensor, "LeakyRelu", alpha=attribute(node, "alpha", 0.01))
    elif node.op_type == "HardSigmoid":
        steps = [("MUL", attribute(node, "alpha", 0.2)), ("ADD", attribute(node, "beta", 0.5))]
        steps += [("MAXIMUM", 0), ("MINIMUM", 1)]
    elif node.op_type == "Clip":
        steps = [pair for pair in zip(("MAXIMUM", "MINIMUM"), clip_bounds(node), strict=True) if np.isfinite(pair[1])]
    else:
        gain, shift, mean, variance = (
            np.reshape(np.array(fixed(v)), (-1, *[1] * len(tensor.shape[2:]))) for v in node.inputs[1:]
        )
        gain = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        steps = [("MUL", gain), ("ADD", shift - mean * gain)]
    for name, number in steps:
        kind = name.title() if name in ("MUL", "ADD") else ""
        tensor = walk.step(name, [tensor.index, walk.operand(np.asarray(number), tensor)], tensor, kind)
    walk.tensors[node.outputs[0]] = tensor


def _concat(walk: Walk, node: ir.Node) -> None:
    first, grid = walk.source(node), walk.ending(node, activation=False)[2]
    parts = [walk.file.form(walk.source(node, i), first.last, grid).index for i in range(len(node.inputs))]
    axis = attribute(node, "axis") % len(first.shape)
    result = walk.write(node.outputs, first.last, grid)
    walk.file.operator("CONCATENATION", parts, result, "Concatenation", axis=TO_FIRST[axis] if first.last else axis)


def _rearrange(walk: Walk, node: ir.Node) -> None:
    source, shape = walk.read(node, last=False, integer=True), shape_of(node.outputs[0])
    if node.op_type == "Transpose":
        name, how = "TRANSPOSE", list(attribute(node, "perm", range(len(shape))[::-1]))
    elif shape.count(-1) > 1:
        raise Unsupported(_UNFIXED)
    else:
        name, how = "RESHAPE", shape
    walk.file.operator(name, [source.index, walk.file.constant(how)], walk.write(node.outputs, False, source.grid))


def _softmax(walk: Walk, node: ir.Node) -> None:
    rank = len(walk.source(node).shape)
    axis = attribute(node, "axis", -1) % rank
    if axis != rank - 1 and (axis, rank) != (1, 4):
        raise Unsupported("over an inner axis")
    source = walk.read(node, last=axis != rank - 1)
    walk.tensors[node.outputs[0]] = walk.step("SOFTMAX", [source.index], source, "Softmax", beta=1.0)


def _resize(walk: Walk, node: ir.Node) -> None:
    source = walk.read(node, last=True)
    shape = shape_of(node.outputs[0])
    mode = attribute(node, "mode", "nearest")
    placing = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if min(shape[1:]) < 0:
        raise Unsupported(_UNFIXED)
    if mode == "cubic" or shape[1] != source.shape[1]:
        raise Unsupported("that is cubic or changes the channels")
    name, kind = (
        ("RESIZE_BILINEAR", "ResizeBilinear")
        if mode == "linear"
        else ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
    )
    options = {"alignCorners": placing == "align_corners", "halfPixelCenters": "half_pixel" in placing}
    walk.file.operator(
        name, [source.index, walk.file.constant(shape[2:])], walk.write(node.outputs, True), kind, **options
    )


def _pad(walk: Walk, node: ir.Node) -> None:
    source, pads = walk.read(node), constant(node.inputs[1])
    plain = attribute(node, "mode", "constant") == "constant" and not np.any(constant(operand(node, 2)))
    if pads is None or not plain or len(pads) != 2 * len(source.shape) or pads.min() < 0:
        raise Unsupported("other than with zeros by a constant amount")
    sides = pads.reshape(2, -1).T[list(TO_LAST) if source.last else slice(None)]
    walk.file.operator("PAD", [source.index, walk.file.constant(sides.tolist())], walk.write(node.outputs, source.last))


def _alias(walk: Walk, node: ir.Node) -> None:
    if constant(node.inputs[0]) is not None:
        return
    source = walk.source(node)
    grid = grid_of(node) if node.op_type == "QuantizeLinear" else source.grid
    walk.tensors[node.outputs[0]] = walk.file.form(source, source.last, grid)


OPERATORS: dict[str, Callable[[Walk, ir.Node], None]] = {
    name: handler
    for handler, names in {
        _conv: ["Conv"],
        _conv_transpose: ["ConvTranspose"],
        _dense: ["Gemm", "MatMul"],
        _pool: ["MaxPool", "AveragePool"],
        _mean: ["GlobalAveragePool", "ReduceMean"],
        _binary: ["Add", "Sub", "Mul", "Div", "PRelu"],
        _elementwise: [*_UNARY, "LeakyRelu", "HardSigmoid", "Clip", "BatchNormalization"],
        _concat: ["Concat"],
        _rearrange: [*_RESHAPES, "Transpose"],
        _softmax: ["Softmax"],
        _resize: ["Resize"],
        _pad: ["Pad"],
        _alias: ["QuantizeLinear", "DequantizeLinear", "Identity", "Dropout"],
    }.items()
    for name in names
}


def _needed(model: ir.Model) -> list[ir.Node]:
    """Sizes are taken from shape inference, so the arithmetic that computes them is left behind."""
    values, nodes = set(model.graph.outputs), []
    for node in reversed(model.graph):
        if not values.isdisjoint(node.outputs):
            nodes.append(node)
            values.update(filter(None, node.inputs[: 1 if node.op_type in (*_RESHAPES, "Resize") else None]))
    return nodes[::-1]


def convert(model: ir.Model) -> bytes:
    """The content of a `.tflite` file. `model` is not changed."""
    if BF16.name in precision.asked(model).values():
        raise InputError("LiteRT has no BF16. Use `dtype: fp16`.")
    halved = widen.narrow_nodes(model)
    model = graph.infer_types(widen.widen(model, keep_rounding=False))
    nodes = _needed(model)
    refused = defaultdict(list)
    for node in (node for node in nodes if node.domain or node.op_type not in OPERATORS):
        refused[node.op_type].append(name_of(node))
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype != ir.DataType.FLOAT or value.shape is None:
            refused["an input or output that is not FP32 of a known rank"].append(name_of(value))
    walk = None if refused else Walk(model, halved)
    for node in nodes:
        try:
            if walk and node.outputs[0] not in walk.tensors:
                OPERATORS[node.op_type](walk, node)
        except Unsupported as form:
            # A node that only lacks its input is no news.
            if str(form):
                refused[f"{node.op_type} {form}"].append(name_of(node))
    if walk is None or refused:
        listed = "".join(
            f"\n  {what}, at {', '.join(at[:3])}{', ...' if at[3:] else ''}" for what, at in refused.items()
        )
        raise InputError(f"these cannot be converted for LiteRT. Replace them, or use another target:{listed}")
    ports = [
        {name_of(v): walk.file.form(walk.tensors[v], False, None) for v in side}
        for side in (model.graph.inputs, model.graph.outputs)
    ]
    return walk.file.finish(*ports)
