"""Timing engines against each other, in short turns so that drift and noise fall on all alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from optimizer.core.options import AnyCase
from optimizer.core.storage.records import Record
from optimizer.runtime import np

# Runs something so many times, and returns the seconds that each took.
Timer = Callable[[int], list[float]]

Timing = Annotated[Literal["device", "end-to-end"], AnyCase]

ENGINE = "engine"
STAGES = ("preprocessing", ENGINE, "postprocessing")

_TURN_SECONDS = 0.025
_MIN_TURNS = 4
_DEFAULT_TURNS = 20
# Two loads of one engine differ by up to this share.
NOISE = 0.03
# A gain must show in this share of so many stretches of the time measured.
_STRETCHES, _MIN_WIN_SHARE = 10, 0.8


class Times(Record):
    """How long one batch takes."""

    p50_ms: float
    p90_ms: float
    p99_ms: float
    # Samples a second.
    throughput: float
    runs: int
    # The FP32 model's times on the same target, and its median over this one.
    fp32: Times | None = None
    speedup: float | None = None


class Measurement(Record):
    """An engine's times at one batch size."""

    batch: int
    shapes: dict[str, list[int]]
    end_to_end: Times
    # On a GPU: without the copies to and from it.
    device: Times | None = None
    # That of `times`.
    speedup: float | None = None
    # Of a model that generates.
    first_token_ms: float | None = None
    tokens_per_second: float | None = None

    # Thresholds apply to `end_to_end`, although there are times on the device.
    counts_copies: bool = False

    @property
    def times(self) -> Times:
        """The times that thresholds apply to."""
        return self.end_to_end if self.counts_copies else self.device or self.end_to_end


class Benchmark(Measurement):
    """What `benchmark` measured."""

    # What loading and running the engine adds: to the process on a CPU, and to the device on a GPU.
    memory_mb: float
    # At each of its `batch_sizes`.
    sweep: list[Measurement]
    # The whole job, from raw items to results. None if the data is arrays.
    items_per_second: float | None = None
    # The share of `preprocessing`, `engine` and `postprocessing` in the time that they take one after the other.
    stages: dict[str, float] = {}

    @property
    def bottleneck(self) -> str | None:
        """The stage that takes longest, if that is not the engine."""
        slowest = max(self.stages, key=self.stages.__getitem__, default=ENGINE)
        return None if slowest == ENGINE else slowest


class LayerTime(Record):
    """One kernel of a built engine."""

    name: str
    kind: str
    # The ONNX nodes that it computes. A conversion that the runtime has added has none.
    nodes: list[str]
    # The median.
    ms: float

    @property
    def title(self) -> str:
        return " + ".join(self.nodes) or self.name


def wall_clock(call: Callable[[], object]) -> Timer:
    def timer(count: int) -> list[float]:
        seconds = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        return seconds

    return timer


def time_interleaved(timers: Sequence[Timer], *, seconds: float | None, warmup: int) -> list[list[float]]:
    """Return each timer's samples, from about `seconds` in all. The order is reversed every round."""
    counts = [int(np.clip(_TURN_SECONDS / max(min(timer(warmup + 1)), 1e-7), 1, 200)) for timer in timers]
    samples: list[list[float]] = [[] for _ in timers]
    order = list(range(len(timers)))
    end = time.perf_counter() + (seconds or 1)
    turns = 0
    while turns < (_MIN_TURNS if seconds else _DEFAULT_TURNS) or time.perf_counter() < end:
        for index in order:
            samples[index] += timers[index](counts[index])
        order.reverse()
        turns += 1
    return samples


def clearly_faster(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether the first samples of `time_interleaved` beat the second by more than the noise, nearly throughout."""
    stretches = min(_STRETCHES, len(first), len(second))
    ours, theirs = ([np.median(part) for part in np.array_split(side, stretches)] for side in (first, second))
    return bool(np.median(first) * (1 + NOISE) < np.median(second) and np.less(ours, theirs).mean() >= _MIN_WIN_SHARE)


def summarize(seconds: Sequence[float], batch: int) -> Times:
    p50, p90, p99 = (float(np.percentile(seconds, rank)) * 1000 for rank in (50, 90, 99))
    return Times(p50_ms=p50, p90_ms=p90, p99_ms=p99, throughput=batch / float(np.mean(seconds)), runs=len(seconds))
