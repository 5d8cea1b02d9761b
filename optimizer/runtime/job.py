"""How a release runs its whole job, from raw items to results. `tune` measures these settings."""

from typing import Literal, Self

from optimizer.runtime.batching import DEFAULT_BATCH
from optimizer.runtime.cpu import cores
from optimizer.runtime.settings import Count, Settings

ImageDecoder = Literal["pillow", "opencv", "nvjpeg"]
MAX_STREAMS, MAX_THREADS = 8, 16
# A larger engine is not loaded a second time, unless `tune` has found that to pay.
_LOADED_TWICE_BYTES = 2**28
_LONGEST = 2**13


def length_buckets(steps: int) -> tuple[int, ...]:
    """Return lengths that are multiples of 8, with up to so many from each power of two to the next."""
    octaves = (2**power for power in range(3, _LONGEST.bit_length() - 1))
    return (*(n for low in octaves for n in range(low, 2 * low, max(low // steps, 8))), _LONGEST)


class JobSettings(Settings):
    # The most items in a batch. The engine's profiles may allow fewer.
    batch_size: Count = DEFAULT_BATCH
    # The most tokens in a batch of texts, padding included, unless one text has more.
    tokens: Count = 1024
    # The lengths that texts are padded to. With none, a batch is as long as its longest text.
    buckets: tuple[int, ...] = ()
    # Pad a short batch to a power of two. A GPU's libraries prepare for each new shape, which takes many runs' time.
    pad_batches: bool = False
    # How many batches run at once. On a CPU, they divide its cores between them.
    streams: Count = 1
    # How many threads read items. A host with fewer cores uses fewer of both.
    threads: Count = 4
    # What decodes and resizes JPEGs.
    decoder: ImageDecoder = "pillow"
    # The most that the gates saw an image shrunk by, with that decoder.
    max_shrink: float = 1

    @classmethod
    def untuned(cls, *, gpu: bool, generates: bool, size: int) -> Self:
        """Return the settings of an engine of `size` bytes that no `tune` has measured."""
        if generates:
            return cls(batch_size=64, tokens=2**15, threads=2) if gpu else cls(tokens=4096)
        if gpu:
            return cls(batch_size=256, tokens=16384, buckets=length_buckets(2), pad_batches=True, streams=4, threads=2)
        return cls(batch_size=32, streams=min(cores(), 4) if size <= _LOADED_TWICE_BYTES else 1)
