"""`calibrate`: one streaming pass over the data, for every method and target at once."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from optimizer.api import Artifact, Context, Options, Pass, Setting, Uses
from optimizer.data import Batch
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Feed
from optimizer.tensors.signature import Signature
from optimizer.tuning import devices

if TYPE_CHECKING:
    from calibration.statistics import Statistics

STATISTICS = "statistics.npz"
# Enough to notice a gate that reads the same samples, and few enough that memory stays flat.
_REMEMBERED = 4096


class CalibrateOptions(Options):
    data: str = "calibration"
    """The data set to read."""
    device: devices.DeviceOption = "auto"
    """Where the model runs. `auto` is the GPU if a target needs one and onnxruntime-gpu is installed."""


def prepare(options: CalibrateOptions, setting: Setting) -> Uses:
    device = devices.resolve(options.device, setting)
    data = {"calibration": setting.data_set(options.data)}
    return Uses(data=data, device=device.name, facts={"device": device.kind}, require=device.require)


def _halves(batch: Batch, inputs: Signature) -> list[Batch]:
    """Equalisation is fitted to some batches and tested on others, so one batch alone will not do."""
    size = feeds.batch_size(batch.feed)
    free = all(t.shape and isinstance(t.shape[0], str) and len(batch.feed[t.name]) == size for t in inputs)
    parts = (0, 1) if free and size > 1 else ()
    return [Batch({name: array[part::2].copy() for name, array in batch.feed.items()}) for part in parts] or [batch]


def run(options: CalibrateOptions, context: Context) -> None:
    devices.wake(context.facts["device"])
    from calibration import half
    from calibration.quantize import int8
    from calibration.statistics.collect import collect

    model, inputs, data = context.load_model(), context.inputs["model"].inputs, context.data["calibration"]
    fingerprints: list[str] = []

    def batches() -> Iterator[Feed]:
        stream = data.batches(inputs)
        first = list(islice(stream, 2))
        for batch in chain(first if len(first) > 1 else _halves(first[0], inputs), stream):
            if len(fingerprints) < _REMEMBERED:
                fingerprints.extend(batch.fingerprints())
            yield from (feed for feed, _ in feeds.rebatch(batch.feed, inputs))

    statistics = collect(
        model, int8.needs(model) | half.needs(model), batches(), context.facts["device"], context.shard
    )
    _give(statistics, context, random=data.synthetic, fingerprints=fingerprints)


def merge(options: CalibrateOptions, context: Context) -> None:
    from calibration.statistics import Statistics

    statistics = Statistics()
    for part in context.parts:
        statistics.merge(Statistics.load(part / "statistics" / STATISTICS))
    _give(statistics, context, **Artifact(context.parts[0] / "statistics", "").meta)
    context.notes["shards"] = len(context.parts)


def _give(statistics: Statistics, context: Context, **meta: Any) -> None:
    statistics.save(context.output("statistics") / STATISTICS, partial=context.shard[1] > 1)
    context.describe("statistics", **meta)
    context.notes |= {"samples": statistics.samples, "tensors": len(statistics.ranges)}


PASS = Pass(
    CalibrateOptions,
    run,
    takes=("model",),
    gives=("statistics",),
    tools=("onnxruntime", "numpy"),
    prepare=prepare,
    merge=merge,
    unkeyed=("device",),
    lasting=True,
)
