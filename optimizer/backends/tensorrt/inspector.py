"""Reads the JSON of TensorRT's engine inspector, which `trtexec --exportLayerInfo` also writes."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from calibration.precisions import BF16, FP16, FP32, INT8, UNKNOWN
from optimizer.backends import Survey
from optimizer.backends.description import Conversion, ConversionKind

_TYPES = {"int8": INT8.name, "bf16|bfloat16": BF16.name, "fp16|half": FP16.name, "fp8": "fp8", "fp32|float": FP32.name}
_OPERANDS = {"i8": INT8.name, "f16": FP16.name, "bf16": BF16.name, "f32": FP32.name, "e4m3": "fp8"}
_COMPUTES = re.compile("conv|gemm|matrix|fullyconnected|correlation", re.IGNORECASE)


@dataclass(frozen=True)
class EngineLayer:
    name: str
    # TensorRT's layer type. Empty when the engine was built without detailed profiling verbosity.
    kind: str
    precision: str
    nodes: tuple[str, ...]
    conversion: ConversionKind | None = None


def _type_of(text: str) -> str | None:
    return next((name for pattern, name in _TYPES.items() if re.search(rf"\b({pattern})\b", text, re.IGNORECASE)), None)


def _kernel_type(layer: dict[str, Any]) -> str | None:
    """With dynamic shapes no tensor's type is given. A kernel's name starts with its input's, and weights have one."""
    named = re.search(rf"_({'|'.join(_OPERANDS)})(?:i8|i32|b?f16|f32|e4m3)_", layer.get("TacticName", ""))
    weights = layer.get("Weights") or layer.get("ConvWeights") or {}
    return _OPERANDS[named[1]] if named else _type_of(weights.get("Type", "") if weights.get("Count") else "")


def _precision(layer: dict[str, Any]) -> str:
    kind = layer.get("LayerType", "")
    types = [_type_of(f"{t.get('Format/Datatype', '')} {t.get('Datatype', '')}") for t in layer.get("Inputs", ())]
    known = [name for name in types if name]
    if not known and _COMPUTES.search(kind):
        return _kernel_type(layer) or UNKNOWN
    # A Myelin layer is a whole subgraph, and the types at its edge say nothing of those inside.
    if kind == "Myelin" or not known:
        return UNKNOWN
    return known[0] if _COMPUTES.search(kind) or len(set(known)) == 1 else UNKNOWN


def _nodes(name: str, metadata: str) -> tuple[str, ...]:
    stated = re.findall(r"\[ONNX Layer: (.*?)\](?=[\[\x00-\x1f]|$)", metadata)
    return tuple(stated or (part.strip() for part in re.split(r" \+ | \|\| ", name)))


def parse(text: str) -> list[EngineLayer]:
    # The inspector separates metadata with raw control characters.
    document = json.loads(text, strict=False)
    layers = []
    for layer in document["Layers"] if isinstance(document, dict) else document:
        if isinstance(layer, str):
            layers.append(EngineLayer(layer, "", UNKNOWN, _nodes(layer, "")))
            continue
        name, kind = layer["Name"], layer.get("LayerType", "")
        conversion: ConversionKind | None = None
        if kind == "Reformat":
            conversion = "quantize" if layer.get("Origin") == "QDQ" else "reformat"
        layers.append(EngineLayer(name, kind, _precision(layer), _nodes(name, layer.get("Metadata", "")), conversion))
    return layers


def survey(layers: list[EngineLayer]) -> Survey:
    """A node can be spread over several layers, such as a reshape and a product. The one that multiplies counts."""
    precisions: dict[str, str] = {}
    for layer in sorted(layers, key=lambda layer: bool(_COMPUTES.search(layer.kind))):
        if not layer.conversion and layer.kind not in ("NoOp", "Shuffle", "Constant"):
            precisions.update(dict.fromkeys(layer.nodes, layer.precision))
    conversions = [Conversion(name=layer.name, kind=layer.conversion) for layer in layers if layer.conversion]
    return Survey(precisions, conversions)
