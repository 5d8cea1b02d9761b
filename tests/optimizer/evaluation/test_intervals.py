"""A gate on a confidence bound must pass an engine that truly sits on its limit at most as often as it says."""

import numpy as np
import pytest

from optimizer.evaluation.estimates import estimate
from optimizer.evaluation.metrics import Metrics
from optimizer.runtime.metrics.measures import Mean, Pooled, Ratio
from tests.support.judging import judged

TRIALS = 1000


def classified(metrics, reference_right, engine_right):
    scores = [np.eye(2)[1 - right.astype(int)] for right in (reference_right, engine_right)]
    return judged(metrics, *scores, np.zeros(len(engine_right), int))


@pytest.mark.parametrize(("count", "gained"), [(50, 0), (300, 0), (400, 0.02)])
def test_a_drop_at_the_limit_passes_at_most_as_often_as_stated(count, gained):
    random, passes = np.random.default_rng(0), np.zeros(2)
    metrics = Metrics(top1=[{"max_drop": 0.01, "confidence": 0.95}, {"max_drop": 0.01}])
    # The verdict depends only on how many samples were lost and gained, so each such outcome is judged once.
    trials = random.multinomial(count, [gained + 0.01, gained, 0.99 - 2 * gained], TRIALS)
    for outcome, times in zip(*np.unique(trials, axis=0, return_counts=True), strict=True):
        kind = np.repeat(["lost", "gained", "kept"], outcome)
        passes += [times * gate.passed for gate in classified(metrics, kind != "gained", kind != "lost")]
    assert passes[0] / TRIALS <= 0.05 < 0.4 < passes[1] / TRIALS


def ranks(values):
    return values.argsort().argsort()


def correlated(random, count):
    a, b = random.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], count).T
    return Pooled(lambda rows: np.corrcoef(ranks(a[rows]), ranks(b[rows]))[0, 1], count)


SAMPLERS = {
    "agreement": (0.98, lambda r, n: Mean(r.random(n) < 0.98, decisions=True)),
    "skewed like kl": (np.exp(0.5), lambda r, n: Mean(r.lognormal(0, 1, n))),
    "skewed like cosine": (0.999, lambda r, n: Mean(1 - r.exponential(0.001, n))),
    "relative error": (0.1, lambda r, n: Ratio(r.exponential(0.01, n), r.gamma(4, 0.25, n), 0.5)),
    "spearman": (6 / np.pi * np.arcsin(0.4), correlated),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_intervals_cover_the_true_value(name):
    (truth, sample), random = SAMPLERS[name], np.random.default_rng(1)
    bounds = np.array([estimate(sample(random, 200), np.arange(200)).interval(0.95) for _ in range(TRIALS)])
    above, below = (bounds[:, 0] > truth).mean(), (bounds[:, 1] < truth).mean()
    assert max(above, below) <= 0.05
    assert 0.003 < above + below < 0.065


def test_too_few_samples_say_how_many_would_decide():
    def gate(count):
        right = np.ones(count, bool)
        return classified({"top1": {"max_drop": "1%", "confidence": 0.95}}, right, right)[0]

    needed = int(gate(50).failure.partition("about ")[2].split()[0])
    assert "50 samples are too few" in gate(50).failure
    assert gate(needed).passed
    assert not gate(int(needed * 0.9)).passed


def test_one_ruined_class_cannot_hide_in_the_average():
    labels = np.arange(1000) % 100
    reference, engine = np.eye(100)[labels], np.eye(100)[np.where(labels == 7, 8, labels)]
    overall, worst = judged({"top1": {"max_drop": 0.05, "slices": "class"}}, reference, engine, labels)
    assert (overall.passed, worst.passed) == (True, False)
    assert (worst.details["failed_slices"], worst.details["slices"]) == (["7"], 100)
    assert "top1 of class 7 fell 100 points" in worst.failure
