"""`.ci/run` also runs this with Python 3.12.3, Ubuntu 24.04's, whose zipfile seeks in another way."""

import numpy as np
import pytest

from optimizer.data.npz import Npz
from optimizer.runtime.preprocess import NAMES
from optimizer.runtime.tensors import Tensor


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("label", [None, "label"])
@pytest.mark.parametrize("limit", [None, 8, 40])
def test_each_sample_has_its_own_row_of_every_array(tmp_path, save, label, limit):
    # A row is longer than what zipfile reads ahead, so that skipping one takes a seek.
    first, second, unread = np.arange(3 * 64 * 2048, dtype=np.float32).reshape(3, 64, 2048)
    labels = np.arange(64) % 4
    save(tmp_path / "data.npz", first=first, second=second, label=labels, unread=unread)
    inputs = [Tensor(name, "float32", ("batch", 2048)) for name in ("first", "second")]
    seen = set()
    for batch in Npz(npz=tmp_path / "data.npz", label=label, limit=limit, batch_size=4).batches(inputs):
        rows = [int(name.partition("[")[2].rstrip("]")) for name in batch.extras[NAMES]]
        np.testing.assert_array_equal(batch.feed["first"], first[rows])
        np.testing.assert_array_equal(batch.feed["second"], second[rows])
        np.testing.assert_array_equal(batch.labels, labels[rows] if label else None)
        seen.update(rows)
    assert len(seen) == (limit or 64)
