import numpy as np

from calibration.graphs import stages
from calibration.graphs.session import Session
from tests.support import graphs


def two_stages():
    """The second stage reads a product of `source`, and only the size of another."""
    net = graphs.Net()
    hidden = net.op("MatMul", net.input("source", ["batch", 8]), net.normal(8, 8))
    ones = net.op("Expand", net.input("token", [1]), net.op("Shape", hidden))
    return graphs.loaded(net.model(y=net.op("Mul", ones, net.op("MatMul", hidden, net.normal(8, 8)))))


def test_the_second_stage_computes_nothing_of_the_first_even_for_its_size():
    _, second = stages.split(two_stages(), ["source"])
    assert "MatMul" not in {node.op_type for node in second.graph}


def test_the_first_stage_runs_again_only_for_other_inputs(monkeypatch):
    whole, calls = Session(two_stages()), []
    staged, run = stages.StagedSession(whole, ["source"]), Session.run
    feeds = [{"source": np.full((2, 8), a, "f"), "token": np.full(1, b, "f")} for a, b in ((1, 1), (1, 2), (3, 2))]
    wanted = [whole.run(feed)["y"] for feed in feeds]
    monkeypatch.setattr(Session, "run", lambda self, feed: calls.append(self.inputs) or run(self, feed))
    np.testing.assert_allclose([staged.run(feed)["y"] for feed in feeds], wanted, rtol=1e-5)
    assert calls.count(["source"]) == 2
