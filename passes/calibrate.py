"""`calibrate`: one streaming pass over the data, for every method and target at once."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from optimizer.api import STATISTICS, Artifact, Context, Options, Pass, Setting, Uses
from optimizer.core.storage.records import Record
from optimizer.pipeline import devices
from optimizer.runtime import Feed, Signature
from optimizer.runtime.batching import batch_size
from optimizer.runtime.preprocess import Batch

if TYPE_CHECKING:
    import onnx_ir as ir

    from calibration.statistics import Statistics

# Enough to notice a gate that reads the same samples, and few enough that memory stays flat.
_MAX_FINGERPRINTS = 4096


class CalibrateOptions(Options):
    data: str = "calibration"
    """The data set to read."""
    device: devices.DeviceOption = "auto"
    """Where the model runs. `auto` is the GPU if a target needs one and onnxruntime-gpu is installed."""


@dataclass(frozen=True)
class CalibrateFacts:
    # Stored statistics are keyed by these fields, so another one would orphan them.
    device: str


class StatisticsDescription(Record):
    """The `meta` of a `statistics` artifact."""

    # Whether the data was random.
    random: bool
    # Of the first samples, so that a gate can notice that it reads the same.
    fingerprints: list[str]


def load_statistics(context: Context[Any]) -> Statistics:
    """Return what `calibrate` measured, for a step that takes "statistics"."""
    from calibration.statistics import Statistics

    return Statistics.load(context.inputs["statistics"].folder / STATISTICS)


def prepare(options: CalibrateOptions, setting: Setting) -> Uses:
    device = devices.resolve(options.device, setting)
    data = {"calibration": setting.data_set(options.data)}
    return Uses(data=data, device=device.name, facts=CalibrateFacts(device.kind), require=device.require)


def _split_in_two(batch: Batch, inputs: Signature) -> list[Batch]:
    """Return the batch as two if it can be split, since equalisation is fitted to some and tested on others."""
    size = batch_size(batch.feed)
    free = all(t.shape and isinstance(t.shape[0], str) and len(batch.feed[t.name]) == size for t in inputs)
    if not free or size <= 1:
        return [batch]
    return [Batch({name: array[part::2].copy() for name, array in batch.feed.items()}) for part in (0, 1)]


def _graph_digest(model: ir.Model) -> str:
    """Return a digest of the nodes and weights, without metadata and declared shapes, which change no tensor."""
    import onnx_ir as ir

    digest = hashlib.sha256(repr(sorted(model.opset_imports.items())).encode())
    for node in model.graph:
        digest.update(ir.serde.serialize_node(node).SerializeToString(deterministic=True))
    for graph in model.graphs():
        for name, value in sorted(graph.initializers.items()):
            if (weight := value.const_value) is not None:
                digest.update(f"{name} {weight.dtype} {weight.shape}".encode())
                digest.update(weight.tobytes())
    return digest.hexdigest()


def _reuse_earlier(context: Context[CalibrateFacts]) -> bool:
    """Give the earlier statistics if they fit the model, and return whether they do.

    Planning repeats the step, with these inputs, where a pass stands between it and the one that reads its statistics.
    """
    if "earlier_statistics" not in context.inputs:
        return False
    if _graph_digest(context.load_model("earlier_model")) == _graph_digest(context.load_model()):
        context.unchanged["statistics"] = "earlier_statistics"
        return True
    context.warnings.append(
        "the model's graph or weights changed after `calibrate`, so it was calibrated again. "
        "To calibrate once, put `calibrate` after the pass that changes them"
    )
    return False


def run(options: CalibrateOptions, context: Context[CalibrateFacts]) -> None:
    if _reuse_earlier(context):
        return
    if context.inputs["model"].model.opaque:
        from calibration.statistics import Statistics

        # A program's tensors cannot be observed, and its compiler reads none.
        _give_statistics(Statistics(), context, StatisticsDescription(random=False, fingerprints=[]))
        return
    devices.start_in_background(context.facts.device)
    from calibration import half
    from calibration.graphs.session import Session
    from calibration.quantize import int8
    from calibration.rewrites import widen
    from calibration.statistics.collect import collect

    model = widen.in_fp32(context.load_model())
    inputs = context.inputs["model"].inputs
    data = context.data["calibration"]
    fingerprints: list[str] = []

    def batches() -> Iterator[Feed]:
        stream = data.batches(inputs)
        first = list(islice(stream, 2))
        for batch in chain(first if len(first) > 1 else _split_in_two(first[0], inputs), stream):
            if len(fingerprints) < _MAX_FINGERPRINTS:
                fingerprints.extend(batch.fingerprints())
            yield batch.feed

    needs = int8.needs(model) | half.needs(model)
    seen = context.inputs["model"].model.calibration_feeds(batches(), lambda: Session(model, context.facts.device))
    statistics = collect(model, needs, seen, context.facts.device, context.shard)
    _give_statistics(statistics, context, StatisticsDescription(random=data.synthetic, fingerprints=fingerprints))


def merge(options: CalibrateOptions, context: Context[CalibrateFacts]) -> None:
    from calibration.statistics import Statistics

    if _reuse_earlier(context):
        return
    statistics = Statistics()
    for part in context.parts:
        statistics.merge(Statistics.load(part / "statistics" / STATISTICS))
    _give_statistics(statistics, context, StatisticsDescription(**Artifact(context.parts[0] / "statistics", "").meta))
    context.notes["shards"] = len(context.parts)


def _give_statistics(statistics: Statistics, context: Context[CalibrateFacts], about: StatisticsDescription) -> None:
    statistics.save(context.output("statistics") / STATISTICS, partial=context.shard[1] > 1)
    context.describe("statistics", **about.to_json())
    context.notes |= {"samples": statistics.samples, "tensors": len(statistics.ranges)}


PASS = Pass(
    CalibrateOptions,
    run,
    version=3,
    takes=("model",),
    gives=("statistics",),
    tools=("onnxruntime", "numpy"),
    prepare=prepare,
    merge=merge,
    unkeyed=("data", "device"),
    lasting=True,
)
