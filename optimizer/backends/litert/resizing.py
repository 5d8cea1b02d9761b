"""Finds the options with which LiteRT's resize reads the same pixels as ONNX's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Array, attribute
from optimizer.backends.litert.converter import Unsupported

# Where an output pixel lies in the input, from its index and the two lengths.
_PLACINGS: dict[str, Callable[[Array, int, int], Any]] = {
    "asymmetric": lambda i, old, new: i * old / new,
    "half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5,
    "half_pixel_symmetric": lambda i, old, new: (i + 0.5) * old / new - 0.5,
    "pytorch_half_pixel": lambda i, old, new: (i + 0.5) * old / new - 0.5 if new > 1 else i,
    "tf_half_pixel_for_nn": lambda i, old, new: (i + 0.5) * old / new,
    "align_corners": lambda i, old, new: i * (old - 1) / max(new - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "linear": lambda place: place,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
}
# LiteRT's placings, and how it finds the nearest pixel with each.
_LITERT = {"asymmetric": "floor", "half_pixel": "round_prefer_ceil", "align_corners": "round_prefer_ceil"}


def resize_options(node: ir.Node, before: Sequence[int], after: Sequence[int]) -> dict[str, bool]:
    """Return the options for a linear or nearest Resize from one height and width to another."""

    def places(placing: str, rounding: str) -> Array:
        axes = zip(before, after, strict=True)
        return np.concatenate(
            [_ROUNDINGS[rounding](_PLACINGS[placing](np.arange(b), a, b)).clip(0, a - 1) for a, b in axes]
        )

    placing, linear = (
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "mode") == "linear",
    )
    rounding = "linear" if linear else attribute(node, "nearest_mode", "round_prefer_floor")
    if attribute(node, "antialias", 0) and np.less(after, before).any():
        raise Unsupported("with antialiasing")
    for own, nearest in _LITERT.items():
        if placing in _PLACINGS and np.allclose(
            places(placing, rounding), places(own, "linear" if linear else nearest)
        ):
            return {"alignCorners": own == "align_corners", "halfPixelCenters": own == "half_pixel"}
    raise Unsupported(f"by {placing} and {rounding}")
