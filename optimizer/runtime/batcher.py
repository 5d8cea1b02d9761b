"""Runs a job's stages side by side: threads read items while the engine runs the batches before them.

Items go in windows. A window is read in parts, grouped into batches, run, and put back in order. A few windows are
under way at a time, which bounds the memory.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain, islice
from threading import Event
from typing import Any, Protocol, TypeVar

from optimizer.runtime import InputError
from optimizer.runtime.grouping import Group
from optimizer.runtime.items import Item
from optimizer.runtime.preprocess import Encoded

# A window ends early if its items hold so many bytes, or if it has kept an idle engine waiting for so many seconds.
_WINDOW_BYTES, _PATIENCE = 2**26, 0.05

T = TypeVar("T")
R = TypeVar("R")
# An item's result, or what is wrong with the item.
Outcome = Any | InputError
# Says whether nobody waits for a batch any more.
Stopped = Callable[[], bool]


class Stages(Protocol):
    """A job. Several threads call it at once."""

    @property
    def threads(self) -> int:
        """How many threads read."""

    @property
    def streams(self) -> int:
        """How many batches run at once."""

    @property
    def window(self) -> int:
        """The most items in a window."""

    def read(self, items: Sequence[Item]) -> list[Encoded | InputError]: ...

    def count_tokens(self, item: Encoded) -> int:
        """Return how many tokens of the item the model reads."""

    def group(self, items: dict[int, Encoded]) -> list[Group]: ...

    def run(self, group: Group, items: dict[int, Encoded], *, crowded: bool, stopped: Stopped) -> list[Outcome]:
        """Return an outcome for each of the group's items. It is `crowded` if there is work for every stream."""


class WindowedStages(Stages, Protocol):
    def parts(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        """Divide a window among the threads that read."""


class Batcher:
    """Its threads start when there is work for them. `close` drops the work that has not begun, and does not wait."""

    def __init__(self, stages: WindowedStages) -> None:
        self._stages, self._stopped = stages, Event()
        # One more than the streams need is being read, and one is being taken by the caller.
        self._depth = stages.streams + 2
        self._windows = ThreadPoolExecutor(self._depth, "optimize-window")
        self._readers = ThreadPoolExecutor(stages.threads, "optimize-read")
        self._streams = ThreadPoolExecutor(stages.streams, "optimize-run")

    def process(self, items: Sequence[Item]) -> list[Outcome]:
        """Return the outcomes of one window. A lone item runs in the caller's thread."""
        stages, alone = self._stages, len(items) == 1
        outcomes: list[Outcome] = list(chain(*(map if alone else self._readers.map)(stages.read, stages.parts(items))))
        encoded = {place: item for place, item in enumerate(outcomes) if not isinstance(item, InputError)}
        groups = stages.group(encoded)
        crowded = len(items) >= stages.window or len(groups) >= max(stages.streams, 2)
        run = partial(stages.run, items=encoded, crowded=crowded, stopped=self._stopped.is_set)
        for group, results in zip(groups, (map if alone else self._streams.map)(run, groups), strict=True):
            for place, result in zip(group.places, results, strict=True):
                outcomes[place] = result
        return [
            item.blamed(found) if isinstance(found, InputError) else found
            for item, found in zip(items, outcomes, strict=True)
        ]

    def map(self, items: Iterable[Item], *, live: bool) -> Iterator[Outcome]:
        """Yield the outcomes in order. Items are taken in the caller's thread, and `live` ones may be slow to come."""
        pending: deque[Future[list[Outcome]]] = deque()
        window: list[Item] = []
        size, began, failure = 0, 0.0, None
        source = iter(items)
        while True:
            began = began if window else time.monotonic()
            try:
                window.append(next(source))
            except StopIteration:
                break
            except Exception as error:
                # The items that came before it still get their results.
                failure = error
                break
            size += window[-1].size
            starved = live and not pending and (took := time.monotonic() - began) > _PATIENCE
            if len(window) == self._stages.window or size >= _WINDOW_BYTES or starved:
                pending.append(self._windows.submit(self.process, window))
                window, size = [], 0
            if starved:
                # Once it asks for the next item, these results have to wait for that.
                wait(pending, took / 4)
            while pending and (len(pending) == self._depth or ((live or not window) and pending[0].done())):
                yield from pending.popleft().result()
        if window and not pending:
            yield from self.process(window)
        elif window:
            pending.append(self._windows.submit(self.process, window))
        while pending:
            yield from pending.popleft().result()
        if failure:
            raise failure

    def close(self) -> None:
        self._stopped.set()
        for pool in (self._windows, self._readers, self._streams):
            pool.shutdown(wait=False, cancel_futures=True)


def read_ahead(read: Callable[[T], R], parts: Iterable[T], threads: int) -> Iterator[R]:
    """Yield `read` of each part in order, with threads at the next few once the first has been taken."""
    rest = iter(parts)
    for first in islice(rest, 1):
        yield read(first)
    pool, pending = ThreadPoolExecutor(threads, "optimize-read"), deque[Future[R]]()
    try:
        for part in rest:
            pending.append(pool.submit(read, part))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
