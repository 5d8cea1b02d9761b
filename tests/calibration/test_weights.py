import numpy as np
import pytest

from calibration.quantize.weights import uncompensated_power
from calibration.statistics.moments import Moments


def test_an_input_that_weaker_ones_mimic_has_little_power_left():
    first, second, alone, noise = np.random.default_rng(0).standard_normal((4, 20_000), np.float32)
    rows = np.stack([3 * (first + second) + noise, first, 4 * alone, 2 * second], axis=1)
    moments = Moments.empty(4, 4)
    moments.add(rows)
    assert uncompensated_power(moments, 0) == pytest.approx([1, 1, 16, 4], rel=0.05)
    assert uncompensated_power(moments, 0.1)[0] == pytest.approx(20.9 - 18 / 1.1, rel=0.05)
