"""The table of an engine's layers: each compute node's share of the work, and its precision as asked and as built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from calibration.precisions import FP8, FP16, FP32, UNKNOWN
from optimizer.backends import Inspection
from optimizer.backends.description import Layer, LayerTable
from optimizer.core.tensors import feeds
from optimizer.core.tensors.description import describe_model
from optimizer.runtime import generation
from optimizer.runtime.profiles import Profile
from optimizer.runtime.tensors import tensors_from_json

if TYPE_CHECKING:
    import onnx_ir as ir

EMULATED = "FP16 emulated in FP32 on this CPU: smaller but not faster"
SIMULATED = "FP8 is simulated in FP32 on this CPU: its accuracy is FP8's, and its speed is not"


def opt_shapes(profiles: Sequence[Profile]) -> dict[str, list[int]]:
    """Return the inputs' shapes at the first profile's `opt`, leaving out those whose values it bounds."""
    return {name: span["opt"] for profile in profiles[:1] for name, span in profile.items() if not span.get("values")}


def typical_shapes(model: ir.Model, profiles: Sequence[Profile]) -> dict[str, list[int]]:
    """Return the shape of each tensor at the first profile's `opt`, or else at a batch of one."""
    from calibration.graphs import cost

    inputs = tensors_from_json(describe_model(model)["inputs"])
    shapes = feeds.fill_shapes(inputs, 1, 64)
    shapes |= {t.name: [*shapes[t.name][:2], 0, shapes[t.name][3]] for t in generation.cache_inputs(inputs)}
    return cost.measure_shapes(model, shapes | opt_shapes(profiles))


def compute_layers(
    model: ir.Model, profiles: Sequence[Profile], reasons: Mapping[str, str], measured: Mapping[str, int] | None = None
) -> list[Layer]:
    """Return the model's compute nodes before any runtime has built them. `reasons` says why some were not lowered.

    `measured` holds their costs on real samples, where those are known.
    """
    from calibration.graphs import cost, precision

    costs = cost.macs(model, typical_shapes(model, profiles))
    if measured and costs.keys() <= measured.keys():
        costs = {name: measured[name] for name in costs}
    total = sum(costs.values())
    asked = precision.node_precisions(model)
    layers = []
    for node in model.graph.all_nodes():
        if (name := node.name or "") in costs:
            layer = Layer(name=name, op=node.op_type, share=costs[name] / total, asked=asked[name], built=UNKNOWN)
            if name in reasons:
                layer.reason = reasons[name]
            layers.append(layer)
    return layers


def as_built(layers: Sequence[Layer], inspection: Inspection) -> LayerTable:
    """Return a table of copies of `layers`, with what the runtime made of each."""
    table = [layer.model_copy(update={"built": inspection.precisions.get(layer.name, UNKNOWN)}) for layer in layers]
    totals: dict[str, float] = defaultdict(float)
    for layer in table:
        totals[layer.built] += layer.share
        if layer.name in inspection.on_cpu:
            layer.on_cpu = True
    shares = {name: round(share, 6) for name, share in totals.items()}
    conversions, emulated = inspection.conversions, inspection.emulates_half
    return LayerTable(layers=table, precision=shares, conversions=conversions, emulated=emulated)


def mismatched_layers(table: LayerTable) -> list[Layer]:
    """Return the layers known to be built otherwise than asked, the largest first."""

    def differs(layer: Layer) -> bool:
        emulated = table.emulated and layer.asked in (FP16.name, FP8.name) and layer.built == FP32.name
        return layer.built not in (layer.asked, UNKNOWN) and not emulated

    return sorted((layer for layer in table.layers if layer.on_cpu or differs(layer)), key=lambda layer: -layer.share)


def format_layers(layers: Sequence[Layer]) -> str:
    """Return the first three layers as text, for a message."""
    listed = (f"{x.name} ({'on the CPU' if x.on_cpu else x.built}, asked {x.asked})" for x in layers[:3])
    return ", ".join(listed) + (f" and {len(layers) - 3} more" if len(layers) > 3 else "")


def caveats(table: LayerTable) -> list[str]:
    found = []
    if table.emulated:
        found.append(SIMULATED if any(layer.asked == FP8.name for layer in table.layers) else EMULATED)
    if odd := mismatched_layers(table):
        share = sum(layer.share for layer in odd)
        found.append(f"{share:.1%} of the compute is not built as asked: {format_layers(odd)}")
    if unknown := table.precision.get(UNKNOWN):
        found.append(f"the runtime does not say in what precision {unknown:.1%} of the compute runs")
    return found
