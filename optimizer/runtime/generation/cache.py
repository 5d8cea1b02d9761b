"""What a decoder has read of a batch of texts, and the calls that add to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, Self

from optimizer.runtime import Array, Feed, Signature, np
from optimizer.runtime.generation import LOGITS, LOGITS_START, POSITIONS, cache_inputs, present

if TYPE_CHECKING:
    from optimizer.runtime.generation.sampling import Sampler


class Model(Protocol):
    """What generating needs of a `Runner`."""

    def run(self, feed: Feed) -> Feed: ...

    def to_device(self, array: Array) -> Array: ...

    def take_rows(self, array: Array, rows: Array) -> Array: ...

    def open_cache(self, fixed: Feed, capacity: int) -> Cache | None: ...


def pad_left(array: Array, size: int, axis: int) -> Array:
    """Return it with so many places along an axis. Zeros are added at the start, or what is there is cut."""
    kept = array[(slice(None),) * axis + (slice(-size, None),)]
    return np.pad(kept, [(size - kept.shape[axis] if each == axis else 0, 0) for each in range(array.ndim)])


class Cache:
    """Feeds each call's keys and values to the next, wherever the runner leaves them. One thread uses it at a time.

    `fixed` has an empty cache, and the inputs that stay the same for a text, such as an encoder's outputs.
    """

    # Whether a step takes less time once rows are dropped, whether it has `run_ahead`, and whether it can `append`.
    shrinks, chooses, appends = True, False, False

    def __init__(self, runner: Model, inputs: Signature, fixed: Feed) -> None:
        self._runner, self._types = runner, {tensor.name: np.dtype(tensor.dtype) for tensor in inputs}
        self._past = {t.name: runner.to_device(fixed[t.name].astype(t.dtype)) for t in cache_inputs(inputs)}
        names = {LOGITS_START, *self._types} - self._past.keys()
        self._fixed = {name: array for name, array in fixed.items() if name in names}
        first = next(iter(self._past.values()))
        self.shrinks = isinstance(first, np.ndarray)
        # A model that is told no positions may count columns, which must then stay where they are.
        self.appends = self.shrinks and POSITIONS in self._types
        # The row of `fixed` that each row began as.
        self._origins = np.arange(len(first))

    def _typed(self, feed: Feed) -> Feed:
        return {name: np.ascontiguousarray(a, self._types[name]) for name, a in feed.items() if name in self._types}

    def step(self, feed: Feed) -> Array:
        """Read new tokens, given with their positions and the mask of all so far. Return the last one's logits."""
        outputs = self._runner.run(self._fixed | self._past | self._typed(feed))
        self._past = {name: outputs[present(name)] for name in self._past}
        return outputs[LOGITS][:, -1]

    def run_ahead(self, feed: Feed, count: int, sampler: Sampler | None, step: int) -> Iterator[Array]:
        """Read one token, and yield the `count` that follow, a few columns at a time. Only `close` may follow."""
        raise NotImplementedError

    def _take(self, arrays: Feed, rows: Array) -> Feed:
        return {name: self._runner.take_rows(array, rows) for name, array in arrays.items()}

    def _keep_fixed(self, rows: Array) -> None:
        # Beams change places at every step, and an encoder's outputs are the same for all those of one text.
        if not np.array_equal(origins := self._origins[rows], self._origins):
            self._fixed |= self._take({name: a for name, a in self._fixed.items() if name != LOGITS_START}, rows)
            self._origins = origins

    def keep(self, rows: Array) -> None:
        """Go on with these rows, in this order. One may be named several times."""
        self._keep_fixed(rows)
        self._past = self._take(self._past, rows)

    def append(self, other: Self, length: int, capacity: int) -> None:
        """For a decoder alone: copy another's rows after its own. The mask of them all has `length` columns now."""
        self._origins = np.arange(len(self._origins) + len(other._origins))
        self._append_past(other, length, capacity)

    def _append_past(self, other: Self, length: int, capacity: int) -> None:
        for name in self._past:
            self._past[name] = np.concatenate([pad_left(each._past[name], length, axis=2) for each in (self, other)])

    def close(self) -> None:
        self._past = self._fixed = {}


def open_cache(runner: Model, inputs: Signature, fixed: Feed, capacity: int) -> Cache:
    """Return the runner's own kind of cache if it has one, for texts of up to `capacity` tokens."""
    return runner.open_cache(fixed, capacity) or Cache(runner, inputs, fixed)
