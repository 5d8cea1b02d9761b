"""The default gates fail an engine that is wrong, however its outputs hide that, and pass one that is only rounded."""

import numpy as np
import pytest

from optimizer import InputError
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.reference import Expected
from optimizer.evaluation.request import EvaluationRequest
from tests.support.judging import evaluated, failures, judged


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def noisy(values, level=0.04):
    return values + np.float32(level) * normal(*values.shape, seed=1)


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(values):
    return np.exp(values) / np.exp(values).sum(axis=-1, keepdims=True)


def boxes_and_scores(z):
    return np.concatenate([320 + 10 * normal(*z.shape[:-1], 4, seed=5), sigmoid(z)], axis=-1)


def on_maps(z):
    return z.reshape(len(z), 4, 4, 4)


def one_tiny(z):
    return np.concatenate([1000 * normal(len(z), 63, seed=5), 1e-6 * z[:, :1]], axis=1)


# Each makes an output of 64 numbers a sample whose norm is mostly something that an engine cannot get wrong.
DISGUISES = {
    "an offset": lambda z: z + 1000,
    "an offset for each position": lambda z: z + 300 * normal(64, seed=5),
    "an offset for each sample": lambda z: z + 300 * normal(len(z), 1, seed=5),
    "an offset for each sample's channel": lambda z: on_maps(z) + 300 * normal(len(z), 4, 1, 1, seed=5),
    "a masked class": lambda z: z + np.float32(-1e4) * (np.arange(64) == 9),
    "masks that vary": lambda z: np.where(normal(*z.shape, seed=5) > 1, np.finfo(np.float32).min, z),
    "masks that are added": lambda z: z + np.float32(-1e4) * (normal(*z.shape, seed=5) > 1),
    "boxes beside scores": boxes_and_scores,
    "boxes beside scores, channels first": lambda z: np.moveaxis(boxes_and_scores(z.reshape(-1, 32, 2)), 1, 2).repeat(
        4, 2
    ),
    "one tiny channel": one_tiny,
    "a tiny scale": lambda z: np.abs(z) * np.float32(1e-8),
    "probabilities": lambda z: softmax(3 * z),
}


@pytest.mark.parametrize("name", DISGUISES)
def test_no_disguise_buys_credit_or_raises_an_alarm(name):
    z, disguise = normal(200, 64), DISGUISES[name]
    assert failures(disguise(z), disguise(noisy(z, 1))).keys() & {"scaled_error", "channel_error", "decisions"}
    assert not failures(disguise(z), disguise(noisy(z)))


QUIET = {
    "constant": lambda z: np.where(np.arange(64) < 8, np.float32(3), z),
    "zero": lambda z: np.where(np.arange(64) < 60, np.float32(0), z),
    "all but dead after a ReLU": lambda z: np.maximum(z - np.linspace(0, 3.5, 64, dtype=np.float32), 0),
    "classes that are never seen": lambda z: sigmoid(2 * z - np.linspace(0, 20, 64, dtype=np.float32)),
    "saturated": lambda z: np.tanh(z + np.linspace(0, 8, 64, dtype=np.float32)),
    "one number near zero": lambda z: z[:, :1],
    "one number with no axis": lambda z: z[:, 0],
}


@pytest.mark.parametrize("name", QUIET)
def test_constant_and_dead_channels_and_scalars_raise_no_alarm(name):
    z, form = normal(200, 64), QUIET[name]
    assert not failures(form(z), form(noisy(z)))
    assert not failures(form(z), form(z).astype(np.float16).astype(np.float32), precision="fp16")
    assert failures(form(z), form(noisy(z, 1)))


def test_one_ruined_channel_of_many_is_named():
    wanted = normal(100, 20, 100)
    got = noisy(wanted)
    got[..., 7] = 0
    (gate,) = failures(wanted, got).values()
    assert (gate.name, "[:, :, 7]" in gate.failure, "would have passed" in gate.failure) == (
        "channel_error",
        True,
        False,
    )


def test_scores_that_have_shrunk_fail_though_their_order_is_kept():
    scores = boxes_and_scores(2 * normal(100, 50, 10) - 3)
    shrunk = scores * np.where(np.arange(14) < 4, 1, 0.85).astype(np.float32)
    assert failures(scores, shrunk).keys() == {"score_shift"}


def test_rare_ruined_samples_fail_though_the_mean_is_good():
    wanted = normal(1000, 64)
    got = noisy(wanted)
    got[::100] = noisy(wanted, 1)[::100]
    assert failures(wanted, got).keys() == {"sample_error"}


def test_changed_decisions_fail_without_labels_and_near_ties_do_not():
    logits = 3 * normal(500, 1000)
    top = np.argsort(-logits, axis=1)[:, :2]
    rows = np.arange(500)
    swapped, tied = logits.copy(), logits.copy()
    swapped[rows[::10], top[::10, 0]] = logits[rows, top[:, 1]][::10] - 0.1
    assert failures({"logits": logits}, {"logits": swapped}).keys() == {"decisions"}
    tied[rows, top[:, 1]] = logits[rows, top[:, 0]] - 0.01
    assert evaluated(tied, noisy(tied)).comparisons["y"].agreements.mean() < 0.7
    assert not failures({"logits": tied}, {"logits": noisy(tied)})


def test_many_close_decisions_that_all_go_one_way_fail():
    logits = 3 * normal(1000, 1000)
    first, second = np.argsort(-logits, axis=1)[:, :2].T
    rows = np.arange(1000)
    logits[rows, first] = 14
    logits[rows, second] = 13.4
    swapped = logits.copy()
    swapped[rows[::5], first[::5]] = 13.3
    assert failures({"logits": logits}, {"logits": swapped}).keys() == {"expected_drop"}
    assert not failures({"logits": logits}, {"logits": noisy(logits)})


def test_a_vocabulary_fails_when_its_odds_change_though_its_top_words_do_not():
    logits = 3 * normal(16, 20, 300)
    assert failures({"logits": logits}, {"logits": 0.85 * logits}).keys() == {"kl"}
    assert not failures({"logits": logits}, {"logits": noisy(logits)})


def test_a_few_ruined_masks_fail_though_most_pixels_agree():
    z = normal(200, 1, 16, 16)
    ruined = z > 1
    ruined[:3] = False
    assert failures(z > 1, ruined).keys() == {"sample_error"}
    assert not failures(z > 1, noisy(z) > 1)


def test_a_regression_may_have_less_error_than_a_wide_output():
    few, many = 50 + normal(500, 3), 50 + normal(500, 64)
    assert "channel_error" in failures(few, noisy(few, 0.2))
    assert "channel_error" not in failures(many, noisy(many, 0.2))


@pytest.mark.parametrize(
    "form", [lambda z: z > 2.3, lambda z: (z > 2.3) * 7, lambda z: np.where(z > 2.3, "cat", "dog")]
)
def test_the_rare_values_of_a_discrete_output_count(form):
    z = normal(400, 10)
    assert "rare_values" in failures(form(z), form(0.7 * z))
    assert not failures(form(z), form(noisy(z)))


def test_padding_neither_hides_an_error_nor_raises_one():
    real = np.arange(32) < np.random.default_rng(0).integers(2, 5, (64, 1))
    wanted = normal(64, 32, 16)
    assert not failures(wanted, np.where(real[..., None], noisy(wanted), np.nan), real=real)
    assert "scaled_error" in failures(wanted, np.where(real[..., None], noisy(wanted, 0.5), wanted), real=real)
    starts = wanted[..., 0]
    assert not failures(starts, np.where(real, noisy(starts), 99), real=real, sequences=["y"])
    assert failures(starts, np.where(real, noisy(starts), 99), real=real)


@pytest.mark.parametrize("void", [-100, 255])
def test_ignored_labels_are_left_out(void):
    scores = normal(8, 5, 6, 7)
    labels = scores.argmax(axis=1)
    labels[:, :3], labels[0] = void, void
    (gate,) = judged({"top1": {"max_drop": 0}}, scores, scores, labels)
    assert (gate.value, gate.details["samples"]) == (1, 7)
    with pytest.raises(InputError, match="labels run from 5 to 9, and the model has classes 0 to 4"):
        failures(scores, scores, scores.argmax(axis=1) + 5)


def test_whole_number_targets_of_a_regression_are_not_classes():
    ages = 40 + 10 * normal(100, 1)
    assert not evaluated(ages, ages, np.rint(ages[:, 0])).comparisons["y"].fits_labels
    assert evaluated(ages - 40, ages - 40, ages[:, 0] > 40).comparisons["y"].engine.top1.mean() == 1


def test_batches_of_different_lengths_are_judged_together():
    batches = [Expected({"y": 100 + normal(4, length, 8, seed=length)}, 4) for length in (5, 0, 9, 1, 30)]
    found = Evaluator(lambda: batches, EvaluationRequest()).evaluate({"y": noisy(b.outputs["y"], 0.5)} for b in batches)
    assert found.comparisons["y"].scaled_error == pytest.approx(0.5, rel=0.1)


def test_a_threshold_is_offered_for_a_near_miss_and_not_for_an_engine_at_chance():
    logits = normal(500, 10)
    near, ruined = (judged({"agreement": {"min": 0.9}}, logits, noisy(logits, level))[0] for level in (0.17, 9))
    assert (near.passed, "would have passed" in near.failure) == (False, True)
    assert (ruined.passed, "would have passed" in ruined.failure) == (False, False)


def test_intervals_stay_inside_the_metrics_range():
    logits = normal(6, 10)
    metrics = {"top1": {"max_drop": 0.01}, "cosine": {"min": 0}, "kl": {"max": 1}}
    top1, cosine, kl = judged(
        metrics, logits, logits + 2 * (np.arange(6) == 0)[:, None] * logits[::-1], logits.argmax(1)
    )
    assert top1.details["interval"][1] == cosine.details["interval"][1] == 1
    assert kl.details["interval"][0] == 0
