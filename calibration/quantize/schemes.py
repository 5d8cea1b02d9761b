"""What each family of runtimes needs of a Q/DQ graph in order to run it in INT8."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Scheme:
    operators: frozenset[str]
    # Activations are int8 around zero, or else uint8 with a zero point.
    symmetric: bool
    # The largest magnitude of a quantised weight.
    weight_limit: int
    # Whether an integer convolution must write integers, with an int32 bias, so that Q/DQ follows it too.
    integer_outputs: bool
    # Narrower layers gain nothing from INT8. An RGB stem is exempt.
    min_channels: int
    # Whether the runtime can find an activation's range while it runs.
    dynamic: bool
    # What is not INT8 is FP16, the scales included.
    half: bool


SCHEMES = {
    # Without VNNI, x86 kernels add two uint8 x int8 products in 16 bits: 2 x 255 x 64 is the most that fits.
    "cpu": Scheme(
        frozenset({"Conv", "Gemm", "MatMul"}),
        symmetric=False,
        weight_limit=64,
        integer_outputs=True,
        min_channels=1,
        dynamic=True,
        half=False,
    ),
    "tensorrt": Scheme(
        frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"}),
        symmetric=True,
        weight_limit=127,
        integer_outputs=False,
        min_channels=16,
        dynamic=False,
        half=True,
    ),
}
SCHEMES["openvino"] = replace(SCHEMES["cpu"], dynamic=False)
SCHEMES["litert"] = replace(SCHEMES["cpu"], dynamic=False, weight_limit=127)
