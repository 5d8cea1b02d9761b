"""What each family of runtimes needs of a Q/DQ graph. This module imports neither onnx nor NumPy."""

from dataclasses import dataclass, replace

from calibration.precisions import FP8, FP16, FP32, INT8, UINT8, Precision


@dataclass(frozen=True)
class PerTensor:
    """One scale for all values: a (64, 32, 3, 3) tensor has a scale of shape ()."""


@dataclass(frozen=True)
class PerChannel:
    """A scale for each output channel: Conv weights (64, 32, 3, 3) and MatMul weights (32, 64) have scales (64,)."""


@dataclass(frozen=True)
class PerBlock:
    """A scale for each `size` inputs of each output: at 32, MatMul weights (128, 64) have scales (4, 64)."""

    size: int


@dataclass(frozen=True)
class Encoding:
    """How a kind of tensor is stored. A signed format is symmetric about zero; an unsigned one has a zero point."""

    format: Precision
    granularity: PerTensor | PerChannel | PerBlock
    # For weights: use half of the format's range.
    reduced_range: bool = False
    # Whether that holds only for the mean of each two neighbouring inputs' weights, so that one of them may be larger.
    in_pairs: bool = False

    def __str__(self) -> str:
        return f"{self.format.name}, {self.granularity}" + (", reduced range" if self.reduced_range else "")

    @property
    def limit(self) -> float:
        """The largest magnitude of a stored value, or of a pair's mean."""
        return self.format.levels // 4 if self.reduced_range else self.format.largest


@dataclass(frozen=True)
class Scheme:
    operators: frozenset[str]
    weights: Encoding
    activations: Encoding
    # The format of all that is not quantised, the scales included.
    float_format: Precision
    # Whether tensors stay in integers from one convolution to the next, so that Q/DQ follows those too.
    integer_outputs: bool
    # Narrower layers gain nothing from quantisation. An RGB stem is exempt.
    min_channels: int
    # Whether the runtime can find an activation's range while it runs.
    dynamic: bool
    # Whether such a convolution can also apply any activation and a scale for each channel, and write floats.
    fuses_activations: bool = False
    # Whether SiLU and HardSwish have integer kernels.
    integer_gates: bool = False
    # Whether the runtime keeps an embedding table in integers, and multiplies by it as it is.
    tables: bool = False
    # Whether it multiplies floats by weights that have a scale for each block.
    blocks: bool = True
    # The usual size of such a block, and whether it may have a zero point too.
    block_size: int = 64
    block_zero_points: bool = False
    # Whether products of two activations are quantised too.
    attention: bool = False

    @property
    def integers_only(self) -> bool:
        """Whether a convolution has an int32 bias, and can write nothing but integers."""
        return self.integer_outputs and not self.fuses_activations


SCHEMES = {
    "cpu": Scheme(
        frozenset({"Conv", "Gemm", "MatMul"}),
        # Without VNNI, x86 kernels add two uint8 x int8 products in 16 bits: 2 x 255 x 64 is the most that fits.
        weights=Encoding(INT8, PerChannel(), reduced_range=True, in_pairs=True),
        activations=Encoding(UINT8, PerTensor()),
        float_format=FP32,
        integer_outputs=True,
        min_channels=1,
        dynamic=True,
        integer_gates=True,
        tables=True,
        block_size=32,
        block_zero_points=True,
    ),
    "tensorrt": Scheme(
        frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"}),
        weights=Encoding(INT8, PerChannel()),
        activations=Encoding(INT8, PerTensor()),
        float_format=FP16,
        integer_outputs=False,
        min_channels=16,
        dynamic=False,
    ),
}
SCHEMES["openvino"] = replace(
    SCHEMES["cpu"],
    operators=SCHEMES["cpu"].operators | {"ConvTranspose"},
    dynamic=False,
    fuses_activations=True,
    integer_gates=False,
)
SCHEMES["litert"] = replace(
    SCHEMES["cpu"],
    dynamic=False,
    integer_gates=False,
    tables=False,
    blocks=False,
    weights=Encoding(INT8, PerChannel()),
)
FP8_SCHEME = replace(
    SCHEMES["tensorrt"],
    operators=frozenset({"Conv", "Gemm", "MatMul"}),
    weights=Encoding(FP8, PerChannel()),
    activations=Encoding(FP8, PerTensor()),
    attention=True,
)
