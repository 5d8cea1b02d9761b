"""Writes texts with a model, through its KV cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from optimizer.runtime import Array, Feed, InputError, Signature, np
from optimizer.runtime.generation import MASK, GenerationConfig, beams, cache_inputs, prompt_inputs
from optimizer.runtime.generation.cache import Model, open_cache
from optimizer.runtime.generation.rules import apply_rules, has_rules
from optimizer.runtime.generation.sampling import Sampler
from optimizer.runtime.generation.sequences import Sequences, token_inputs
from optimizer.runtime.profiles import Profile

NEW_TOKENS = 128
# Texts share a batch while their cache stays under this.
_CACHE_BYTES = 2**32


def _pad_left(ids: Array, mask: Array) -> tuple[Array, Array]:
    order = np.argsort(mask != 0, axis=1, kind="stable")[:, -max(int((mask != 0).sum(axis=1).max()), 1) :]
    return np.take_along_axis(ids, order, 1), np.take_along_axis(mask, order, 1)


def join_rows(rows: Sequence[Sequence[int] | Array]) -> Array:
    """Return texts of different lengths as one array, with -1 after each one's last token."""
    width = max(map(len, rows))
    return np.array([[*row, *[-1] * (width - len(row))] for row in rows], np.int64)


@dataclass(frozen=True)
class Decoder:
    runner: Model
    inputs: Signature
    settings: GenerationConfig
    profiles: Sequence[Profile] = ()
    # With none, the best token is taken, or the best beam.
    sampler: Sampler | None = None
    # Whether a text is over, given its new tokens.
    is_stopped: Callable[[list[int]], bool] | None = None
    # Called before each call of the model, to raise if the job has been stopped.
    check: Callable[[], None] = lambda: None
    # Whether a device that can choose the tokens does so.
    runs_ahead: bool = True

    @property
    def max_length(self) -> int:
        """The most tokens that the decoder takes in all."""
        spans = (profile[self.settings.tokens]["max"][1] for profile in self.profiles)
        return min(max(spans, default=self.settings.context), self.settings.context)

    @property
    def searches_beams(self) -> bool:
        return self.settings.num_beams > 1 and not self.sampler

    def forward(self, feed: Feed, ids: Array, mask: Array, first_position: int = 0) -> Feed:
        """Run the model on whole texts, in one call."""
        given = feed | token_inputs(self.settings, ids, mask, first_position)
        return self.runner.run({t.name: np.ascontiguousarray(given[t.name], t.dtype) for t in self.inputs})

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

    def prompt_lengths(self, feed: Feed) -> Array:
        """Return how many tokens each text has before it chooses its first."""
        return np.asarray(self._prompts(feed)[1].sum(axis=1) + len(self.settings.forced))

    @contextmanager
    def start(self, feed: Feed, most: int) -> Iterator[Sequences]:
        """Yield the prompts of `feed`, with a cache that has room for `most` tokens after the forced ones."""
        ids, mask = self._prompts(feed)
        changing = token_inputs(self.settings, ids, mask)
        fixed = {name: np.ascontiguousarray(array) for name, array in feed.items() if name not in changing}
        capacity = min(ids.shape[1] + len(self.settings.forced) + most, self.max_length)
        self.check()
        with closing(open_cache(self.runner, self.inputs, fixed, capacity)) as cache:
            yield Sequences(cache, self.settings, ids, mask, self.check)

    def add_forced(self, sequences: Sequences) -> None:
        """Add the tokens that a text must begin with, each the best of its choices."""
        for choices in map(np.array, self.settings.forced):
            best = sequences.logits()[:, choices].argmax(axis=1) if len(choices) > 1 else [0] * len(sequences)
            sequences.add(choices[best])

    def scores(self, sequences: Sequences, row: int, step: int, most: int) -> Array:
        """Return a row's scores for its next token, under the model's rules."""
        logits: Array = sequences.logits()[row]
        return (
            apply_rules(self.settings, logits, sequences.text(row), step, most) if has_rules(self.settings) else logits
        )

    def _choose(self, sequences: Sequences, sampler: Sampler | None, step: int, most: int) -> Array:
        scores = sequences.logits()
        if has_rules(self.settings):
            scores = np.stack([self.scores(sequences, row, step, most) for row in range(len(sequences))])
        if sampler is None:
            return np.asarray(scores.argmax(axis=1))
        return np.array([sampler.draw(own, row, step) for row, own in enumerate(scores)])

    def _room(self, sequences: Sequences, most: int) -> int:
        return min(most, self.max_length - sequences.ids.shape[1] + 1)

    def steps(self, sequences: Sequences, most: int) -> Iterator[tuple[Array, Array]]:
        """Yield each row's best next token with its logits, past any that ends it, for as long as there is room."""
        for step in range(self._room(sequences, most)):
            yield (tokens := self._choose(sequences, None, step, most)), sequences.logits()
            sequences.add(tokens)

    def write(self, sequences: Sequences, most: int) -> Iterator[list[list[int]]]:
        """Yield each text's new tokens so far, whenever there are more. The lists grow in place."""
        if self.searches_beams:
            yield beams.search(self.settings, sequences, most)
            return
        sampler = self.sampler and self.sampler.for_prompts(list(map(sequences.text, range(len(sequences)))))
        texts: list[list[int]] = [[] for _ in range(len(sequences))]
        # The text of each row of the batch, or None once it has ended.
        rows: list[list[int] | None] = list(texts)
        ahead = self.runs_ahead and sequences.cache.chooses and not has_rules(self.settings)
        step, room = 0, self._room(sequences, most)
        chosen: Iterator[Array] | None = None
        while step < room and any(text is not None for text in rows):
            if sequences.cache.shrinks and None in rows:
                going = [row for row, text in enumerate(rows) if text is not None]
                sequences.keep(np.array(going))
                rows = [rows[row] for row in going]
                sampler = sampler and replace(sampler, seeds=[sampler.seeds[row] for row in going])
            if ahead and step:
                chosen = chosen or sequences.run_ahead(room - step, sampler, step)
                tokens = next(chosen)
            else:
                sequences.add(tokens := self._choose(sequences, sampler, step, most)[:, None])
            step += tokens.shape[1]
            rows = [text if self.extend(text, new) else None for text, new in zip(rows, tokens.tolist(), strict=True)]
            yield texts

    def extend(self, text: list[int] | None, tokens: list[int]) -> bool:
        """Add tokens to a text, up to one that ends it. Return whether it goes on."""
        if text is None:
            return False
        for token in tokens:
            text.append(token)
            if token in self.settings.stop:
                return False
        return not (self.is_stopped and self.is_stopped(text))

    def token_limit(self, used: int, asked: int | None, usual: int | None = None) -> int:
        """Return how many tokens may follow a prompt. Where a number is `asked` for, there must be room for it.

        `usual` takes the place of `usual_new_tokens`.
        """
        settings, room = self.settings, self.max_length - used + 1
        if asked and asked > room and settings.start is not None:
            raise InputError(f"`max_new_tokens` is {asked}, and the engine writes at most {room}. Lower it.")
        if (asked or 1) > room:
            raise InputError(
                f"a prompt of {used} tokens and {asked or 1} new ones are more than the {self.max_length} that the "
                "engine holds. Shorten the prompt, lower `max_new_tokens`, or build with a longer profile."
            )
        usual = (usual or settings.usual_new_tokens or NEW_TOKENS) if settings.start is None else room
        most = asked or settings.max_new_tokens or (settings.max_length - used if settings.max_length else usual)
        if most < 1:
            raise InputError(f"a prompt of {used} tokens fills the model's own `max_length`. Give `max_new_tokens`.")
        return min(most, room)

    @property
    def most_cached(self) -> int:
        """How many tokens the caches of all texts may hold."""
        cache = ((t.shape, np.dtype(t.dtype).itemsize) for t in cache_inputs(self.inputs) if t.shape)
        return _CACHE_BYTES // sum(int(shape[1]) * int(shape[3]) * size for shape, size in cache)

    def most_texts(self, length: int) -> int:
        """Return how many texts share a batch, if each attends to so many tokens, an encoder's included."""
        rows = self.most_cached // length
        rows = min(rows, max((profile[self.settings.tokens]["max"][0] for profile in self.profiles), default=rows))
        return max(rows // (self.settings.num_beams if self.searches_beams else 1), 1)

    def stream(self, feed: Feed, asked: int | None = None) -> Iterator[list[list[int]]]:
        """Yield each text's new tokens so far, whenever there are more. `asked` is the most for one text."""
        lengths = self.prompt_lengths(feed)
        limits = np.array([self.token_limit(int(used), asked) for used in lengths])
        if not (self.settings.max_length or self.settings.max_new_tokens or self.settings.usual_new_tokens):
            # A release that stores no limit ends a batch when its longest text fills the engine.
            limits[:] = limits.min()
        found: list[list[int]] = [[] for _ in limits]
        source = 0 if self.settings.start is None else max(feed[t.name].shape[-1] for t in prompt_inputs(self.inputs))
        for most in np.unique(limits).tolist():
            alike = np.flatnonzero(limits == most)
            size = self.most_texts(int(lengths[alike].max()) + most + source)
            for rows in np.split(alike, range(size, len(alike), size)):
                with self.start({name: array[rows] for name, array in feed.items()}, most) as sequences:
                    self.add_forced(sequences)
                    for texts in self.write(sequences, most):
                        for row, text in zip(rows.tolist(), texts, strict=True):
                            found[row] = text
                        yield found

    def generate(self, feed: Feed, asked: int | None = None) -> list[list[int]]:
        """Return each text's new tokens."""
        *_, texts = self.stream(feed, asked)
        return texts
