"""`calibrate`: one streaming pass over the data, for every method and target at once."""

from __future__ import annotations

from collections.abc import Iterator

from optimizer import devices, feeds
from optimizer.api import Context, Options, Pass, Setting, Uses
from optimizer.arrays import Feed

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


def run(options: CalibrateOptions, context: Context) -> None:
    from calibration import half, int8
    from calibration.collect import collect

    model, inputs, data = context.load_model(), context.inputs["model"].inputs, context.data["calibration"]
    fingerprints: list[str] = []

    def batches() -> Iterator[Feed]:
        for batch in data.batches(inputs):
            if len(fingerprints) < _REMEMBERED:
                fingerprints.extend(batch.fingerprints())
            yield from (feed for feed, _ in feeds.rebatch(batch.feed, inputs))

    statistics = collect(model, int8.needs(model) | half.needs(model), batches(), context.facts["device"])
    statistics.save(context.output("statistics") / STATISTICS)
    context.describe("statistics", random=data.synthetic, fingerprints=fingerprints)
    context.notes |= {"samples": statistics.samples, "tensors": len(statistics.ranges)}


PASS = Pass(
    CalibrateOptions,
    run,
    takes=("model",),
    gives=("statistics",),
    tools=("onnxruntime", "numpy"),
    prepare=prepare,
    unkeyed=("device",),
)
