"""Copies a large array into pinned memory on several threads. One core takes four times as long as the transfer.

It works on addresses, since every line that holds Python's lock here delays the other threads.
"""

from collections.abc import Callable
from ctypes import memmove
from functools import cache
from itertools import cycle
from queue import SimpleQueue
from threading import Thread

# Under this size, waking the threads takes longer than they save.
STAGED_FROM = 2**22
_PIECE, _THREADS = 2**21, 4
# Its destination, source and size. Then the list and the queue that are told when it has been copied.
_Piece = tuple[int, int, int, list[int], SimpleQueue[int]]


def _copy_pieces(pieces: SimpleQueue[_Piece]) -> None:
    while True:
        destination, source, size, finished, unsent = pieces.get()
        memmove(destination, source, size)
        finished.append(destination)
        unsent.put(destination)


@cache
def _queues() -> list[SimpleQueue[_Piece]]:
    """Each thread has its own. An executor's threads wake one after another, which takes most of what they save."""
    queues = [SimpleQueue[_Piece]() for _ in range(_THREADS)]
    for queue in queues:
        Thread(target=_copy_pieces, args=(queue,), name="optimize-staging", daemon=True).start()
    return queues


def send_staged(source: int, pinned: int, size: int, send: Callable[[int, int, int], object]) -> None:
    """Call `send` with the offset, address and size of each piece. All but the first are copies within `pinned`."""
    # The caller has a head start on the threads, and so takes half as much again as each of three.
    piece = min(_PIECE, size * 2 // 9 + 1)
    own, finished, unsent, queued = piece * 3 // 2 + 1, list[int](), SimpleQueue[int](), 0
    try:
        for start, queue in zip(range(own, size, piece), cycle(_queues())):
            queue.put((pinned + start, source + start, min(piece, size - start), finished, unsent))
            queued += 1
        send(0, source, own)
        for _ in range(queued):
            start = unsent.get() - pinned
            send(start, pinned + start, min(piece, size - start))
    finally:
        # After Ctrl-C or an error, either memory may be freed next.
        while len(finished) < queued:
            unsent.get()
