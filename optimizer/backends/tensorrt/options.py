"""TensorRT's keys of `build`."""

from pydantic import Field

from optimizer.backends import BuildOptions, Bytes
from optimizer.core.options import Paths, Share


class TensorRtOptions(BuildOptions):
    workspace: Bytes | None = None
    """TensorRT: the most scratch memory for a layer, such as `2GiB`."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """TensorRT: higher builds more slowly and may run faster."""
    sparsity: bool = False
    """TensorRT: use sparse kernels for weights that are already 2:4 sparse."""
    version_compatible: bool = False
    """TensorRT: let later releases, up to those of the next major version, load the engine."""
    hardware_compatible: bool = False
    """TensorRT: let any Ampere or later GPU load the engine."""
    plugins: Paths = ()
    """TensorRT: plugin libraries. They are published with the engine, and loaded with it."""
    max_float: Share = 0.03
    """TensorRT: the share of the compute that may leave INT8 or FP8, where timing shows it to be faster in float."""
    keep_onnx: bool = False
    """TensorRT: publish `parsed.onnx`, the graph that the builder was given, for the manifest's `trtexec` command."""
