"""Small ONNX models with seeded weights."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from calibration.graphs import graph


class Net:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs = [], [], []

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value):
        array = np.asarray(value)
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array, name))
        return name

    def op(self, op_type, *inputs, name=None, **attributes):
        name = name or f"{op_type.lower()}{len(self.nodes)}"
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def normal(self, *shape, fan=1):
        return self.random.standard_normal(shape) / np.sqrt(fan)

    def conv(self, x, inputs, outputs, size=3, *, group=1, gains=1.0, reads=1.0, name=None):
        weight = self.normal(outputs, inputs // group, size, size, fan=inputs // group * size**2 / 2)
        weight = weight * np.reshape(gains, (-1, 1, 1, 1)) * np.reshape(reads, (1, -1, 1, 1))
        bias = self.normal(outputs) * 0.1 * gains
        return self.op("Conv", x, weight, bias, pads=[size // 2] * 4, group=group, name=name)

    def linear(self, x, inputs, outputs, name=None):
        return self.op(
            "Add", self.op("MatMul", x, self.normal(inputs, outputs, fan=inputs), name=name), self.normal(outputs) * 0.1
        )

    def model(self, opset=18, **outputs):
        renamed = {inner: name for name, inner in outputs.items()}
        for node in self.nodes:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None) for name in outputs]
        for result in results:
            result.ClearField("type")
        made = helper.make_graph(self.nodes, "net", self.inputs, results, self.weights)
        domains = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} if domain]
        model = helper.make_model(made, opset_imports=[helper.make_opsetid("", opset), *domains], ir_version=9)
        return onnx.shape_inference.infer_shapes(model, data_prop=True)


def split_head(shape=(2, 6, 12), widths=(2, 2, 8), axis=-1, order=(0, 1, 2), factor="part1"):
    """Decodes two parts of each row and joins them to the third. The first has to be positive."""
    net = Net()
    net.op("Split", net.input("x", list(shape)), np.array(widths), axis=axis)
    net.nodes[-1].output[:] = ["part0", "part1", "part2"]
    grid = net.normal(shape[1] if axis == -1 else 1, widths[0])
    centres = net.op("Div", grid, net.op("Pow", "part0", 0.5))
    sizes = net.op("Sub", net.op("Mul", "part1", factor), net.normal(widths[1]))
    return net.model(y=net.op("Concat", *((centres, sizes, "part2")[n] for n in order), axis=axis))


def cnn(shape=("batch", 3, 16, 16), uneven=30.0):
    """A residual network whose middle channels differ in size by a factor of `uneven`, as trained ones do."""
    net, gains = Net(), np.geomspace(1, uneven, 32)
    stem = net.op("Relu", net.conv(net.input("x", shape), 3, 32, name="stem"))
    stem = net.op("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2])
    inner = net.op("Relu", net.conv(stem, 32, 32, gains=gains, name="expand"))
    block = net.op(
        "Relu", net.op("Add", net.conv(inner, 32, 32, reads=1 / gains, name="reduce"), stem, name="residual")
    )
    pooled = net.op("Flatten", net.op("GlobalAveragePool", block))
    return net.model(y=net.op("Gemm", pooled, net.normal(10, 32), net.normal(10), transB=1, name="head"))


def mobile():
    """Depthwise and transposed convolutions, SiLU, hard-swish, Concat, and weights that two layers share."""
    net = Net()
    first = net.conv(net.input("x", ["batch", 3, 16, 16]), 3, 32, name="stem")
    silu = net.op("Mul", first, net.op("Sigmoid", first))
    depthwise = net.op("HardSwish", net.conv(silu, 32, 32, group=32, name="depthwise"))
    shared = net.constant(net.normal(32, 32, 1, 1, fan=32))
    left, right = (net.op("Relu", net.op("Conv", x, shared, name=n)) for n, x in (("left", depthwise), ("right", silu)))
    joined = net.op("Relu", net.conv(net.op("Concat", left, right, axis=1), 64, 32, name="joined"))
    up = net.op("ConvTranspose", joined, net.normal(32, 16, 2, 2, fan=32), strides=[2, 2], name="up")
    return net.model(y=net.conv(net.op("Relu", up), 16, 16, 1, name="last"))


def transformer(width=64, heads=2, blocks=2, masked=True):
    """An encoder with a mask of the lowest float, and outlier channels after each normalisation."""
    net = Net()
    ids, mask = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    x = net.op("Gather", net.normal(100, width), ids)
    hidden = net.op("Sub", 1.0, net.op("Cast", mask, to=onnx.TensorProto.FLOAT))
    bias = net.op("Mul", net.op("Unsqueeze", hidden, [1, 2]), np.finfo(np.float32).min)
    outliers = np.where(np.arange(width) % 32 == 0, 40.0, 1.0)

    def projection(source, outputs, name):
        weight = net.normal(width, outputs, fan=width) / outliers[:, None]
        return net.op("Add", net.op("MatMul", source, weight, name=name), net.normal(outputs) * 0.1)

    for block in range(blocks):
        normed = net.op("LayerNormalization", x, outliers, np.zeros(width))
        query, key, value = (
            net.op(
                "Transpose",
                net.op("Reshape", projection(normed, width, f"{part}{block}"), [0, 0, heads, width // heads]),
                perm=order,
            )
            for part, order in (("query", [0, 2, 1, 3]), ("key", [0, 2, 3, 1]), ("value", [0, 2, 1, 3]))
        )
        scores = net.op("Mul", net.op("MatMul", query, key, name=f"scores{block}"), (width // heads) ** -0.5)
        scores = net.op("Add", scores, bias) if masked else scores
        mixed = net.op("MatMul", net.op("Softmax", scores, axis=-1), value, name=f"mix{block}")
        merged = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
        x = net.op("Add", net.linear(merged, width, width, f"out{block}"), x)
        up = projection(net.op("LayerNormalization", x, outliers, np.zeros(width)), 4 * width, f"up{block}")
        gelu = net.op("Mul", net.op("Mul", up, net.op("Add", net.op("Erf", net.op("Div", up, 2**0.5)), 1.0)), 0.5)
        x = net.op("Add", net.linear(gelu, 4 * width, width, f"down{block}"), x)
    return net.model(y=net.linear(net.op("Gather", x, 0, axis=1), width, 16, "head"))


def images(count, seed, shape=(3, 16, 16)):
    """Each has a colour of its own, so that pooled features differ between samples."""
    random = np.random.default_rng(seed)
    return {
        "x": (random.standard_normal((count, *shape)) + 2 * random.standard_normal((count, shape[0], 1, 1))).astype(
            np.float32
        )
    }


def tokens(count, seed, length=12):
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(4, length + 1, (count, 1))
    return {"input_ids": random.integers(0, 100, (count, length)), "attention_mask": mask.astype(np.int64)}


def loaded(model):
    return graph.normalize(ir.from_proto(model))


def batched(arrays, size=8):
    return [{n: a[i : i + size] for n, a in arrays.items()} for i in range(0, len(next(iter(arrays.values()))), size)]
