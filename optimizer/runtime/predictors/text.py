"""The job of a model that writes text: a call's options, stop strings and streaming."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

from optimizer.runtime import Feed, InputError
from optimizer.runtime.generation import GENERATED
from optimizer.runtime.generation.decoder import Decoder, join_rows
from optimizer.runtime.generation.sampling import Sampler
from optimizer.runtime.grouping import Group
from optimizer.runtime.items import Item
from optimizer.runtime.predictor import Call, Predictor, checked_count, explain_failure
from optimizer.runtime.preprocess import Encoded, Preprocessor
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.tasks.generative import GenerativeTask

# Under this, every token but the best has no chance.
_COLDEST = 1e-6


def _checked_number(name: str, value: Any, most: float, way: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise InputError(f"`{name}` is {value!r}. Give a number {way}.")
    return float(value)


def _checked_stops(given: Any) -> tuple[str, ...]:
    stops = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"`stop` is {given!r}. Give a text that is not empty, or a list of them.")
    return tuple(stops)


def before_stop(text: str, stops: Sequence[str]) -> str:
    """Return the text before the stop string that is complete first, so that no later token changes the result."""
    found = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    return text[: min(found)[1]] if found else text


def _unsettled(text: str, stops: Sequence[str]) -> int:
    """Return how many of its last characters may be the start of a stop string."""
    return max((size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size])), default=0)


@dataclass(frozen=True)
class TextPredictor(Predictor):
    max_new_tokens: int | None = None
    # For a queue: how many tokens are written if neither the caller nor the model says.
    usual_tokens: int | None = None
    sampler: Sampler | None = None
    stops: tuple[str, ...] = ()

    def with_options(self, *, top_k: Any = ..., **options: Any) -> Self:
        assert self.generation is not None
        names = ("max_new_tokens", "temperature", "top_p", "seed", "stop")
        most, temperature, top_p, seed, stop = (options.pop(name, None) for name in names)
        top_k = self.generation.top_k or None if top_k is ... else top_k
        top_p = self.generation.top_p if top_p is None else top_p
        sampler = Sampler(
            0 if temperature is None else _checked_number("temperature", temperature, 1e6, "from 0"),
            0 if top_k is None else checked_count("top_k", top_k),
            1 if top_p is None else _checked_number("top_p", top_p, 1, "from 0 to 1"),
            None if seed is None else checked_count("seed", seed, 0),
        )
        return replace(
            super().with_options(**options),
            max_new_tokens=None if most is None else checked_count("max_new_tokens", most),
            sampler=sampler if sampler.temperature >= _COLDEST else None,
            stops=() if stop is None else _checked_stops(stop),
        )

    @cached_property
    def _preprocessor(self) -> Preprocessor:
        """A data set's `max_length` cuts the texts that the gates read. A prompt has all the room of the engine."""
        own = self.processor.preprocessor
        if not isinstance(own, TextPreprocessor) or (self.generation and self.generation.start is not None):
            return own
        return own.uncut

    @property
    def _task(self) -> GenerativeTask:
        if not isinstance(task := self.processor.task, GenerativeTask):
            raise InputError(f"the task `{task.name}` gives no text, which `stop` and `stream` need.")
        return task

    def _encode(self, values: Sequence[Any]) -> list[Encoded]:
        found = super()._encode(values)
        if any(isinstance(item.value, tuple) and not item.tokens for item in found):
            raise InputError("it has no tokens. Give a text to go on from.")
        return found

    def decoder(self, call: Call) -> Decoder:
        assert self.generation is not None

        def is_stopped(tokens: list[int]) -> bool:
            text = self._task.text_of(tokens)
            return any(stop in text for stop in self.stops)

        described = call.runner, self.inputs, self.generation, self.profiles
        return Decoder(*described, self.sampler, is_stopped if self.stops else None, call.check)

    def _outputs(self, feed: Feed, call: Call) -> Feed:
        with explain_failure(self.runner, feed):
            return {GENERATED: join_rows(self.decoder(call).generate(feed, self.max_new_tokens))}

    def _results(self, group: Group, items: Mapping[int, Encoded], call: Call) -> list[Any]:
        texts = super()._results(group, items, call)
        return [before_stop(text, self.stops) for text in texts] if self.stops else texts

    def settled_text(self, tokens: list[int], *, whole: bool) -> str:
        """Return as much of a text as no later token can change. A `whole` one has no later token."""
        written = self._task.text_of(tokens) if whole else self._task.settled_text(tokens)
        text = before_stop(written, self.stops)
        return text if whole or text != written else text[: len(text) - _unsettled(text, self.stops)]

    def _write(self, item: Encoded) -> Generator[str, None, None]:
        """Yield the item's text so far."""
        feed, tokens = self.collate(self.group({0: item})[0], {0: item}).feed, list[int]()
        with explain_failure(self.runner, feed):
            for tokens, *_ in self.decoder(Call(self.runner)).stream(feed, self.max_new_tokens):
                yield self.settled_text(tokens, whole=False)
        yield self.settled_text(tokens, whole=True)

    def stream(self, item: Item) -> Generator[str, None, None]:
        sent = 0
        try:
            for text in self._write(self._encode([item.value])[0]):
                if len(text) > sent:
                    yield text[sent:]
                    sent = len(text)
        except InputError as error:
            raise item.blamed(error) from error
