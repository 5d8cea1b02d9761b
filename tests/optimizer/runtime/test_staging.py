from ctypes import string_at

import numpy as np
import pytest

from optimizer.runtime.engines.staging import STAGED_FROM, send_staged


@pytest.mark.parametrize("size", [STAGED_FROM, 4_816_896, 4_816_897, 30_000_001])
def test_every_byte_is_sent_once(size):
    source, sent = np.random.default_rng(0).integers(0, 256, size, np.uint8), {}
    pinned = np.zeros_like(source)
    send_staged(source.ctypes.data, pinned.ctypes.data, size, lambda at, *piece: sent.update({at: string_at(*piece)}))
    starts, pieces = zip(*sorted(sent.items()), strict=True)
    assert b"".join(pieces) == source.tobytes() and len(pieces) >= 4
    assert list(starts) == np.cumsum([0, *map(len, pieces)])[:-1].tolist()


def test_no_thread_writes_after_an_interruption():
    def interrupt(*piece):
        raise KeyboardInterrupt

    source, pinned = np.ones(2**27, np.uint8), np.zeros(2**27, np.uint8)
    with pytest.raises(KeyboardInterrupt):
        send_staged(source.ctypes.data, pinned.ctypes.data, source.size, interrupt)
    assert pinned[-1] and pinned[2**22 :].all()
