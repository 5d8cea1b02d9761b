"""Copies a large array into pinned memory on several threads. One core takes four times as long as the transfer."""

from collections.abc import Callable
from functools import cache
from itertools import cycle
from queue import SimpleQueue
from threading import Lock, Thread

from optimizer.runtime import Array

# Under this size, waking the threads takes longer than they save.
STAGED_FROM = 3 * 2**20
_PIECE, _THREADS = 2**21, 4


def _copy_pieces(pieces: SimpleQueue[tuple[Array, Array, Lock]]) -> None:
    while True:
        source, destination, copied = pieces.get()
        destination[:] = source
        del source, destination
        copied.release()


@cache
def _queues() -> list[SimpleQueue[tuple[Array, Array, Lock]]]:
    """Each thread has its own. An executor's threads wake one after another, which takes most of what they save."""
    queues = [SimpleQueue[tuple[Array, Array, Lock]]() for _ in range(_THREADS)]
    for queue in queues:
        Thread(target=_copy_pieces, args=(queue,), name="optimize-staging", daemon=True).start()
    return queues


def send_staged(source: Array, pinned: Array, send: Callable[[int, Array], None]) -> None:
    """Call `send` with each piece of an array of bytes, after its offset. All but the first are copies in `pinned`."""
    # The caller has a head start on the threads, and so takes a third more than each of three.
    size = min(_PIECE, len(source) * 3 // 13 + 1)
    own, staged = size * 4 // 3 + 1, []
    try:
        for start, queue in zip(range(own, len(source), size), cycle(_queues())):
            (copied := Lock()).acquire()
            queue.put((source[start : start + size], piece := pinned[start : start + size], copied))
            staged.append((start, piece, copied))
        send(0, source[:own])
        for start, piece, copied in staged:
            with copied:
                send(start, piece)
    finally:
        # After Ctrl-C or an error, `pinned` may be freed next.
        for _, _, copied in staged:
            copied.acquire()
