"""Reads the JSON of TensorRT's engine inspector, which `trtexec --exportLayerInfo` also writes."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from optimizer.backends import Survey

_TYPES = {"int8": "int8", "bf16|bfloat16": "bf16", "fp16|half": "fp16", "fp8": "fp8", "fp32|float": "fp32"}
_COMPUTES = re.compile("conv|gemm|matrix|fullyconnected|correlation", re.IGNORECASE)


@dataclass(frozen=True)
class EngineLayer:
    name: str
    # TensorRT's layer type. Empty when the engine was built without detailed profiling verbosity.
    kind: str
    precision: str
    nodes: tuple[str, ...]
    conversion: str | None = None


def _type_of(text: str) -> str | None:
    return next((name for pattern, name in _TYPES.items() if re.search(rf"\b({pattern})\b", text, re.IGNORECASE)), None)


def _precision(layer: dict[str, Any]) -> str:
    kind = layer.get("LayerType", "")
    types = [_type_of(f"{t.get('Format/Datatype', '')} {t.get('Datatype', '')}") for t in layer.get("Inputs", ())]
    known = [name for name in types if name]
    # A Myelin layer is a whole subgraph, and the types at its edge say nothing of those inside.
    if kind == "Myelin" or not known:
        return "unknown"
    return known[0] if _COMPUTES.search(kind) or len(set(known)) == 1 else "unknown"


def _nodes(name: str, metadata: str) -> tuple[str, ...]:
    stated = re.findall(r"\[ONNX Layer: (.*?)\](?=[\[\x00-\x1f]|$)", metadata)
    return tuple(stated or (part.strip() for part in re.split(r" \+ | \|\| ", name)))


def parse(text: str) -> list[EngineLayer]:
    # The inspector separates metadata with raw control characters.
    document = json.loads(text, strict=False)
    layers = []
    for layer in document["Layers"] if isinstance(document, dict) else document:
        if isinstance(layer, str):
            layers.append(EngineLayer(layer, "", "unknown", _nodes(layer, "")))
            continue
        name, kind = layer["Name"], layer.get("LayerType", "")
        conversion = ("quantize" if layer.get("Origin") == "QDQ" else "reformat") if kind == "Reformat" else None
        layers.append(EngineLayer(name, kind, _precision(layer), _nodes(name, layer.get("Metadata", "")), conversion))
    return layers


def survey(layers: list[EngineLayer]) -> Survey:
    """A node can be spread over several layers, such as a reshape and a product. The one that multiplies counts."""
    precisions: dict[str, str] = {}
    for layer in sorted(layers, key=lambda layer: bool(_COMPUTES.search(layer.kind))):
        if not layer.conversion and layer.kind not in ("NoOp", "Shuffle", "Constant"):
            precisions.update(dict.fromkeys(layer.nodes, layer.precision))
    return Survey(precisions, [{"name": layer.name, "kind": layer.conversion} for layer in layers if layer.conversion])
