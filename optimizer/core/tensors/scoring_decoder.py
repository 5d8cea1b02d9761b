"""Runs a generative model for the gates, which keep a few log-probabilities of each token in place of its logits."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from optimizer.runtime import Array, Feed, np
from optimizer.runtime.activations import log_softmax
from optimizer.runtime.generation import (
    GENERATED,
    IDS,
    LOGITS,
    MASK,
    POSITIONS,
    TOKEN_LOGPROBS,
    TOP_LOGPROBS,
    TOP_TOKENS,
)
from optimizer.runtime.generation.decoder import NEW_TOKENS, Decoder
from optimizer.runtime.generation.sampling import Sampler

_TOP_K = 128
# The gates have a decoder alone continue so many tokens of a text by so many.
_PREFIX, _CONTINUATION = 32, 16
# The check of the cache ends in so many single steps.
_STEPS = 4
# Its short text, and the most tokens and logits of its long one, whose one full pass must fit in memory.
_SHORT, _LONG, _MOST_LOGITS = 12, 1024, 2**26
_SAMPLER = Sampler(1.0, top_k=50, top_p=0.9, seed=0)


def _log_softmax32(logits: Array) -> Array:
    return log_softmax(logits.astype(np.float32))


def _top_tokens(top_logprobs: Array) -> tuple[Array, Array]:
    """Return each row's likeliest tokens and their log-probabilities, best first."""
    kept = min(_TOP_K, top_logprobs.shape[1])
    tokens = np.argpartition(top_logprobs, -kept, axis=1)[:, -kept:]
    tokens = np.take_along_axis(tokens, np.argsort(-np.take_along_axis(top_logprobs, tokens, 1), kind="stable"), 1)
    return tokens.astype(np.int32), np.maximum(np.take_along_axis(top_logprobs, tokens, 1), -1e4)


class ScoringDecoder(Decoder):
    def with_generated_text(self, feed: Feed) -> Feed:
        """Return the inputs of one call in which the model sees what it does while it generates."""
        ids = self.decoder_tokens(feed)[0]
        if self.settings.start is None or ids.shape[1] > 1:
            return feed | {self.settings.tokens: ids}
        with self.start(feed, NEW_TOKENS) as sequences:
            self.add_forced(sequences)
            ids = sequences.ids
            for tokens, _ in self.steps(sequences, NEW_TOKENS):
                ids = np.column_stack([ids, tokens])
                if np.isin(ids[:, 1:], self.settings.stop).any(axis=1).all():
                    break
        return feed | {self.settings.tokens: ids[:, : self.max_length]}

    def steps_until_stop(self, feed: Feed, most: int) -> Iterator[tuple[Array, Array]]:
        """Yield the steps that are not forced, with -1 for a row after the token that ends it."""
        with self.start(feed, most) as sequences:
            self.add_forced(sequences)
            ended = np.zeros(len(sequences), bool)
            for tokens, logits in self.steps(sequences, most):
                yield np.where(ended, -1, tokens), logits
                ended = ended | np.isin(tokens, self.settings.stop)
                if ended.all():
                    return

    def write_exactly(self, feed: Feed, most: int) -> list[list[int]]:
        """Return so many tokens for each text, or as many as there is room for, the way that `predict` does."""
        endless = replace(self, settings=replace(self.settings, stop=[], num_beams=1))
        with endless.start(feed, most) as sequences:
            endless.add_forced(sequences)
            *_, texts = endless.write(sequences, most)
        return texts

    def logits(self, feed: Feed) -> Feed:
        """Return the logits of one call. Padding has those of whatever token an engine puts there, so they are 0."""
        ids, mask = self.decoder_tokens(feed)
        return {LOGITS: np.where(mask[..., None] != 0, self.forward(feed, ids, mask)[LOGITS], 0)}

    def prefix(self, feed: Feed) -> Feed:
        """Return the start of each text, which the gates have a decoder alone continue."""
        if self.settings.start is not None:
            return feed
        ids, mask = self.decoder_tokens(feed)
        lengths = np.clip(mask.sum(axis=1, keepdims=True) // 2, 1, _PREFIX)
        return feed | {IDS: ids, MASK: mask * (mask.cumsum(axis=1) <= lengths)}

    def observe(self, feed: Feed) -> Feed:
        """Return the given text's log-probabilities, and what it generates. The shapes depend on `feed` alone."""
        ids, mask = self.decoder_tokens(feed)
        size, length = len(ids), ids.shape[1] - 1
        steps = _CONTINUATION if self.settings.start is None else min(NEW_TOKENS, self.max_length)
        logprobs, generated = np.ones((size, max(length, 1)), np.float32), np.full((size, steps), -1)
        shape = (size, max(length, 1) + steps, _TOP_K)
        top_tokens, top_logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        top_logprobs -= 1e4

        def keep(rows: int | slice, places: int | Array, logits: Array) -> Array:
            tokens, values = _top_tokens(found := _log_softmax32(logits))
            top_tokens[rows, places, : tokens.shape[1]], top_logprobs[rows, places, : tokens.shape[1]] = tokens, values
            return found

        for row, logits in enumerate(self.forward(feed, ids, mask)[LOGITS] if length else ()):
            if len(places := np.flatnonzero(mask[row, :-1] * mask[row, 1:])):
                found = keep(row, places, logits[places])
                logprobs[row, places] = found[np.arange(len(places)), ids[row, places + 1]]
        for step, (tokens, logits) in zip(count(), self.steps_until_stop(self.prefix(feed), steps)):
            generated[:, step] = tokens
            keep(slice(None), max(length, 1) + step, logits)
        return {TOKEN_LOGPROBS: logprobs, TOP_TOKENS: top_tokens, TOP_LOGPROBS: top_logprobs, GENERATED: generated}

    def cache_error(self, feed: Feed) -> float:
        """Return the KL divergence of decoding through the cache from one full pass, on the worst of three texts.

        One is short, one is long, and where the model takes positions, a short one has the last that it holds.
        """
        feed = {n: a[:2] for n, a in self.with_generated_text({n: a[:2] for n, a in feed.items()}).items()}
        short = min(_SHORT, self.max_length)
        error, vocabulary = self._cache_error(feed, short)
        errors = [error, self._cache_error(feed, min(self.max_length, _LONG, _MOST_LOGITS // (2 * vocabulary)))[0]]
        if any(tensor.name == POSITIONS for tensor in self.inputs):
            errors.append(self._cache_error(feed, short, self.max_length - short)[0])
        return max(errors) if self._device_chooses_alike(self.prefix(feed)) else np.inf

    def _device_chooses_alike(self, feed: Feed) -> bool:
        """Whether a device that chooses tokens by itself takes those that the host does, from the same kernels."""
        with self.start(feed, _CONTINUATION) as sequences:
            if not sequences.cache.chooses:
                return True
        ways = [self, replace(self, sampler=_SAMPLER)]
        on_host = [replace(way, runs_ahead=False).write_exactly(feed, _CONTINUATION) for way in ways]
        return on_host == [way.write_exactly(feed, _CONTINUATION) for way in ways]

    def _cache_error(self, feed: Feed, length: int, first_position: int = 0) -> tuple[float, int]:
        """Return the error on texts of `length` tokens, and the size of the vocabulary.

        The second of two rows is padded. The empty cache takes one token, most of the rest, and then single ones.
        """
        ids, mask = self.decoder_tokens(feed)
        ids = np.stack([np.resize(row[real != 0], length) for row, real in zip(ids, mask, strict=True)])
        mask = np.ones_like(ids)
        if self.settings.start is None:
            mask[1:, : length // 4] = 0
        ends = sorted({1, *range(max(length - _STEPS, 1), length + 1)})
        whole, errors = self.forward(feed, ids, mask, first_position)[LOGITS][:, np.subtract(ends, 1)], []
        with self.start(feed, length) as started:
            sequences = replace(started, first_position=first_position)
            for index, end in enumerate(ends):
                sequences.ids, sequences.mask = ids[:, :end], mask[:, :end]
                wanted, got = _log_softmax32(whole[:, index]), _log_softmax32(sequences.logits())
                errors += list((np.exp(wanted) * (wanted - got)).sum(axis=1)[mask[:, end - 1] != 0])
        return float(np.nan_to_num(np.mean(errors), nan=np.inf)), whole.shape[-1]
