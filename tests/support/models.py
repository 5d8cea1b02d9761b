"""The models that several test files quantise or convert."""

import numpy as np

from calibration import half
from calibration.graphs.session import Session
from calibration.quantize import int8
from calibration.quantize.schemes import SCHEMES
from calibration.statistics.collect import collect
from optimizer.core.tensors.comparison import distance
from tests.support import graphs


def vectors(count=8, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 32)).astype(np.float32)}


def overflowing():
    net = graphs.Net()
    large = net.op(
        "Mul", net.op("Mul", net.linear(net.input("x", ["batch", 32]), 32, 32), 1000.0), 1000.0, name="large"
    )
    return net.model(y=net.linear(net.op("Div", net.op("Div", large, 1000.0), 1000.0), 32, 32))


MODELS = {
    "cnn": (graphs.cnn, graphs.images),
    "mobile": (graphs.mobile, graphs.images),
    "transformer": (graphs.transformer, graphs.tokens),
}
OPEN = "parity: {metrics: {cosine: {min: 0.9}}}"


class Bench:
    def __init__(self, model, samples):
        self.model, self.unseen = graphs.loaded(model), samples(64, 1)
        self.statistics = collect(
            self.model, int8.needs(self.model) | half.needs(self.model), graphs.batched(samples(128, 0))
        )
        self.expected = Session(self.model).run(self.unseen)

    def quantizer(self, scheme="cpu", **settings):
        return int8.Quantizer(self.model, self.statistics, SCHEMES[scheme], int8.Int8Settings(**settings))

    def error(self, scheme="cpu", **settings):
        quantizer = self.quantizer(scheme, **settings)
        return distance(self.expected, quantizer.session(quantizer.chosen, "cpu").run(self.unseen))

    def typical_error(self, scheme, **settings):
        """The median sample's, which leaves out the few that lie beyond all that calibration saw."""
        quantizer = self.quantizer(scheme, **settings)
        got = quantizer.session(quantizer.chosen, "cpu").run(self.unseen)["y"]
        return np.median(np.linalg.norm(got - self.expected["y"], axis=1))


def fragile():
    """One layer whose result is a small difference of large inputs, which no scaling can save."""
    net = graphs.Net()
    x = net.input("x", ["batch", 32])
    for index in range(3):
        x = net.op("Tanh", net.linear(x, 32, 32, f"before{index}"))
    noise = net.op("Mul", net.op("Sin", net.op("Mul", "x", 50.0)), 20.0)
    both = net.op("Concat", net.op("Add", x, noise), noise, axis=1)
    x = net.op("MatMul", both, np.concatenate([np.eye(32), -np.eye(32)]), name="fragile")
    return net.model(y=net.linear(net.op("Tanh", net.linear(x, 32, 256, "after")), 256, 10, "head"))
