"""Reads the JSON of TensorRT's engine inspector, which `trtexec --exportLayerInfo` also writes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from calibration.precisions import BF16, FP8, FP16, FP32, INT8, PRECISIONS, UNKNOWN
from optimizer.backends import Inspection
from optimizer.backends.description import Conversion, ConversionKind
from optimizer.backends.timing import LayerTime

_TYPES = {
    "int8": INT8.name,
    "bf16|bfloat16": BF16.name,
    "fp16|half": FP16.name,
    "fp8|e4m3": FP8.name,
    "fp32|float": FP32.name,
}
_OPERANDS = {"i8": INT8.name, "f16": FP16.name, "bf16": BF16.name, "f32": FP32.name, "e4m3": FP8.name}
_COMPUTES = re.compile("conv|gemm|matrix|fullyconnected|correlation", re.IGNORECASE)
_PRODUCT_KERNEL = re.compile("gemm|gemv|fprop|mha", re.IGNORECASE)
_FUSED_PRODUCT = re.compile("(Corr|Fc)(?![a-z])")
_QUANTIZED = (INT8.name, FP8.name)
_LATER_PROFILE = re.compile(r" \[profile \d+\]")


@dataclass(frozen=True)
class EngineLayer:
    name: str
    # TensorRT's layer type. Empty when the engine was built without detailed profiling verbosity.
    kind: str
    precision: str
    nodes: tuple[str, ...]
    conversion: ConversionKind | None = None
    multiplies: bool = False


def _parse_type(text: str) -> str | None:
    return next((name for pattern, name in _TYPES.items() if re.search(rf"\b({pattern})\b", text, re.IGNORECASE)), None)


def _tensor_types(layer: dict[str, Any], side: str) -> list[str]:
    found = (_parse_type(f"{t.get('Format/Datatype', '')} {t.get('Datatype', '')}") for t in layer.get(side, ()))
    return [name for name in found if name]


def _multiplies(layer: dict[str, Any]) -> bool:
    kind = layer.get("LayerType", "")
    # TensorRT for RTX has no kernel yet for such a fusion, and names it after its operators.
    fused = kind == "runtime_fusion" and _FUSED_PRODUCT.search(layer["Name"])
    return bool(fused or _COMPUTES.search(kind) or _PRODUCT_KERNEL.search(layer.get("TacticName", "")))


def _precision(layer: dict[str, Any]) -> str:
    kind, inputs = layer.get("LayerType", ""), _tensor_types(layer, "Inputs")
    # A fusion that reads 8 bits beside floats is a product with its residual, in whichever order.
    quantized = next((name for name in inputs if name in _QUANTIZED), None)
    if _multiplies(layer):
        # A kernel's name starts with the type of its operands. With dynamic shapes, no tensor states one.
        named = re.search(rf"_({'|'.join(_OPERANDS)})(?:i8|i32|b?f16|f32|e4m3)_", layer.get("TacticName", ""))
        weights = layer.get("Weights") or layer.get("ConvWeights") or {}
        first = inputs[0] if inputs and "Conv" in kind else quantized or next(iter(inputs), None)
        stored = _parse_type(weights.get("Type", "") if weights.get("Count") else "")
        return (named and _OPERANDS[named[1]]) or first or stored or UNKNOWN
    if kind == "fusion" and quantized:
        return quantized
    # A Myelin layer is a whole subgraph, and the types at its edge say nothing of those inside.
    return inputs[0] if kind != "Myelin" and len(set(inputs)) == 1 else UNKNOWN


def _conversion(layer: dict[str, Any]) -> ConversionKind | None:
    kind, inputs, outputs = layer.get("LayerType"), _tensor_types(layer, "Inputs"), _tensor_types(layer, "Outputs")
    if kind == "Reformat":
        return "quantize" if layer.get("Origin") == "QDQ" else "reformat"
    lone = kind == "kgen" and not _multiplies(layer) and len(inputs) == len(outputs) == 1
    return "quantize" if lone and inputs[0] not in _QUANTIZED and outputs[0] in _QUANTIZED else None


def _source_nodes(name: str, metadata: str) -> tuple[str, ...]:
    stated = re.findall(r"\[ONNX Layer: (.*?)\](?=[\[\x00-\x1f]|$)", metadata)
    return tuple(stated or (part.strip() for part in re.split(r" \+ | \|\| ", name)))


def parse(text: str) -> list[EngineLayer]:
    # The inspector separates metadata with raw control characters.
    document = json.loads(text, strict=False)
    layers = []
    for layer in document["Layers"] if isinstance(document, dict) else document:
        if isinstance(layer, str):
            layers.append(EngineLayer(layer, "", UNKNOWN, _source_nodes(layer, "")))
            continue
        name, kind = layer["Name"], layer.get("LayerType", "")
        nodes = _source_nodes(_LATER_PROFILE.sub("", name), layer.get("Metadata", ""))
        layers.append(EngineLayer(name, kind, _precision(layer), nodes, _conversion(layer), _multiplies(layer)))
    return layers


def inspect(layers: list[EngineLayer]) -> Inspection:
    """Return each node's precision, from its layers that multiply, or else from the first that names it.

    Each profile has layers of its own, and a node has the widest precision that any of them gives it.
    """
    precisions: dict[str, str] = {}
    products: dict[str, list[str]] = {}
    for layer in (x for x in layers if not x.conversion and x.kind not in ("NoOp", "Shuffle", "Constant")):
        for node in layer.nodes:
            precisions.setdefault(node, layer.precision)
            if layer.multiplies or (layer.kind == "fusion" and layer.precision in _QUANTIZED):
                products.setdefault(node, []).append(layer.precision)
    precisions |= {node: min(found, key=[*PRECISIONS, UNKNOWN].index) for node, found in products.items()}
    kinds = {_LATER_PROFILE.sub("", layer.name): layer.conversion for layer in layers if layer.conversion}
    return Inspection(precisions, [Conversion(name=name, kind=kind) for name, kind in kinds.items() if kind])


def layer_times(layers: Sequence[EngineLayer], times: Mapping[str, Sequence[float]]) -> list[LayerTime]:
    """Return the profiler's `times` by layer. Its names may have a profile's number where the inspector's have none."""
    named = {_LATER_PROFILE.sub("", layer.name): layer for layer in layers} | {layer.name: layer for layer in layers}
    found = []
    for name, milliseconds in times.items():
        plain = _LATER_PROFILE.sub("", name)
        layer = named.get(name) or named.get(plain) or EngineLayer(name, "", UNKNOWN, _source_nodes(plain, ""))
        nodes = [] if layer.conversion == "reformat" else list(layer.nodes)
        found.append(LayerTime(name=name, kind=layer.conversion or layer.kind, nodes=nodes, ms=median(milliseconds)))
    return found
