"""A linear model with a head of the test's choice, in a project that builds it in FP32."""

import numpy as np
import onnx

import optimizer
from calibration.graphs.session import Session
from tests.support.graphs import Net

FEATURES = 8
X = np.random.default_rng(1).standard_normal((96, FEATURES)).astype(np.float32)
PLAIN = "[build, parity]"
# The model is the damaged one, and is held against the right one.
AGAINST_RIGHT = "[build, {parity: {reference: right.onnx}}]"


def linear(width, *last, output="y", shift=0.0):
    net = Net()
    y = net.op("Add", net.linear(net.input("x", ("batch", FEATURES)), FEATURES, width), np.full(width, shift))
    for operator in last:
        y = net.op(operator, y)
    return net.model(**{output: y})


def use(project, model, labels=lambda outputs: None, *, damaged=None):
    """Returns the right model's outputs for `X`, of which `labels` makes the data's."""
    onnx.save(model, project.folder / "right.onnx")
    onnx.save(damaged or model, project.folder / "model.onnx")
    (outputs,) = Session(project.folder / "right.onnx").run({"x": X}).values()
    named = {} if (made := labels(outputs)) is None else {"label": made}
    np.savez(project.folder / "validation.npz", x=X, **named)
    project.data = {"validation": {"npz": "validation.npz"} | dict.fromkeys(named, "label")}
    return outputs


def predictions(project, items=X[:3]):
    with optimizer.load(project.out) as engine:
        return engine.predict(list(items))
