"""The number formats that a layer can compute in. This module imports neither onnx nor NumPy."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    # As recipes and manifests spell it.
    name: str
    bits: int
    # The name of its `onnx.TensorProto.DataType`.
    onnx_type: str
    # Its largest finite value.
    largest: float
    # Whether values are stored over a scale, between Q and DQ nodes.
    quantized: bool = False
    signed: bool = True

    @property
    def levels(self) -> int:
        """How many values it can tell apart."""
        return 1 << self.bits


FP64 = Precision("fp64", 64, "DOUBLE", 1.7976931348623157e308)
FP32 = Precision("fp32", 32, "FLOAT", 3.4028234663852886e38)
FP16 = Precision("fp16", 16, "FLOAT16", 65504.0)
BF16 = Precision("bf16", 16, "BFLOAT16", 3.3895313892515355e38)
INT8 = Precision("int8", 8, "INT8", 127, quantized=True)
FP8 = Precision("fp8", 8, "FLOAT8E4M3FN", 448, quantized=True)
INT4 = Precision("int4", 4, "INT4", 7, quantized=True)
# Only a way to store activations: a layer that reads it computes in INT8.
UINT8 = Precision("uint8", 8, "UINT8", 255, quantized=True, signed=False)
# Likewise for weights in blocks that have zero points.
UINT4 = Precision("uint4", 4, "UINT4", 15, quantized=True, signed=False)

# By name, from the most exact to the least.
PRECISIONS = {precision.name: precision for precision in (FP64, FP32, FP16, BF16, FP8, INT8, INT4)}
# Stands for a name where a runtime does not say.
UNKNOWN = "unknown"


def lowest(names: Iterable[str | None]) -> Precision:
    """Return the least exact of FP32 and the precisions named. Unknown names are ignored."""
    named = {FP32.name, *names}
    return [precision for precision in PRECISIONS.values() if precision.name in named][-1]
