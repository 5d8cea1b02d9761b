"""Greedy decoding through a model's cache, and what gates keep of it in place of the logits."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from optimizer.errors import InputError
from optimizer.tensors import generation
from optimizer.tensors.arrays import Array, Feed
from optimizer.tensors.generation import (
    CHANCES,
    GENERATED,
    IDS,
    LIKELIEST,
    LIKELIHOODS,
    LOGITS,
    MASK,
    POSITIONS,
    Generation,
)
from optimizer.tensors.profiles import Profile
from optimizer.tensors.signature import Signature

_KEPT = 128
# The gates have a decoder alone continue so many tokens of a text by so many.
_PREFIX, _CONTINUATION = 32, 16
NEW_TOKENS = 128
# The check of the cache ends in so many single steps.
_STEPS = 4


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float32) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _likeliest(chances: Array) -> tuple[Array, Array]:
    """Of rows of log-probabilities, best first."""
    kept = min(_KEPT, chances.shape[1])
    tokens = np.argpartition(chances, -kept, axis=1)[:, -kept:]
    tokens = np.take_along_axis(tokens, np.argsort(-np.take_along_axis(chances, tokens, 1), kind="stable"), 1)
    return tokens.astype(np.int32), np.maximum(np.take_along_axis(chances, tokens, 1), -1e4)


def _padded_on_the_left(ids: Array, mask: Array) -> tuple[Array, Array]:
    order = np.argsort(mask != 0, axis=1, kind="stable")[:, -max(int((mask != 0).sum(axis=1).max()), 1) :]
    return np.take_along_axis(ids, order, 1), np.take_along_axis(mask, order, 1)


@dataclass(frozen=True)
class Decoder:
    run: Callable[[Feed], Feed]
    inputs: Signature
    settings: Generation
    profiles: Sequence[Profile] = ()

    @property
    def room(self) -> int:
        """The most tokens that the decoder takes in all."""
        spans = (profile[self.settings.tokens]["max"][1] for profile in self.profiles)
        return min(max(spans, default=self.settings.context), self.settings.context)

    def _call(self, feed: Feed, ids: Array, mask: Array, outputs: Feed | None = None) -> Feed:
        """Read `ids` after what `outputs` hold. `mask` covers both."""
        given = feed | {
            self.settings.tokens: ids,
            POSITIONS: np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :],
        }
        if self.settings.start is None:
            given[MASK] = mask
        if outputs:
            given |= {t.name: outputs[generation.present(t.name)] for t in generation.cache(self.inputs)}
        return self.run({t.name: np.ascontiguousarray(given[t.name], t.dtype) for t in self.inputs})

    def _text(self, feed: Feed) -> tuple[Array, Array]:
        """The decoder's tokens that `feed` holds, and which of them are not padding."""
        ids = feed[self.settings.tokens].copy()
        if self.settings.start is None:
            return ids, feed.get(MASK, np.ones_like(ids))
        ids[:, 0] = self.settings.start
        ended = np.isin(ids, self.settings.stop) & (np.arange(ids.shape[1]) > 0)
        return ids, (ended.cumsum(axis=1) - ended == 0).astype(np.int64)

    def _chosen(self, logits: Array, step: int) -> Array:
        settings = self.settings
        if step < len(settings.forced):
            allowed = np.array(settings.forced[step])
            return np.asarray(allowed[logits[:, allowed].argmax(axis=1)])
        if barred := settings.suppress + (settings.suppress_first if step == len(settings.forced) else []):
            logits = logits.copy()
            logits[:, barred] = -np.inf
        return np.asarray(logits.argmax(axis=1))

    def steps(self, feed: Feed) -> Iterator[tuple[Array, Array]]:
        """Each row's next token with its logits, for as long as there is room. The forced ones come first."""
        ids, mask = self._text(feed)
        ids, mask = _padded_on_the_left(ids, mask) if self.settings.start is None else (ids[:, :1], mask[:, :1])
        outputs = None
        for step in range(self.room - ids.shape[1] + 1):
            outputs = self._call(feed, ids, mask, outputs)
            logits = outputs[LOGITS][:, -1]
            ids = self._chosen(logits, step)[:, None]
            mask = np.column_stack([mask, np.ones_like(ids)])
            yield ids[:, 0], logits

    def _until_stopped(self, feed: Feed, most: int) -> Iterator[tuple[Array, Array]]:
        """The steps that are not forced, with -1 for a row that has ended. Its last token is the one that ends it."""
        ended, skipped = np.zeros(len(feed[self.settings.tokens]), bool), len(self.settings.forced)
        for tokens, logits in islice(self.steps(feed), skipped, skipped + most):
            yield np.where(ended, -1, tokens), logits
            ended = ended | np.isin(tokens, self.settings.stop)
            if ended.all():
                return

    def generate(self, feed: Feed, most: int | None = None) -> Feed:
        """Without `most`, a text ends where it must. With it, the room for so many tokens is insisted on."""
        if self.settings.start is None:
            used = int(self._text(feed)[1].sum(axis=1).max())
        else:
            used = 1 + len(self.settings.forced)
        if used + (most or 1) - 1 > self.room:
            raise InputError(
                f"a prompt of {used} tokens and {most or 1} new ones are more than the {self.room} that the engine "
                "holds. Shorten the prompt, lower `max_new_tokens`, or build with a longer profile."
            )
        usual = NEW_TOKENS if self.settings.start is None else self.room
        return {GENERATED: np.column_stack([tokens for tokens, _ in self._until_stopped(feed, most or usual)])}

    def continued(self, feed: Feed) -> Feed:
        """The inputs of one call in which the model sees what it does while it generates."""
        ids = self._text(feed)[0]
        if self.settings.start is None or ids.shape[1] > 1:
            return feed | {self.settings.tokens: ids}
        for tokens, _ in islice(self.steps(feed), NEW_TOKENS):
            ids = np.column_stack([ids, tokens])
            if np.isin(ids[:, 1:], self.settings.stop).any(axis=1).all():
                break
        return feed | {self.settings.tokens: ids[:, : self.room]}

    def prefix(self, feed: Feed) -> Feed:
        """The start of each text, which the gates have a decoder alone continue."""
        if self.settings.start is not None:
            return feed
        ids, mask = self._text(feed)
        lengths = np.clip(mask.sum(axis=1, keepdims=True) // 2, 1, _PREFIX)
        return feed | {IDS: ids, MASK: mask * (mask.cumsum(axis=1) <= lengths)}

    def observe(self, feed: Feed) -> Feed:
        """How likely it finds the given text, and what it generates. The shapes depend on `feed` alone."""
        ids, mask = self._text(feed)
        size, length = len(ids), ids.shape[1] - 1
        steps = _CONTINUATION if self.settings.start is None else min(NEW_TOKENS, self.room)
        likelihoods, generated = np.ones((size, max(length, 1)), np.float32), np.full((size, steps), -1)
        likeliest, chances = (
            np.zeros((size, max(length, 1) + steps, _KEPT), dtype) for dtype in (np.int32, np.float32)
        )
        chances -= 1e4

        def keep(rows: int | slice, places: int | Array, logits: Array) -> Array:
            tokens, values = _likeliest(found := _log_softmax(logits))
            likeliest[rows, places, : tokens.shape[1]], chances[rows, places, : tokens.shape[1]] = tokens, values
            return found

        for row, logits in enumerate(self._call(feed, ids, mask)[LOGITS] if length else ()):
            if len(places := np.flatnonzero(mask[row, :-1] * mask[row, 1:])):
                found = keep(row, places, logits[places])
                likelihoods[row, places] = found[np.arange(len(places)), ids[row, places + 1]]
        for step, (tokens, logits) in zip(count(), self._until_stopped(self.prefix(feed), steps)):
            generated[:, step] = tokens
            keep(slice(None), max(length, 1) + step, logits)
        return {LIKELIHOODS: likelihoods, LIKELIEST: likeliest, CHANCES: chances, GENERATED: generated}

    def cache_error(self, feed: Feed, length: int) -> float:
        """The KL divergence of decoding through the cache from one full pass, on texts of `length` tokens.

        The second of two rows is padded. The empty cache takes one token, most of the rest, and then single ones.
        """
        feed = {name: array[:2] for name, array in self.continued({n: a[:2] for n, a in feed.items()}).items()}
        ids, mask = self._text(feed)
        ids = np.stack([np.resize(row[real != 0], length) for row, real in zip(ids, mask, strict=True)])
        mask = np.ones_like(ids)
        if self.settings.start is None:
            mask[1:, : length // 4] = 0
        ends = sorted({1, *range(max(length - _STEPS, 1), length + 1)})
        whole, outputs, errors = self._call(feed, ids, mask)[LOGITS][:, np.subtract(ends, 1)], None, []
        for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            outputs = self._call(feed, ids[:, start:end], mask[:, :end], outputs)
            wanted, got = _log_softmax(whole[:, index]), _log_softmax(outputs[LOGITS][:, -1])
            errors += list((np.exp(wanted) * (wanted - got)).sum(axis=1)[mask[:, end - 1] != 0])
        return float(np.nan_to_num(np.mean(errors), nan=np.inf))
