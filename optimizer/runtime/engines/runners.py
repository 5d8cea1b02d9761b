"""Loads an engine's runner, joins an encoder to its decoder, and lets several threads share one."""

from collections.abc import Callable, Iterator, Sequence
from threading import Condition, local
from typing import Any, Self, TypeVar

from optimizer.runtime import Array, EngineError, Feed, generation, plugins
from optimizer.runtime.engines import Engine, Runner, cuda
from optimizer.runtime.generation.cache import Cache, open_cache
from optimizer.runtime.job import MAX_STREAMS

T = TypeVar("T")


def load_runner(engine: Engine) -> Runner:
    engine.require_host()
    return join_stages(engine, plugins.resolve(engine.definition.runner, f"the runner of {engine.backend}"))


def join_stages(engine: Engine, load_stage: Callable[[Engine], Runner]) -> Runner:
    """Return a runner of the whole engine, given a way to load each of its `stages`."""
    return _EncoderDecoder(engine.stages, load_stage) if engine.graphs else load_stage(engine)


class FunctionRunner(Runner):
    """A model that is only a function, such as a reference."""

    def __init__(self, call: Callable[[Feed], Feed]) -> None:
        self._call = call

    def run(self, feed: Feed) -> Feed:
        return self._call(feed)


class _EncoderDecoder(Runner):
    """Runs as the one graph that both were cut from. A text's first call, whose cache is empty, runs the encoder."""

    def __init__(self, stages: Sequence[Engine], load_stage: Callable[[Engine], Runner]) -> None:
        self._stages = stages
        self.runners = [RunnerPool(load_stage(stage)) for stage in stages]
        self._thread = local()
        self.input_errors = self.runners[0].input_errors

    def _encode(self, feed: Feed) -> Feed:
        return self.runners[0].run({tensor.name: feed[tensor.name] for tensor in self._stages[0].inputs})

    def run(self, feed: Feed) -> Feed:
        decoder = self._stages[1]
        if not feed[generation.cache_inputs(decoder.inputs)[0].name].size:
            self._thread.encoded = self._encode(feed)
        given = generation.with_decoder_mask(feed) | self._thread.encoded
        return self.runners[1].run({tensor.name: given[tensor.name] for tensor in decoder.inputs})

    def open_cache(self, fixed: Feed, capacity: int) -> Cache:
        (encoder, decoder), inputs = self.runners, self._stages[1].inputs
        fixed = fixed | self._encode({t.name: encoder.to_device(fixed[t.name]) for t in self._stages[0].inputs})
        return open_cache(decoder, inputs, fixed, capacity)

    def fork(self) -> Runner:
        return self

    def close(self) -> None:
        for runner in self.runners:
            runner.close()


class RunnerPool(Runner):
    """Gives each call a runner that is idle, and forks another where all are busy. `close` waits for those calls."""

    def __init__(self, first: Runner, gpu_index: int | None = None) -> None:
        self._gpu_index = gpu_index
        self.input_errors = first.input_errors
        self._all, self._idle = [first], [first]
        self._changed = Condition()
        self._closed = False
        self._divided: dict[int, RunnerPool | None] = {}

    def require_open(self) -> None:
        if self._closed:
            raise EngineError("the engine is closed. Use it within its `with` block, or load it again.")

    @property
    def stages(self) -> Sequence[Runner]:
        """A runner for each of the engine's `stages`."""
        return self._all[0].runners if isinstance(self._all[0], _EncoderDecoder) else [self]

    def _take(self) -> Runner:
        with self._changed:
            self.require_open()
            if not self._idle and len(self._all) < MAX_STREAMS and (another := self._all[0].fork()):
                self._all.append(another)
                return another
            self._changed.wait_for(lambda: self._idle or self._closed)
            self.require_open()
            return self._idle.pop()

    def call(self, function: Callable[[Runner], T]) -> T:
        """Return the function of an idle runner, on its GPU."""
        with cuda.using(self._gpu_index):
            runner = self._take()
            try:
                return function(runner)
            finally:
                with self._changed:
                    self._idle.append(runner)
                    self._changed.notify_all()

    def run(self, feed: Feed) -> Feed:
        return self.call(lambda runner: runner.run(feed))

    def to_device(self, array: Array) -> Array:
        return self.call(lambda runner: runner.to_device(array))

    def take_rows(self, array: Array, rows: Array) -> Array:
        return self.call(lambda runner: runner.take_rows(array, rows))

    def open_cache(self, fixed: Feed, capacity: int) -> Cache | None:
        cache = self.call(lambda runner: runner.open_cache(fixed, capacity))
        return cache and _PooledCache(self, cache)

    def for_streams(self, streams: int) -> Runner | None:
        with self._changed:
            self.require_open()
            if streams not in self._divided:
                runner = self._all[0].for_streams(streams)
                self._divided[streams] = RunnerPool(runner, self._gpu_index) if runner else None
            return self._divided[streams]

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for pool in filter(None, self._divided.values()):
                pool.close()
            self._changed.wait_for(lambda: len(self._idle) == len(self._all))
            runners, self._all, self._idle = self._all, [], []
        with cuda.using(self._gpu_index):
            for runner in dict.fromkeys(reversed(runners)):
                runner.close()


class _PooledCache(Cache):
    """Makes each step a call of the pool, so that `close` waits for it, and none follows."""

    def __init__(self, pool: RunnerPool, cache: Cache) -> None:
        self._pool, self._cache = pool, cache
        self.shrinks, self.chooses, self.appends = cache.shrinks, cache.chooses, cache.appends

    def step(self, feed: Feed) -> Array:
        return self._pool.call(lambda _: self._cache.step(feed))

    def run_ahead(self, *arguments: Any, **options: Any) -> Iterator[Array]:
        pieces = self._cache.run_ahead(*arguments, **options)
        while (tokens := self._pool.call(lambda _: next(pieces, None))) is not None:
            yield tokens

    def keep(self, rows: Array) -> None:
        self._pool.call(lambda _: self._cache.keep(rows))

    def append(self, other: Self, length: int, capacity: int) -> None:
        self._pool.call(lambda _: self._cache.append(other._cache, length, capacity))

    def close(self) -> None:
        self._cache.close()
