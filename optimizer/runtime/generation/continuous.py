"""Continuous batching: texts with settings of their own join a batch that is under way, and leave it as they end."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from optimizer.runtime import Feed, np
from optimizer.runtime.generation import beams
from optimizer.runtime.generation.decoder import Decoder
from optimizer.runtime.generation.sampling import Sampler

# A batch's cache is as long as its longest text. It may hold so many tokens, or so many times what its texts need.
_SMALL_CACHE, _MOST_PADDED = 8192, 1.5


@dataclass(eq=False)
class Text:
    # It has the text's own sampler and stop strings.
    decoder: Decoder
    # How many tokens come before the new ones, and the most new ones.
    used: int
    most: int
    tokens: list[int] = field(default_factory=list)
    # False once it has ended, or nobody waits for it.
    going: bool = True
    # It ended with a stop token or string, and not at `most`.
    complete: bool = False
    sampler: Sampler | None = None

    def extend(self, tokens: list[int]) -> None:
        self.complete = not self.decoder.extend(self.tokens, tokens)
        self.going = not self.complete and len(self.tokens) < self.most


def capacity_for(texts: Sequence[Text]) -> int:
    """Return how many columns a batch of these texts may come to. A text's last token is never read."""
    return max(t.used + len(t.tokens) for t in texts) + max(t.most - len(t.tokens) for t in texts) - 1


def fit_together(texts: Sequence[Text]) -> bool:
    decoder, capacity = texts[0].decoder, capacity_for(texts)
    if len(texts) * capacity > max(_SMALL_CACHE, _MOST_PADDED * sum(text.used + text.most for text in texts)):
        return False
    # One search has one limit.
    kinds = {text.decoder.searches_beams and text.most for text in texts}
    return len(kinds) == 1 and capacity <= decoder.max_length and len(texts) <= decoder.most_texts(capacity)


class TextBatch:
    """Texts that `fit_together`, with a row of `feed` each. One thread uses it, and closes it."""

    def __init__(self, decoder: Decoder, feed: Feed, texts: Sequence[Text], *, pads: bool) -> None:
        self._decoder, self.texts = decoder, list(texts)
        with ExitStack() as opened:
            self._sequences = opened.enter_context(decoder.start(feed, max(text.most for text in texts)))
            decoder.add_forced(self._sequences)
            self.close = opened.pop_all().close
        self._appends = pads and decoder.settings.start is None and self._sequences.cache.appends
        for row, text in enumerate(texts):
            text.sampler = text.decoder.sampler and text.decoder.sampler.for_prompts([self._sequences.text(row)])

    @property
    def going(self) -> list[Text]:
        return [text for text in self.texts if text.going]

    def _drop_ended(self) -> None:
        if len(going := self.going) < len(self.texts):
            self._sequences.keep(np.flatnonzero([text.going for text in self.texts]))
            self.texts = going

    def _choose(self, row: int, text: Text) -> int:
        if not text.going:
            return 0
        scores = self._decoder.scores(self._sequences, row, step := len(text.tokens), text.most)
        text.extend([text.sampler.draw(scores, 0, step) if text.sampler else int(scores.argmax())])
        return text.tokens[-1]

    def advance(self) -> None:
        """Add a token to each text, or read part of a long prompt. A search of beams runs to its end."""
        sequences, first = self._sequences, self.texts[0]
        if first.decoder.searches_beams:
            for text, tokens in zip(self.texts, beams.search(sequences.settings, sequences, first.most), strict=True):
                text.extend(tokens)
                text.going = False
            return
        if sequences.cache.shrinks:
            self._drop_ended()
        sequences.read()
        if not sequences.unread:
            sequences.add(np.array([self._choose(row, text) for row, text in enumerate(self.texts)]))

    def absorb(self, other: Self) -> bool:
        """Take over the texts of another batch, if both have read their prompts and all fit. Returns whether it did."""
        texts = self.going + other.going
        if not (self._appends and all(text.tokens for text in texts) and fit_together(texts)):
            return False
        self._drop_ended()
        other._drop_ended()
        self._sequences.append(other._sequences, max(t.used + len(t.tokens) for t in texts), capacity_for(texts))
        self.texts, other.texts = texts, []
        return True
