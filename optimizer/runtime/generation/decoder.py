"""Decoding through a model's KV cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from optimizer.runtime import Array, Feed, InputError, Signature, generation, np
from optimizer.runtime.batching import run_batched
from optimizer.runtime.generation import GENERATED, LOGITS, MASK, POSITIONS, GenerationConfig, beams
from optimizer.runtime.generation.rules import apply_rules
from optimizer.runtime.profiles import Profile

NEW_TOKENS = 128


def _pad_left(ids: Array, mask: Array) -> tuple[Array, Array]:
    order = np.argsort(mask != 0, axis=1, kind="stable")[:, -max(int((mask != 0).sum(axis=1).max()), 1) :]
    return np.take_along_axis(ids, order, 1), np.take_along_axis(mask, order, 1)


def join_rows(rows: Sequence[Sequence[int] | Array]) -> Array:
    """Return texts of different lengths as one array, with -1 after each one's last token."""
    width = max(map(len, rows))
    return np.array([[*row, *[-1] * (width - len(row))] for row in rows], np.int64)


@dataclass(frozen=True)
class Decoder:
    run: Callable[[Feed], Feed]
    inputs: Signature
    settings: GenerationConfig
    profiles: Sequence[Profile] = ()

    @property
    def max_length(self) -> int:
        """The most tokens that the decoder takes in all."""
        spans = (profile[self.settings.tokens]["max"][1] for profile in self.profiles)
        return min(max(spans, default=self.settings.context), self.settings.context)

    def forward(self, feed: Feed, ids: Array, mask: Array, outputs: Feed | None = None) -> Feed:
        """Run the model on `ids`, after the cache that `outputs` hold. `mask` covers both."""
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
        given = feed | {self.settings.tokens: ids, POSITIONS: positions}
        if self.settings.start is None:
            given[MASK] = mask
        if outputs:
            given |= {t.name: outputs[generation.present(t.name)] for t in generation.cache_inputs(self.inputs)}
        return self.run({t.name: np.ascontiguousarray(given[t.name], t.dtype) for t in self.inputs})

    def decoder_tokens(self, feed: Feed) -> tuple[Array, Array]:
        """Return the decoder's tokens that `feed` holds, and which of them are not padding."""
        ids = feed[self.settings.tokens].copy()
        if self.settings.start is None:
            return ids, feed.get(MASK, np.ones_like(ids))
        ids[:, 0] = self.settings.start
        ended = np.isin(ids, self.settings.stop) & (np.arange(ids.shape[1]) > 0)
        return ids, (ended.cumsum(axis=1) - ended == 0).astype(np.int64)

    def _prompts(self, feed: Feed) -> tuple[Array, Array]:
        ids, mask = self.decoder_tokens(feed)
        return _pad_left(ids, mask) if self.settings.start is None else (ids[:, :1], mask[:, :1])

    def _choose(self, logits: Array, text: list[int], step: int, most: int | None) -> int:
        forced = self.settings.forced
        if step < len(forced):
            return forced[step][int(logits[forced[step]].argmax())]
        return int(apply_rules(self.settings, logits, text, step - len(forced), most).argmax())

    def steps(self, feed: Feed, most: int | None = None) -> Iterator[tuple[Array, Array]]:
        """Yield each row's best next token with its logits, for as long as there is room. Forced ones come first."""
        ids, mask = self._prompts(feed)
        texts, outputs = [row[real != 0].tolist() for row, real in zip(ids, mask, strict=True)], None
        for step in range(self.max_length - ids.shape[1] + 1):
            outputs = self.forward(feed, ids, mask, outputs)
            logits = outputs[LOGITS][:, -1]
            for text, row in zip(texts, logits, strict=True):
                text.append(self._choose(row, text, step, most))
            ids = np.array([text[-1:] for text in texts])
            mask = np.column_stack([mask, np.ones_like(ids)])
            yield ids[:, 0], logits

    def steps_until_stop(self, feed: Feed, most: int) -> Iterator[tuple[Array, Array]]:
        """Yield the steps that are not forced, with -1 for a row after the token that ends it."""
        ended, skipped = np.zeros(len(feed[self.settings.tokens]), bool), len(self.settings.forced)
        for tokens, logits in islice(self.steps(feed, most), skipped, skipped + most):
            yield np.where(ended, -1, tokens), logits
            ended = ended | np.isin(tokens, self.settings.stop)
            if ended.all():
                return

    def _search_beams(self, feed: Feed, most: int) -> list[int]:
        """Return the new tokens of a feed of one row."""
        forced = [int(tokens[0]) for tokens, _ in islice(self.steps(feed), len(self.settings.forced))]
        prompt = [*self._prompts(feed)[0][0].tolist(), *forced]
        tiled = {name: array.repeat(self.settings.num_beams, axis=0) for name, array in feed.items()}
        decoder = replace(self, run=partial(run_batched, self.run, inputs=self.inputs, profiles=self.profiles))
        outputs: Feed = {}

        def advance(texts: list[list[int]], parents: Array) -> Array:
            ids, cache = np.array(texts), {name: array[parents] for name, array in outputs.items()}
            outputs.update(decoder.forward(tiled, ids[:, -1:] if cache else ids, np.ones_like(ids), cache))
            return outputs.pop(LOGITS)[:, -1]

        return beams.search(self.settings, advance, prompt, most)

    def _token_limit(self, used: int, asked: int | None) -> int:
        """Return how many tokens may follow a prompt. Where a number is `asked` for, there must be room for it."""
        settings, room = self.settings, self.max_length - used + 1
        if (asked or 1) > room:
            raise InputError(
                f"a prompt of {used} tokens and {asked or 1} new ones are more than the {self.max_length} that the "
                "engine holds. Shorten the prompt, lower `max_new_tokens`, or build with a longer profile."
            )
        usual = NEW_TOKENS if settings.start is None else room
        most = asked or settings.max_new_tokens or (settings.max_length - used if settings.max_length else usual)
        if most < 1:
            raise InputError(f"a prompt of {used} tokens fills the model's own `max_length`. Give `max_new_tokens`.")
        return min(most, room)

    def generate(self, feed: Feed, most: int | None = None) -> Feed:
        """Return the new tokens, with -1 after a row's last."""
        lengths = self._prompts(feed)[1].sum(axis=1) + len(self.settings.forced)
        limits = np.array([self._token_limit(int(used), most) for used in lengths])
        if not (self.settings.max_length or self.settings.max_new_tokens):
            # A release that stores no limit ends a batch when its longest text fills the engine.
            limits[:] = limits.min()
        found: dict[int, list[int]] = {}
        for limit in np.unique(limits).tolist():
            rows = np.flatnonzero(limits == limit).tolist()
            if self.settings.num_beams > 1:
                found |= {row: self._search_beams({n: a[[row]] for n, a in feed.items()}, limit) for row in rows}
            else:
                steps = self.steps_until_stop({name: array[rows] for name, array in feed.items()}, limit)
                found |= zip(rows, np.column_stack([tokens for tokens, _ in steps]).tolist(), strict=True)
        return {GENERATED: join_rows([found[row] for row in sorted(found)])}
