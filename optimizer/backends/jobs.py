"""Times an engine's whole job, from raw items to results, as `predict` runs it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, cycle, islice, repeat
from statistics import median
from typing import Any, NamedTuple

from optimizer.backends import timing
from optimizer.backends.engine import BuiltEngine
from optimizer.data.base import EXAMPLE
from optimizer.data.raw import RawDataSet
from optimizer.runtime import InputError
from optimizer.runtime.engines.runners import RunnerPool, load_runner
from optimizer.runtime.items import Item
from optimizer.runtime.job import JobSettings
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.predictors.chain import ChainPredictor, Stage
from optimizer.runtime.preprocess import Encoded, decoders
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import narrow_inputs

# The most items that one run takes. A GPU needs many windows to reach its pace.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 64, 8192
_FIRST_ITEMS, _RUN_SECONDS = 8, 0.3


class JobError(InputError):
    """The gates took a sample, and `predict` does not."""


class BuiltStage(NamedTuple):
    name: str
    engine: BuiltEngine
    processor: Processor
    job: JobSettings
    only: Sequence[str]


@dataclass(frozen=True)
class LoadedJob:
    engine: BuiltEngine
    runner: RunnerPool
    processor: Processor
    values: Sequence[Any]
    # The stages that run on its crops.
    later: Sequence[Stage] = ()
    # One for each decoder, since that may take time to start and hold memory.
    _processors: dict[tuple[str, float], Processor] = field(default_factory=dict)

    def predictor(self, job: JobSettings) -> Predictor:
        if (key := (job.decoder, job.max_shrink)) not in self._processors:
            self._processors[key] = Predictor.of_engine(self.processor, self.engine, self.runner, job).processor
        plain = Predictor.of_engine(self.processor, self.engine, self.runner, replace(job, decoder="pillow"))
        own = replace(plain, processor=self._processors[key])
        return ChainPredictor.of(own, self.later) if self.later else own

    def items(self, count: int) -> list[Item]:
        """Return so many of the data's items, from its start again if it has fewer."""
        return [Item(value, f"sample {number}") for number, value in enumerate(islice(cycle(self.values), count))]

    def call(self, job: JobSettings, count: int) -> Callable[[], None]:
        """Return a function that runs the job on so many items."""
        predictor, items = self.predictor(job), self.items(count)

        def run() -> None:
            for outcome in predictor.predict(items):
                if isinstance(outcome, InputError):
                    raise JobError(f"the job cannot be timed, since `predict` refuses a sample{EXAMPLE}{outcome}")

        return run

    def run_size(self, job: JobSettings) -> int:
        """Return how many items make a run that is long enough to time."""
        count, most = _FIRST_ITEMS, _MOST_ON_A_GPU if self.engine.definition.gpu else _MOST_ON_A_CPU
        while count < most and not self.engine.generation:
            seconds = min(timing.wall_clock(self.call(job, count))(1 if self.later else 2))
            if seconds > _RUN_SECONDS / 2:
                break
            count = min(count * 2 ** max(int(math.log2(_RUN_SECONDS / seconds)), 1), most)
        return count

    def stage_seconds(self, job: JobSettings, count: int) -> dict[str, float]:
        """Return the seconds an item that each stage takes by itself, with as many threads as it has in the job."""
        predictor = self.predictor(job)
        items = self.items(min(count, 2 * predictor.streams * predictor.window))
        runs = []
        with ThreadPoolExecutor(predictor.threads) as readers, ThreadPoolExecutor(predictor.streams) as streams:
            for _ in range(1 if self.engine.generation else 4):
                start = time.perf_counter()
                read = chain(*readers.map(predictor.read, predictor.parts(items)))
                pieces = (predictor.pieces(item) for item in read if isinstance(item, Encoded))
                encoded = dict(enumerate(chain.from_iterable(pieces)))
                groups = predictor.group(encoded)
                batches = list(streams.map(predictor.collate, groups, repeat(encoded)))
                call, prepared = predictor.call_for(crowded=len(groups) > 1), time.perf_counter()
                samples = list(streams.map(predictor.infer, batches, groups, repeat(call)))
                computed = time.perf_counter()
                list(streams.map(self.processor.task.results, samples))
                runs.append((prepared - start, computed - prepared, time.perf_counter() - computed))
        return {name: min(own) / len(items) for name, own in zip(timing.STAGES, zip(*runs, strict=True), strict=True)}


@contextmanager
def load_job(
    engine: BuiltEngine, processor: Processor, data: RawDataSet, later: Sequence[BuiltStage] = ()
) -> Iterator[LoadedJob]:
    """Load an engine so that it can run the job under any settings."""
    with ExitStack() as stack:

        def load(engine: BuiltEngine) -> RunnerPool:
            divisible = replace(engine, job=JobSettings(streams=2))
            return stack.enter_context(closing(RunnerPool(load_runner(divisible), engine.gpu_index)))

        stages = [
            Stage(s.name, Predictor.of_engine(s.processor, s.engine, load(s.engine), s.job), s.only) for s in later
        ]
        yield LoadedJob(engine, load(engine), processor, data.some_items(_MOST_ON_A_GPU), stages)


def with_decoder(data: RawDataSet, job: JobSettings, engine: BuiltEngine) -> RawDataSet:
    """Return the data set as the job reads it for this engine."""
    inputs = narrow_inputs(engine.inputs, engine.profiles)
    return data.with_preprocessor(decoders.with_decoder(data.build_preprocessor(), job, inputs, engine.gpu_index))


def time_jobs(calls: Sequence[Callable[[], None]], count: int, seconds: float | None) -> list[list[float]]:
    """Return the seconds an item, for each run of each job of `count` items. They take turns."""
    samples = timing.time_interleaved(list(map(timing.wall_clock, calls)), seconds=seconds or 0.2, warmup=0)
    return [[run / count for run in runs] for runs in samples]


def items_per_second(seconds: Sequence[float]) -> float:
    return 1 / median(seconds)
