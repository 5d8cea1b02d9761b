"""The table of an engine's layers: each compute node's share of the work, and its precision as asked and as built."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optimizer.backends import Survey
from optimizer.tensors import feeds, signature
from optimizer.tensors.profiles import Profile

if TYPE_CHECKING:
    import onnx_ir as ir

Layer = dict[str, Any]
EMULATED = "FP16 emulated in FP32 on this CPU: smaller but not faster"


def typical_shapes(model: ir.Model, profiles: Sequence[Profile]) -> dict[str, list[int]]:
    from calibration.graphs import cost

    shapes = feeds.filled(signature.from_json(signature.describe(model)["inputs"]), 1, 64)
    shapes |= {
        name: span["opt"] for profile in profiles[:1] for name, span in profile.items() if not span.get("values")
    }
    return cost.measure_shapes(model, shapes)


def asked_of(model: ir.Model, profiles: Sequence[Profile], reasons: Mapping[str, str]) -> list[Layer]:
    from calibration.graphs import cost, precision

    costs, asked = cost.macs(model, typical_shapes(model, profiles)), precision.asked(model)
    total = sum(costs.values())
    return [
        {"name": name, "op": node.op_type, "share": costs[name] / total, "asked": asked[name], "built": "unknown"}
        | ({"reason": reasons[name]} if name in reasons else {})
        for node in model.graph.all_nodes()
        if (name := node.name or "") in costs
    ]


def shares(layers: Sequence[Layer], column: str) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for layer in layers:
        totals[layer[column]] += layer["share"]
    return {name: round(share, 6) for name, share in totals.items()}


def surveyed(layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
    """The part of an engine's description that says what the runtime made."""
    table = [
        layer
        | {"built": survey.precisions.get(layer["name"], "unknown")}
        | ({"on_cpu": True} if layer["name"] in survey.on_cpu else {})
        for layer in layers
    ]
    return {
        "layers": table,
        "precision": shares(table, "built"),
        "conversions": survey.conversions,
        "emulated": survey.emulates_half,
    }


def shortfalls(described: Mapping[str, Any]) -> list[Layer]:
    """The layers known to be built otherwise than asked, the largest first."""
    allowed = {("fp16", "fp32")} if described["emulated"] else set()
    odd = [
        layer
        for layer in described["layers"]
        if layer.get("on_cpu")
        or (layer["built"] not in (layer["asked"], "unknown") and (layer["asked"], layer["built"]) not in allowed)
    ]
    return sorted(odd, key=lambda layer: -layer["share"])


def brief(layers: Sequence[Layer]) -> str:
    listed = (
        f"{x['name']} ({'on the CPU' if x.get('on_cpu') else x['built']}, asked {x['asked']})" for x in layers[:3]
    )
    return ", ".join(listed) + (f" and {len(layers) - 3} more" if len(layers) > 3 else "")


def caveats(described: Mapping[str, Any]) -> list[str]:
    found = [EMULATED] * described["emulated"]
    if odd := shortfalls(described):
        found.append(f"{sum(layer['share'] for layer in odd):.1%} of the compute is not built as asked: {brief(odd)}")
    if unknown := described["precision"].get("unknown"):
        found.append(f"the runtime does not say in what precision {unknown:.1%} of the compute runs")
    return found
