"""`inspect`: each layer's precision in the built engine, against what was asked for."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from pydantic import Field

from calibration.precisions import UNKNOWN
from optimizer.api import Artifact, Context, Gate, Options, Pass, Setting, Share, Uses, Verdict
from optimizer.backends import inspect_engine, layers
from optimizer.backends.description import LayerTable
from optimizer.core.options import AnyCase
from optimizer.runtime import InputError, suggest

Precision = Annotated[Literal["int4", "int8", "fp8", "fp16", "bf16", "fp32"], AnyCase]
_DEFAULT_AS_ASKED = 0.9


class InspectOptions(Options):
    min_share: dict[Precision, Share] = Field(default_factory=dict)
    """The least share of the compute in each precision."""
    max_share: dict[Precision, Share] = Field(default_factory=dict)
    """The largest share of the compute in each precision. Layers of unknown precision count against it."""
    require: dict[str, Precision] = Field(default_factory=dict)
    """The precision that layers must have, by operator, node name or wildcard."""
    as_asked: Share | None = None
    """The least share of the compute not known to differ from what was asked. With no other threshold, 0.9."""


def prepare(options: InspectOptions, setting: Setting) -> Uses:
    return setting.engine_uses()


def run(options: InspectOptions, context: Context) -> None:
    engine = context.inputs["engine"].engine
    table = layers.as_built(engine.description.layers, inspect_engine(engine))
    context.describe("gate", **table.to_json())


def _gates(options: InspectOptions, found: LayerTable) -> Iterator[Gate]:
    table = found.layers
    shares = found.precision
    for name, least in options.min_share.items():
        gate = Gate.limit(f"{name}_share", shares.get(name, 0.0), "min", least, f"min_share.{name}")
        others = sorted((layer for layer in table if layer.built != name), key=lambda layer: -layer.share)
        yield replace(gate, failure=f"{gate.failure} Not in {name}: {layers.format_layers(others)}.")
    for name, most in options.max_share.items():
        share = shares.get(name, 0.0) + shares.get(UNKNOWN, 0.0)
        yield Gate.limit(f"{name}_share", share, "max", most, f"max_share.{name}")
    for pattern, wanted in options.require.items():
        matched = [layer for layer in table if pattern in (layer.op, layer.name) or fnmatchcase(layer.name, pattern)]
        if not matched:
            raise InputError(f"require: `{pattern}` matches no layer. {suggest(pattern, [row.name for row in table])}")
        wrong = [layer for layer in matched if layer.built != wanted]
        failure = f"`{pattern}` must be {wanted}: {layers.format_layers(wrong)}."
        yield Gate(f"require[{pattern}]", len(wrong), "max", 0, failure)
    if options.as_asked is not None or not (options.min_share or options.max_share or options.require):
        odd = layers.mismatched_layers(found)
        least = _DEFAULT_AS_ASKED if options.as_asked is None else options.as_asked
        gate = Gate.limit("as_asked", max(1 - sum(layer.share for layer in odd), 0), "min", least, "as_asked")
        yield replace(gate, failure=f"{gate.failure} Built otherwise: {layers.format_layers(odd)}.")


def judge(options: InspectOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    found = LayerTable.model_validate(artifacts["gate"].meta)
    return Verdict(list(_gates(options, found)), found.to_json(), layers.caveats(found))


PASS = Pass(
    InspectOptions,
    run,
    takes=("engine",),
    gives=("gate",),
    prepare=prepare,
    judge=judge,
    unkeyed=tuple(InspectOptions.model_fields),
    replayable=True,
)
