"""What runs an engine, and how several threads share it."""

from __future__ import annotations

from collections.abc import Callable
from queue import Empty, LifoQueue
from threading import Lock
from typing import Protocol

from optimizer.tensors.arrays import Feed

_MOST_AT_ONCE = 8


class Runner(Protocol):
    def run(self, feed: Feed) -> Feed:
        """The outputs are the caller's. On a GPU, they stay there if any input is a `DeviceArray`."""

    def resident(self, feed: Feed) -> Callable[[int], list[float]] | None:
        """On a GPU: put `feed` there, and return a function that times so many runs with no copies."""
        return None

    def fork(self) -> Runner | None:
        """One that another thread may call meanwhile, which may be this one. None if calls must take turns."""
        return None

    def close(self) -> None: ...


class Shared(Runner):
    """Gives each call a runner that is idle, and makes another where all are busy."""

    def __init__(self, first: Runner) -> None:
        self._all, self._forking = [first], Lock()
        self._idle: LifoQueue[Runner] = LifoQueue()
        self._idle.put(first)

    def _take(self) -> Runner:
        try:
            return self._idle.get_nowait()
        except Empty:
            with self._forking:
                if len(self._all) < _MOST_AT_ONCE and (another := self._all[0].fork()):
                    self._all.append(another)
                    return another
        return self._idle.get()

    def run(self, feed: Feed) -> Feed:
        runner = self._take()
        try:
            return runner.run(feed)
        finally:
            self._idle.put(runner)

    def close(self) -> None:
        for runner in dict.fromkeys(reversed(self._all)):
            runner.close()
