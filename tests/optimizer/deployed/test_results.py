import math

import pytest

from optimizer import InputError
from optimizer.deployed.results import ResultComparer


def classes(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def masks(**runs):
    return [
        {"label": label, "area": sum(own[1::2]), "mask": {"size": [10, 10], "counts": own}}
        for label, own in runs.items()
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "settings", "wanted"),
    [
        ([3.0, 4.0], [3.0, 4.5], {}, 0.1),
        ([3.0, 4.0], [3.0], {}, math.inf),
        ({"y": [[1.0], [2.0]]}, {"y": [[1.0], [2.0], [9.0]]}, {"padded": True}, 0),
        (0.2, 0.25, {}, 0.05),
        (classes(a=0.5, b=0.49), classes(b=0.5, a=0.49), {}, 0.01),
        (classes(a=0.9, b=0.05), classes(a=0.9, c=0.051), {}, 0.001),
        (classes(a=0.9, b=0.05), classes(c=0.9, b=0.05), {}, 0.85),
        (classes(a=0.9), classes(b=0.9), {}, math.inf),
        (classes(a=0.9, b=0.251), classes(a=0.9), {"threshold": 0.25}, 0.001),
        (classes(a=0.9, b=0.6), classes(a=0.9), {"threshold": 0.25}, 0.35),
        (masks(a=[0, 50, 50], b=[50, 50]), masks(a=[0, 52, 48], b=[52, 48]), {}, 0.02),
        (masks(a=[90, 10]), [], {}, 0.1),
        ("a fine day", "a fine night", {"characters": 7}, 0),
        ("東\ufffd", "東京", {"characters": 7}, 0),
        ("", "a fine night", {"characters": 7}, math.inf),
        ("a fine day", "a fine night", {}, math.inf),
        (InputError("long"), InputError("too long"), {}, 0),
        ([1.0], InputError("long"), {}, math.inf),
    ],
)
def test_only_ties_are_excused(ours, theirs, settings, wanted):
    assert ResultComparer(**settings).distance(ours, theirs) == pytest.approx(wanted)
