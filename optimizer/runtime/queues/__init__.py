"""The queue between a server and a job: items of many callers join into batches, and none waits for company.

Requests take turns to have an item read. A stream that is free runs a batch around the oldest read item. So
batches grow only while the engine is busy, and a lone item is read and run by one thread.
"""

from bisect import bisect
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from threading import Lock, RLock, Thread
from typing import Any

from optimizer.runtime import InputError
from optimizer.runtime.batcher import Outcome, Stages
from optimizer.runtime.items import Item
from optimizer.runtime.preprocess import Encoded

_MOST_READ_AT_ONCE, _READY_FOR_EACH_UNREAD = 32, 8


@dataclass(eq=False)
class Request:
    """One caller's items. The first bad one fails it, and the rest are dropped."""

    # Only the items of requests with the very same one share a batch.
    stages: Stages
    items: Sequence[Item]
    # The queue's threads call it with the request once it is over, and with an item's place and more of its text.
    notify: Callable[[Any], object] = lambda event: None
    streams_text: bool = False
    results: dict[int, Any] = field(default_factory=dict)
    # How many tokens the model read.
    tokens: int = 0
    error: Exception | None = None
    over: bool = False
    # How many of its items have been taken to be read.
    taken: int = 0

    @property
    def ordered(self) -> list[Any]:
        return [self.results[place] for place in range(len(self.items))]


@dataclass(eq=False)
class Entry:
    """One item of a request."""

    request: Request
    place: int
    encoded: Encoded = Encoded(None, None)  # noqa: RUF009  It is immutable.


def encoded_items(entries: Sequence[Entry]) -> dict[int, Encoded]:
    return {place: entry.encoded for place, entry in enumerate(entries)}


class RequestQueue:
    """`check` sees each item before it is read, and may raise an InputError. `count` is told each batch's size."""

    def __init__(
        self, stages: Stages, check: Callable[[Any], None], count: Callable[[int], None], streams: int = 0
    ) -> None:
        self._stages, self._check, self._count, self._lock = stages, check, count, RLock()
        # What each idle thread waits on. The last to have worked is woken first, since its caches are warm.
        self._idle: list[Lock] = []
        self._threads, self._streams = stages.threads, streams or stages.streams
        self._unread: deque[Request] = deque()
        self._ready: list[Entry] = []
        # What each thread that reads has taken.
        self._reading: list[list[Entry]] = []
        # How many items are unread, and how many threads run batches.
        self._waiting = self._running = 0
        self._closed = False
        workers = range(self._threads + self._streams)
        self._workers = [Thread(target=self._work, name="optimize-serve", daemon=True) for _ in workers]
        for worker in self._workers:
            worker.start()

    @property
    def depth(self) -> int:
        """How many items are in no batch yet."""
        return self._waiting + self._held

    @property
    def _held(self) -> int:
        """How many items are read or being read. A window bounds that, and so their memory."""
        return len(self._ready) + sum(map(len, self._reading))

    def put(self, request: Request) -> None:
        """Add a request, which must have an item."""
        with self._lock:
            self._unread.append(request)
            self._waiting += len(request.items)
            self._wake()

    def cancel(self, request: Request) -> None:
        """Drop its items. A batch that nobody waits for stops at its next call of the engine."""
        with self._lock:
            if not request.over:
                request.over = True
                self._ready = [entry for entry in self._ready if entry.request is not request]
                if left := len(request.items) - request.taken:
                    self._unread.remove(request)
                    self._waiting -= left
                self._wake()

    def close(self) -> None:
        """Wait for the threads. Every request must be over."""
        with self._lock:
            self._closed = True
            while self._idle:
                self._wake()
        for worker in self._workers:
            worker.join()

    def _settle(self, entry: Entry, outcome: Outcome) -> None:
        with self._lock:
            if (request := entry.request).over:
                return
            if isinstance(outcome, Exception):
                item = request.items[entry.place]
                request.error = item.blamed(outcome) if isinstance(outcome, InputError) else outcome
                self.cancel(request)
            else:
                request.results[entry.place] = outcome
                request.over = len(request.results) == len(request.items)
            if not request.over:
                return
        request.notify(request)

    def _attempt(self, work: Callable[[list[Entry]], None], entries: list[Entry]) -> None:
        """Do the work. If that raises, each entry has another try by itself, so that only the one to blame fails."""
        try:
            return work(entries)
        except CancelledError:
            return None
        except Exception as error:
            if len(entries) == 1:
                return self._settle(entries[0], error.with_traceback(None))
        for entry in entries:
            if not entry.request.over:
                self._attempt(work, [entry])
        return None

    def _can_read(self) -> bool:
        # Items that are read in a run wake one thread, and find the decoder's code in the processor's cache.
        due = self._waiting > len(self._ready) // _READY_FOR_EACH_UNREAD and self._held <= self._stages.window // 2
        return due and len(self._reading) < self._threads

    def _has_work(self) -> bool:
        return self._closed or self._can_read() or (bool(self._ready) and self._running < self._streams)

    def _take_unread(self) -> list[Entry]:
        size = min(-(-self._waiting // self._threads), self._stages.window - self._held, _MOST_READ_AT_ONCE)
        unread, stages, taken = self._unread, self._unread[0].stages, list[Entry]()
        while len(taken) < size and unread[0].stages is stages:
            taken.append(Entry(request := unread.popleft(), request.taken))
            request.taken += 1
            if request.taken < len(request.items):
                unread.append(request)
        self._waiting -= len(taken)
        return taken

    def _read(self, entries: list[Entry]) -> None:
        stages, items = entries[0].request.stages, [entry.request.items[entry.place] for entry in entries]
        for item in items:
            self._check(item.value)
        outcomes = stages.read(items)
        with self._lock:
            for entry, found in zip(entries, outcomes, strict=True):
                if isinstance(found, InputError):
                    self._settle(entry, found)
                elif not entry.request.over:
                    entry.encoded = found
                    entry.request.tokens += stages.count_tokens(found)
                    self._ready.append(entry)

    def _take_batch(self) -> list[Entry]:
        """Return the oldest item, with as many of the nearest in length as make one batch."""
        stages, oldest = self._ready[0].request.stages, self._ready[0].encoded
        if len(self._ready) == 1:
            return [self._ready.pop()]
        alike = [entry for entry in self._ready if entry.request.stages is stages and entry.encoded.form == oldest.form]
        # A shorter text pads only its own row, and a longer one every other.
        alike.sort(key=lambda entry: (abs(entry.encoded.tokens - oldest.tokens), entry.encoded.tokens))
        counts = range(1, min(len(alike), stages.group({0: oldest})[0].limit) + 1)
        batch = alike[: bisect(counts, 1, key=lambda count: len(stages.group(encoded_items(alike[:count]))))]
        for entry in batch:
            self._ready.remove(entry)
        return batch

    def _run(self, entries: list[Entry]) -> None:
        stages, items = entries[0].request.stages, encoded_items(entries)
        crowded = self._running > 1 or self.depth > 0
        for group in stages.group(items):
            self._count(len(group.places))
            outcomes = stages.run(group, items, crowded=crowded, stopped=partial(_are_over, entries))
            for place, outcome in zip(group.places, outcomes, strict=True):
                self._settle(entries[place], outcome)

    def _unlocked(self, work: Callable[[list[Entry]], None], entries: list[Entry]) -> None:
        self._wake()
        self._lock.release()
        try:
            self._attempt(work, entries)
        finally:
            self._lock.acquire()

    def _work_once(self) -> None:
        if self._can_read():
            self._reading.append(entries := self._take_unread())
            self._unlocked(self._read, entries)
            self._reading.remove(entries)
        else:
            self._running += 1
            self._unlocked(self._run, self._take_batch())
            self._running -= 1

    def _wake(self) -> None:
        if self._idle and self._has_work():
            self._idle.pop().release()

    def _work(self) -> None:
        (woken := Lock()).acquire()
        while not self._closed:
            with self._lock:
                while self._has_work():
                    if self._closed:
                        return
                    self._work_once()
                self._idle.append(woken)
            woken.acquire()


def _are_over(entries: Sequence[Entry]) -> bool:
    return all(entry.request.over for entry in entries)
