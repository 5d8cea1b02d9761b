import numpy as np
import pytest

from optimizer.frameworks import rounding_error, sample_batches

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(8, 20, 6)).astype("f4")
NOISE = RANDOM.normal(size=VALUES.shape).astype("f4")
LAST = np.arange(6) == 5
NONE = np.empty(0)
DISGUISES = {
    "offset": lambda v: v + 1000,
    "mask": lambda v: np.where(np.arange(20)[:, None] > 3, np.finfo("f4").min, v),
    "infinite mask": lambda v: np.where(LAST, -np.inf, v),
    "channel offsets": lambda v: v + 100 * np.arange(6, dtype="f4"),
    "larger neighbours": lambda v: np.where(LAST, v, 300 * VALUES),
    "tiny": lambda v: np.abs(v) * 1e-9,
    "dead channel": lambda v: np.maximum(v - 9 * LAST.astype("f4"), 0),
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_an_error_is_seen_through_any_disguise_and_rounding_is_not(disguise):
    wanted = disguise(VALUES)
    assert rounding_error.relative_error(wanted, disguise(VALUES + 0.05 * NOISE), NONE) > 0.01
    assert rounding_error.relative_error(wanted, disguise(VALUES + 2e-6 * NOISE), NONE) < 1e-4


def test_a_lone_value_near_zero_is_judged_by_the_other_batches():
    wanted, got = np.float32([1e-5]), np.float32([1.1e-5])
    assert rounding_error.relative_error(wanted, got, rounding_error.sample(VALUES)) < 1e-5
    assert rounding_error.relative_error(wanted, np.float32([np.nan]), NONE) == np.inf


def test_rare_decisions_count_in_full():
    wanted = np.arange(100_000) < 4
    assert rounding_error.mismatch_rate(wanted, np.arange(100_000) < 2) == 0.5
    assert rounding_error.mismatch_rate(wanted, np.arange(100_000) < 2, unstable=wanted) == 0


def test_ranked_rows_may_swap_and_ties_at_the_cut_may_be_replaced():
    wanted = VALUES.copy()
    wanted[..., 5] = np.maximum(np.linspace(1, -1, 20), 0)
    got = wanted[:, [1, 0, *range(2, 20)]]
    assert rounding_error.same_rows(wanted, got, 1e-3, tied=0)
    got[:, 10:, :5] = 0
    assert rounding_error.count_cutoff_ties(wanted) == 10
    assert rounding_error.same_rows(wanted, got, 1e-3, tied=10)
    assert not rounding_error.same_rows(wanted, got, 1e-3, tied=0)
    assert not rounding_error.same_rows(wanted, wanted * 1.05, 1e-3, tied=10)


def test_a_few_batches_span_the_lengths_and_the_values():
    batches = [{"x": RANDOM.normal(size=(2, 20 + number % 7))} for number in range(200)]
    batches[50], batches[120] = {"x": np.zeros((2, 3))}, {"x": np.zeros((2, 90))}
    batches[170]["x"][0, 0] = 99
    chosen = [number for number, _ in sample_batches.choose(enumerate(batches))]
    assert {50, 120, 170} <= set(chosen)
    assert len(chosen) <= 8
