"""Comparisons and settings that several test files share."""

import numpy as np
from hypothesis import HealthCheck, settings

from calibration.graphs.session import Session
from calibration.rewrites import widen
from optimizer.core.tensors.comparison import distance
from tests.support import graphs

TOKENS = graphs.tokens(4, 0)


def count(model, op_type):
    return sum(node.op_type == op_type for node in model.graph)


def rewrite_error(model, changed, feed=TOKENS):
    sessions = (Session(widen.widen(m, keep_rounding=False), simulate=True, optimize=False) for m in (model, changed))
    return distance(*(session.run(feed) for session in sessions))


def on_one_token(model):
    return [node.name for node in model.graph if node.op_type == "MatMul" and node.outputs[0].shape[1] == 1]


def assert_same_statistics(wanted, got):
    assert (got.channels.keys(), got.moments.keys()) == (wanted.channels.keys(), wanted.moments.keys())
    for tensor, channels in wanted.channels.items():
        other = got.channels[tensor]
        np.testing.assert_allclose(other.high, channels.high, rtol=1e-3, atol=1e-3)
        # Zero has a sign for NumPy alone, and a value at a bin's edge may fall either way.
        moved = np.abs(other.histogram.counts.astype(int) - channels.histogram.counts)[..., 1:].sum()
        assert other.histogram.top == channels.histogram.top
        assert moved < 2e-3 * channels.histogram.counts.sum() == 2e-3 * other.histogram.counts.sum()
    for key, moments in wanted.moments.items():
        other = got.moments[key]
        assert other.rows == moments.rows
        np.testing.assert_allclose(other.total, moments.total, atol=1e-3 * np.abs(moments.total).max())
        np.testing.assert_allclose(other.products, moments.products, atol=1e-3 * np.abs(moments.products).max())


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
