import numpy as np
import pytest

from optimizer.runtime.engines.staging import STAGED_FROM, send_staged


@pytest.mark.parametrize("size", [STAGED_FROM, 4_816_896, 4_816_897, 30_000_001])
def test_every_byte_is_sent_once(size):
    source, sent = np.random.default_rng(0).integers(0, 256, size, np.uint8), {}
    send_staged(source, np.zeros_like(source), lambda start, piece: sent.update({start: piece.tobytes()}))
    assert b"".join(sent.values()) == source.tobytes()
    assert list(sent) == np.cumsum([0, *map(len, sent.values())])[:-1].tolist() and len(sent) >= 4


def test_no_thread_writes_after_an_interruption():
    def interrupt(start, piece):
        raise KeyboardInterrupt

    source = np.ones(2**27, np.uint8)
    with pytest.raises(KeyboardInterrupt):
        send_staged(source, pinned := np.zeros_like(source), interrupt)
    assert pinned[-1] and pinned[2**22 :].all()
