"""A decoder's calibration texts, regrouped by length."""

import numpy as np
import pytest

from optimizer.core.tensors.regrouping import by_length
from optimizer.runtime import Tensor
from optimizer.runtime.generation import with_empty_cache

PAD = 7


def inputs(length="sequence"):
    tokens = [Tensor(name, "int64", ("batch", length)) for name in ("input_ids", "attention_mask", "position_ids")]
    return [*tokens, Tensor("past_key_values.0.key", "float32", ("batch", 2, "past", 4))]


def batch(*lengths):
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.where(real, np.arange(max(lengths)) + 10 * np.array(lengths)[:, None], PAD)
    return with_empty_cache({"input_ids": ids, "attention_mask": real.astype(np.int64)}, inputs())


def test_every_text_is_kept_with_less_padding():
    first, second, last = by_length([batch(1, 4), batch(3, 2), batch(1)], inputs())
    assert first["input_ids"].tolist() == [[40, 41, 42, 43], [PAD, 30, 31, 32]]
    assert first["attention_mask"].tolist() == [[1, 1, 1, 1], [0, 1, 1, 1]]
    assert first["position_ids"].tolist() == [[0, 1, 2, 3], [0, 0, 1, 2]]
    assert (second["input_ids"].tolist(), last["input_ids"].tolist()) == ([[20, 21], [PAD, 10]], [[10]])
    assert last["past_key_values.0.key"].shape == (1, 2, 0, 4)


@pytest.mark.parametrize(
    ("feeds", "signature"),
    [
        ([batch(1, 4), batch(4, 2)], inputs(4)),
        ([batch(2, 2), batch(3, 3), batch(1)], inputs()),
        ([batch(1, 4) | {"past_key_values.0.key": np.ones((2, 2, 3, 4), np.float32)}, batch(3, 2)], inputs()),
    ],
    ids=["a fixed length", "no padding", "a filled cache"],
)
def test_other_batches_stay_as_they_are(feeds, signature):
    assert list(map(id, by_length(feeds, signature))) == list(map(id, feeds))
