"""A batch of texts that grow together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from optimizer.runtime import Array, Feed, np
from optimizer.runtime.generation import POSITIONS, GenerationConfig
from optimizer.runtime.generation.cache import Cache, pad_left
from optimizer.runtime.generation.sampling import Sampler

# A long prompt is read so many tokens at a time, since attention's memory grows with their square.
_CHUNK = 256


def token_inputs(settings: GenerationConfig, ids: Array, mask: Array, first_position: int = 0) -> Feed:
    """Return the decoder's inputs for `ids`, which are the last of the tokens that `mask` covers."""
    positions = np.maximum(mask.cumsum(axis=1)[:, -ids.shape[1] :] + (first_position - 1), first_position)
    return {settings.tokens: ids, settings.mask: mask, POSITIONS: positions}


@dataclass
class Sequences:
    """The texts are padded on the left. The model reads new tokens only when logits are asked for."""

    cache: Cache
    settings: GenerationConfig
    ids: Array
    mask: Array
    # Called before each call of the model, to raise if the job has been stopped.
    check: Callable[[], None]
    first_position: int = 0
    # How many columns the cache holds, and the logits after the last of them.
    _read: int = 0
    _logits: Array | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def text(self, row: int) -> list[int]:
        return list(self.ids[row, self.mask[row] != 0].tolist())

    def add(self, tokens: Array) -> None:
        """Add a token to each text, or a row of several."""
        tokens = tokens.reshape(len(tokens), -1)
        self.ids = np.concatenate([self.ids, tokens], axis=1)
        self.mask = np.concatenate([self.mask, np.ones(tokens.shape, self.mask.dtype)], axis=1)

    def _next_inputs(self) -> Feed:
        self.check()
        start, self._read = self._read, min(self._read + _CHUNK, self.ids.shape[1])
        ids, mask = self.ids[:, start : self._read], self.mask[:, : self._read]
        return token_inputs(self.settings, ids, mask, self.first_position)

    @property
    def unread(self) -> int:
        return int(self.ids.shape[1]) - self._read

    def read(self) -> None:
        """Make one call of the model, which may leave the rest of a long prompt `unread`."""
        self._logits = self.cache.step(self._next_inputs())

    def logits(self) -> Array:
        """Return the logits of each text's next token."""
        while self.unread:
            self.read()
        assert self._logits is not None
        return self._logits

    def run_ahead(self, count: int, sampler: Sampler | None, step: int) -> Iterator[Array]:
        """Yield the last `count` tokens of each text, as the cache chooses them. Only one so far may be unread."""
        for tokens in self.cache.run_ahead(self._next_inputs(), count, sampler, step):
            yield tokens
            self.check()

    def keep(self, rows: Array) -> None:
        """Go on with these texts, in this order. One may be named several times."""
        self.cache.keep(rows)
        self.ids, self.mask = self.ids[rows], self.mask[rows]
        self._logits = None if self._logits is None else self._logits[rows]

    def append(self, other: Self, width: int, capacity: int) -> None:
        """Take on the texts of another batch, all padded to `width`. Each must have just one token `unread`."""
        self.cache.append(other.cache, width - 1, capacity)
        self.ids = np.concatenate([pad_left(each.ids, width, axis=1) for each in (self, other)])
        self.mask = np.concatenate([pad_left(each.mask, width, axis=1) for each in (self, other)])
        self._read, self._logits = width - 1, None
