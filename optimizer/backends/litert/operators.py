"""The ONNX operators of convolutional networks as LiteRT's. The graph's own Q/DQ scales are carried over exactly."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph, precision
from calibration.graphs.graph import attribute, constant, name_of, operand
from calibration.precisions import BF16
from calibration.rewrites import widen
from optimizer.backends.litert.converter import (
    Converter,
    Unsupported,
    clip_bounds,
    float_constant,
    quant_params,
    shape_of,
)
from optimizer.backends.litert.flatbuffer import TO_NCHW, TO_NHWC, LiteTensor
from optimizer.backends.litert.resizing import resize_options
from optimizer.runtime import InputError

_VALID, _SAME = 1, 0
_UNARY = {"Sigmoid": "LOGISTIC", "Tanh": "TANH", "HardSwish": "HARD_SWISH", "Relu": "RELU", "Exp": "EXP"}
_UNARY |= {"Sqrt": "SQRT", "Abs": "ABS", "Neg": "NEG"}
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_DYNAMIC_SIZE = "with a dynamic size: fix it with `shapes: {fix: ...}`"


def _add_padding(
    converter: Converter, node: ir.Node, source: LiteTensor, fill: float = 0
) -> tuple[LiteTensor, dict[str, int]]:
    """Return the padded input and the operator's options. ONNX pads both sides alike, and LiteRT's SAME does not."""
    mode, pads = attribute(node, "auto_pad", "NOTSET"), attribute(node, "pads", [0] * 4)
    if mode == "SAME_LOWER" or attribute(node, "ceil_mode", 0):
        raise Unsupported("with SAME_LOWER or ceil_mode")
    if any(pads):
        sides = [-1 if size < 0 else size + pads[i] + pads[i + 2] for i, size in enumerate(source.shape[2:])]
        inputs = [source.index, converter.file.constant([[0, 0], pads[0::2], pads[1::2], [0, 0]])]
        if fill and source.grid:
            inputs.append(converter.file.constant(np.int8(-128), scales=np.array(source.grid[0]), zero=source.grid[1]))
        elif fill:
            inputs.append(converter.file.constant(np.float32(fill)))
        source = converter.emit("PADV2" if fill else "PAD", inputs, replace(source, shape=(*source.shape[:2], *sides)))
    height, width = attribute(node, "strides", (1, 1))
    return source, {"padding": _SAME if mode == "SAME_UPPER" else _VALID, "strideH": height, "strideW": width}


def _bias(node: ir.Node, count: int) -> graph.Array:
    bias = np.zeros(count, np.float32) if operand(node, 2) is None else float_constant(node.inputs[2])
    if bias is None or bias.size != count:
        raise Unsupported("with a computed or broadcast bias")
    return bias.reshape(-1)


def _conv(converter: Converter, node: ir.Node) -> None:
    values, fused, grid = converter.fused_outputs(node)
    source = converter.source(node)
    count, groups = shape_of(node.outputs[0])[1], attribute(node, "group", 1)
    depthwise = 1 < groups == source.shape[1]
    order, axis = ((1, 2, 3, 0), 3) if depthwise else (TO_NHWC, 0)
    weights, scales = converter.weights(node, order, axis, integer=bool(grid and source.grid))
    source, options = _add_padding(converter, node, converter.read(node, nhwc=True, integer=scales is not None))
    if scales is not None and source.grid:
        steps = scales * np.float32(source.grid[0])
        bias = converter.file.constant(np.rint(_bias(node, count) / steps).astype(np.int32), scales=steps)
    else:
        bias, grid = converter.file.constant(_bias(node, count)), None
    options["dilationHFactor"], options["dilationWFactor"] = attribute(node, "dilations", (1, 1))
    options |= {"fusedActivationFunction": fused} | ({"depthMultiplier": count // groups} if depthwise else {})
    name, kind = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D") if depthwise else ("CONV_2D", "Conv2D")
    converter.file.operator(name, [source.index, weights, bias], converter.write(values, True, grid), kind, **options)


def _conv_transpose(converter: Converter, node: ir.Node) -> None:
    source, shape = converter.read(node, nhwc=True), shape_of(node.outputs[0])
    odd = any(attribute(node, "pads", ())) or any(attribute(node, "output_padding", ()))
    if odd or attribute(node, "group", 1) > 1 or set(attribute(node, "dilations", [1])) != {1}:
        raise Unsupported("with groups, padding or dilation")
    if min(shape) < 0:
        raise Unsupported(_DYNAMIC_SIZE)
    size = converter.file.constant([shape[axis] for axis in TO_NHWC])
    bias = converter.file.constant(_bias(node, shape[1]))
    inputs = [size, converter.weights(node, (1, 2, 3, 0), 0, integer=False)[0], source.index, bias]
    options = dict(zip(("strideH", "strideW"), attribute(node, "strides", (1, 1)), strict=True), padding=_VALID)
    converter.file.operator("TRANSPOSE_CONV", inputs, converter.write(node.outputs, True), "TransposeConv", **options)


def _dense(converter: Converter, node: ir.Node) -> None:
    """With INT8 weights and a float input, LiteRT quantises each row as it runs and multiplies in integers."""
    if (attribute(node, "transA", 0), attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (0, 1, 1):
        raise Unsupported("with transA, alpha or beta")
    weights, _ = converter.weights(node, (0, 1) if attribute(node, "transB", 0) else (1, 0), 0, integer=True)
    source = converter.read(node, nhwc=False)
    inputs = [source.index, weights, converter.file.constant(_bias(node, shape_of(node.outputs[0])[-1]))]
    options = {"keepNumDims": True, "asymmetricQuantizeInputs": True}
    result = converter.write(node.outputs, False)
    converter.file.operator("FULLY_CONNECTED", inputs, result, "FullyConnected", **options)


def _pool(converter: Converter, node: ir.Node) -> None:
    largest = node.op_type == "MaxPool"
    uncounted = any(attribute(node, "pads", ())) and not (largest or attribute(node, "count_include_pad", 0))
    if uncounted or len(node.outputs) > 1 or set(attribute(node, "dilations", [1])) != {1}:
        raise Unsupported("with indices, dilation or padding that is not counted")
    source = converter.read(node, nhwc=True, integer=largest)
    # After a ReLU nothing is below zero, and zeros are padding that LiteRT has a fast kernel for.
    positive = source.grid[1] == -128 if source.grid else graph.producer_of(node.inputs[0], "Relu")
    source, options = _add_padding(converter, node, source, -3e38 if largest and not positive else 0)
    options["filterHeight"], options["filterWidth"] = attribute(node, "kernel_shape")
    name = "MAX_POOL_2D" if largest else "AVERAGE_POOL_2D"
    result = converter.write(node.outputs, True, source.grid)
    converter.file.operator(name, [source.index], result, "Pool2D", **options)


def _mean(converter: Converter, node: ir.Node) -> None:
    rank, kept = len(converter.source(node).shape), bool(attribute(node, "keepdims", 1))
    axes = graph.reduction_axes(node)
    if node.op_type == "ReduceMean" and axes is None:
        raise Unsupported("without constant axes")
    axes = list(range(2, rank)) if axes is None else sorted(int(axis) % rank for axis in axes)
    source = converter.read(node, nhwc=None if kept or axes == [2, 3] else False)
    inputs = [source.index, converter.file.constant([TO_NCHW[axis] if source.nhwc else axis for axis in axes])]
    result = converter.write(node.outputs, source.nhwc and kept)
    converter.file.operator("MEAN", inputs, result, "Reducer", keepDims=kept)


def _binary(converter: Converter, node: ir.Node) -> None:
    values, fused, grid = converter.fused_outputs(node, activation=node.op_type != "PRelu")
    arrays = list(map(float_constant, node.inputs))
    computed = [index for index, array in enumerate(arrays) if array is None]
    sources = [converter.source(node, index) for index in computed or [0]]
    nhwc = any(source.nhwc for source in sources) and all(len(source.shape) == 4 for source in sources)
    integer = bool(grid) and node.op_type == "Add" and len(sources) == 2 and all(source.grid for source in sources)
    read = {index: converter.read(node, index, nhwc=nhwc, integer=integer) for index in computed}
    inputs = [read[i].index if a is None else converter.operand(a, read[computed[0]]) for i, a in enumerate(arrays)]
    result = converter.write(values, nhwc, grid if integer else None)
    kind = "" if node.op_type == "PRelu" else node.op_type
    converter.file.operator(node.op_type.upper(), inputs, result, kind, fusedActivationFunction=fused)


def _elementwise(converter: Converter, node: ir.Node) -> None:
    tensor, steps = converter.read(node), list[tuple[str, float | graph.Array]]()
    if node.op_type in _UNARY:
        tensor = converter.emit(_UNARY[node.op_type], [tensor.index], tensor)
    elif node.op_type == "LeakyRelu":
        tensor = converter.emit("LEAKY_RELU", [tensor.index], tensor, "LeakyRelu", alpha=attribute(node, "alpha", 0.01))
    elif node.op_type == "HardSigmoid":
        steps = [("MUL", attribute(node, "alpha", 0.2)), ("ADD", attribute(node, "beta", 0.5))]
        steps += [("MAXIMUM", 0), ("MINIMUM", 1)]
    elif node.op_type == "Clip":
        steps = [pair for pair in zip(("MAXIMUM", "MINIMUM"), clip_bounds(node), strict=True) if np.isfinite(pair[1])]
    else:
        shape = (-1, *[1] * len(tensor.shape[2:]))
        gain, shift, mean, variance = (np.reshape(np.array(float_constant(v)), shape) for v in node.inputs[1:])
        gain = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        steps = [("MUL", gain), ("ADD", shift - mean * gain)]
    for name, number in steps:
        kind = name.title() if name in ("MUL", "ADD") else ""
        tensor = converter.emit(name, [tensor.index, converter.operand(np.asarray(number), tensor)], tensor, kind)
    converter.tensors[node.outputs[0]] = tensor


def _concat(converter: Converter, node: ir.Node) -> None:
    first, grid = converter.source(node), converter.fused_outputs(node, activation=False)[2]
    parts = [converter.file.convert(converter.source(node, i), first.nhwc, grid).index for i in range(len(node.inputs))]
    axis = attribute(node, "axis") % len(first.shape)
    result = converter.write(node.outputs, first.nhwc, grid)
    converter.file.operator("CONCATENATION", parts, result, "Concatenation", axis=TO_NCHW[axis] if first.nhwc else axis)


def _rearrange(converter: Converter, node: ir.Node) -> None:
    source, shape = converter.read(node, nhwc=False, integer=True), shape_of(node.outputs[0])
    if node.op_type == "Transpose":
        name, how = "TRANSPOSE", list(attribute(node, "perm", range(len(shape))[::-1]))
    elif shape.count(-1) > 1:
        raise Unsupported(_DYNAMIC_SIZE)
    else:
        name, how = "RESHAPE", shape
    inputs = [source.index, converter.file.constant(how)]
    converter.file.operator(name, inputs, converter.write(node.outputs, False, source.grid))


def _softmax(converter: Converter, node: ir.Node) -> None:
    rank = len(converter.source(node).shape)
    axis = attribute(node, "axis", -1) % rank
    if axis != rank - 1 and (axis, rank) != (1, 4):
        raise Unsupported("over an inner axis")
    source = converter.read(node, nhwc=axis != rank - 1)
    converter.tensors[node.outputs[0]] = converter.emit("SOFTMAX", [source.index], source, "Softmax", beta=1.0)


def _resize(converter: Converter, node: ir.Node) -> None:
    source = converter.read(node, nhwc=True)
    shape = shape_of(node.outputs[0])
    mode = attribute(node, "mode", "nearest")
    if min(*shape[1:], *source.shape[1:]) < 0:
        raise Unsupported(_DYNAMIC_SIZE)
    if mode == "cubic" or shape[1] != source.shape[1]:
        raise Unsupported("that is cubic or changes the channels")
    name = "RESIZE_BILINEAR" if mode == "linear" else "RESIZE_NEAREST_NEIGHBOR"
    kind = "ResizeBilinear" if mode == "linear" else "ResizeNearestNeighbor"
    options = resize_options(node, source.shape[2:], shape[2:])
    inputs = [source.index, converter.file.constant(shape[2:])]
    converter.file.operator(name, inputs, converter.write(node.outputs, True), kind, **options)


def _pad(converter: Converter, node: ir.Node) -> None:
    source, pads = converter.read(node), constant(node.inputs[1])
    plain = attribute(node, "mode", "constant") == "constant" and not np.any(constant(operand(node, 2)))
    if pads is None or not plain or len(pads) != 2 * len(source.shape) or pads.min() < 0:
        raise Unsupported("other than with zeros by a constant amount")
    sides = pads.reshape(2, -1).T[list(TO_NHWC) if source.nhwc else slice(None)]
    inputs = [source.index, converter.file.constant(sides.tolist())]
    converter.file.operator("PAD", inputs, converter.write(node.outputs, source.nhwc))


def _alias(converter: Converter, node: ir.Node) -> None:
    if constant(node.inputs[0]) is not None:
        return
    source = converter.source(node)
    grid = quant_params(node) if node.op_type == "QuantizeLinear" else source.grid
    converter.tensors[node.outputs[0]] = converter.file.convert(source, source.nhwc, grid)


OPERATORS: dict[str, Callable[[Converter, ir.Node], None]] = {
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


def _needed_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes to convert. Sizes come from shape inference, so their arithmetic is left out."""
    values, nodes = set(model.graph.outputs), []
    for node in reversed(model.graph):
        if not values.isdisjoint(node.outputs):
            nodes.append(node)
            values.update(filter(None, node.inputs[: 1 if node.op_type in (*_RESHAPES, "Resize") else None]))
    return nodes[::-1]


def convert(model: ir.Model) -> bytes:
    """Return the content of a `.tflite` file. `model` is not changed."""
    if BF16.name in precision.node_precisions(model).values():
        raise InputError("LiteRT has no BF16. Use `dtype: fp16`.")
    fp16_nodes = widen.narrow_nodes(model)
    model = graph.infer_types(widen.widen(model, keep_rounding=False))
    nodes = _needed_nodes(model)
    refused = defaultdict(list)
    for node in (node for node in nodes if node.domain or node.op_type not in OPERATORS):
        refused[node.op_type].append(name_of(node))
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype != ir.DataType.FLOAT or value.shape is None:
            refused["an input or output that is not FP32 of a known rank"].append(name_of(value))
    converter = None if refused else Converter(model, fp16_nodes)
    for node in nodes:
        try:
            if converter and node.outputs[0] not in converter.tensors:
                OPERATORS[node.op_type](converter, node)
        except Unsupported as form:
            # A node that only lacks its input is no news.
            if str(form):
                refused[f"{node.op_type} {form}"].append(name_of(node))
    if converter is None or refused:
        listed = "".join(
            f"\n  {what}, at {', '.join(at[:3])}{', ...' if at[3:] else ''}" for what, at in refused.items()
        )
        raise InputError(f"these cannot be converted for LiteRT. Replace them, or use another target:{listed}")
    sides = (model.graph.inputs, model.graph.outputs)
    ports = [{name_of(v): converter.file.convert(converter.tensors[v], False, None) for v in side} for side in sides]
    return converter.file.finish(*ports)
