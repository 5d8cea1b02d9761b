"""Greedy decoding through a model's KV cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from optimizer.runtime import Array, Feed, InputError, Signature, generation, np
from optimizer.runtime.generation import GENERATED, LOGITS, MASK, POSITIONS, GenerationConfig
from optimizer.runtime.profiles import Profile

NEW_TOKENS = 128


def _pad_left(ids: Array, mask: Array) -> tuple[Array, Array]:
    order = np.argsort(mask != 0, axis=1, kind="stable")[:, -max(int((mask != 0).sum(axis=1).max()), 1) :]
    return np.take_along_axis(ids, order, 1), np.take_along_axis(mask, order, 1)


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

    def _choose(self, logits: Array, step: int) -> Array:
        settings = self.settings
        if step < len(settings.forced):
            allowed = np.array(settings.forced[step])
            return np.asarray(allowed[logits[:, allowed].argmax(axis=1)])
        if barred := settings.suppress + (settings.suppress_first if step == len(settings.forced) else []):
            logits = logits.copy()
            logits[:, barred] = -np.inf
        return np.asarray(logits.argmax(axis=1))

    def steps(self, feed: Feed) -> Iterator[tuple[Array, Array]]:
        """Yield each row's next token with its logits, for as long as there is room. The forced ones come first."""
        ids, mask = self.decoder_tokens(feed)
        ids, mask = _pad_left(ids, mask) if self.settings.start is None else (ids[:, :1], mask[:, :1])
        outputs = None
        for step in range(self.max_length - ids.shape[1] + 1):
            outputs = self.forward(feed, ids, mask, outputs)
            logits = outputs[LOGITS][:, -1]
            ids = self._choose(logits, step)[:, None]
            mask = np.column_stack([mask, np.ones_like(ids)])
            yield ids[:, 0], logits

    def steps_until_stop(self, feed: Feed, most: int) -> Iterator[tuple[Array, Array]]:
        """Yield the steps that are not forced, with -1 for a row after the token that ends it."""
        ended, skipped = np.zeros(len(feed[self.settings.tokens]), bool), len(self.settings.forced)
        for tokens, logits in islice(self.steps(feed), skipped, skipped + most):
            yield np.where(ended, -1, tokens), logits
            ended = ended | np.isin(tokens, self.settings.stop)
            if ended.all():
                return

    def generate(self, feed: Feed, most: int | None = None) -> Feed:
        """Return the new tokens, with -1 after a row's last. With `most`, there must be room for so many tokens."""
        if self.settings.start is None:
            used = int(self.decoder_tokens(feed)[1].sum(axis=1).max())
        else:
            used = 1 + len(self.settings.forced)
        if used + (most or 1) - 1 > self.max_length:
            raise InputError(
                f"a prompt of {used} tokens and {most or 1} new ones are more than the {self.max_length} that the "
                "engine holds. Shorten the prompt, lower `max_new_tokens`, or build with a longer profile."
            )
        usual = NEW_TOKENS if self.settings.start is None else self.max_length
        return {GENERATED: np.column_stack([tokens for tokens, _ in self.steps_until_stop(feed, most or usual)])}
