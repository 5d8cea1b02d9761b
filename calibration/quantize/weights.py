"""Rounds a layer's weights to integers so that its output changes least, and corrects its bias for the rest."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibration.graphs.graph import Array
from calibration.graphs.precision import data_type
from calibration.precisions import FP8
from calibration.quantize.scales import round_scale
from calibration.quantize.schemes import Encoding, PerTensor, Scheme
from calibration.statistics.moments import Moments

_STRIP = 32
# The least and the most that weights may be rounded to: for all of them, or for each.
Limits = tuple[float | Array, float | Array]


@dataclass(frozen=True)
class QuantizedWeights:
    integers: Array  # (groups, outputs, inputs, taps)
    scales: Array  # one for each output channel, all equal if the granularity is per tensor
    bias: Array


def _nearest_fp8(values: Array) -> Array:
    return values.clip(-FP8.largest, FP8.largest).astype(data_type(FP8).numpy()).astype(np.float32)


def _has_pairs(matrix: Array, encoding: Encoding) -> bool:
    """Whether every kernel adds inputs 0 and 1 of a tap, then 2 and 3, and so on.

    Some join all taps into one row, and oneDNN's GEMM may then cut that in half. Each part must start at a pair.
    """
    return encoding.in_pairs and matrix.shape[2] % 4 == 0


def _peaks(matrix: Array) -> Array:
    return np.asarray(np.maximum(matrix.max(axis=(2, 3)), -matrix.min(axis=(2, 3))))


def _least_scales(matrix: Array, encoding: Encoding) -> Array:
    """Return the scale of each output at which its weights just fit."""
    if not _has_pairs(matrix, encoding):
        return _peaks(matrix) / encoding.limit
    means = _peaks(matrix[:, :, ::2] + matrix[:, :, 1::2]) / 2
    return np.asarray(np.maximum(means / encoding.limit, _peaks(matrix) / encoding.format.largest))


def _limits(exact: Array, encoding: Encoding) -> Limits:
    """Return the least and the most that each weight may be rounded to, whatever becomes of the others."""
    if not _has_pairs(exact, encoding):
        return -encoding.limit, encoding.limit
    # One weight's range moves up by as much as its partner's moves down.
    shift = np.rint((exact[:, :, ::2] - exact[:, :, 1::2]) / 2)
    centres = np.stack([shift, -shift], axis=3).reshape(*exact.shape[:2], -1)
    largest = encoding.format.largest
    low, high = ((centres + side * encoding.limit).clip(-largest, largest).astype(np.int8) for side in (-1, 1))
    return low, high


def quantize_weights(
    matrix: Array,
    bias: Array | None,
    scheme: Scheme,
    *,
    input_scale: float,
    moments: Moments | None,
    divisors: Array,
    compensate: bool,
    correct_bias: bool,
) -> QuantizedWeights:
    """Round `matrix`. `moments` describe the input as calibrated, and `divisors` what it has been divided by since."""
    groups, outputs, _, taps = matrix.shape
    rows = matrix.reshape(groups, outputs, -1)
    scales = _least_scales(matrix, scheme.weights)
    if bias is not None and scheme.integers_only:
        # The bias is an int32 in units of both scales, which a channel of near-zero weights would overflow.
        scales = np.maximum(scales, np.abs(bias).reshape(scales.shape) / (input_scale * 2**29))
    if isinstance(scheme.weights.granularity, PerTensor):
        scales = np.full_like(scales, scales.max())
    scales = round_scale(scales, scheme.float_format)
    exact = rows / scales[..., None]
    limits = _limits(exact.reshape(matrix.shape), scheme.weights)
    correct_bias = correct_bias and bias is not None
    nearest = _nearest_fp8 if scheme.weights.format == FP8 else np.rint
    if moments is not None and compensate:
        shrink = (1 / divisors).repeat(taps).reshape(moments.total.shape).astype(np.float32)
        second = moments.second(centred=correct_bias)
        second *= shrink[:, :, None]
        second *= shrink[:, None, :]
        integers = round_compensating(exact, second, moments.rows, input_scale, limits, nearest=nearest)
    else:
        integers = nearest(exact).clip(*limits)
    result = np.zeros(groups * outputs, np.float32) if bias is None else bias
    if moments is not None and correct_bias:
        mean = (moments.mean.reshape(-1) / divisors.repeat(taps)).reshape(groups, -1, 1).astype(np.float32)
        result = result + (((exact - integers) @ mean)[..., 0] * scales).reshape(-1)
    integers = integers.astype(data_type(scheme.weights.format).numpy())
    return QuantizedWeights(integers.reshape(matrix.shape), scales.reshape(-1), result)


def _factorize(second: Array, rows: int, damping: float, input_scale: float = 0) -> tuple[Array, Array]:
    """Return each block's inputs from the weakest to the strongest, and its Cholesky factor in that order."""
    diagonal = np.arange(second.shape[1])
    variance = np.maximum(second[:, diagonal, diagonal], 0)
    # The fewer rows for each input, the less of the correlation is real. The input's own rounding is noise too.
    damping += 0.5 * len(diagonal) / max(rows, 1)
    second[:, diagonal, diagonal] = variance * (1 + damping) + input_scale**2 / 12 + 1e-4 * variance.mean() + 1e-20
    # The strongest inputs are rounded first, while most others are still free to compensate.
    backwards = np.argsort(variance, axis=1, kind="stable")
    ordered = np.stack([block.take(order, 0).take(order, 1) for block, order in zip(second, backwards, strict=True)])
    return backwards, np.linalg.cholesky(ordered)


def uncompensated_power(moments: Moments, damping: float) -> Array:
    """Return the part of each input's power that the inputs which `round_compensating` rounds later cannot mimic."""
    backwards, factor = _factorize(moments.second(centred=False), moments.rows, damping)
    return np.take_along_axis(factor.diagonal(axis1=1, axis2=2) ** 2, backwards.argsort(axis=1), axis=1).reshape(-1)


def round_compensating(
    exact: Array,
    second: Array,
    rows: int,
    input_scale: float,
    limits: Limits,
    steps: Array | None = None,
    nearest: Callable[[Array], Array] = np.rint,
    damping: float = 0.01,
) -> Array:
    """Round one input's weights at a time, and let the inputs that correlate with it make up for the error.

    This is GPTQ's objective, solved from one Cholesky factor with no inverse, for all blocks at once.
    Each integer stands for its weight's `steps`, or else for 1.
    """
    groups, outputs, _ = exact.shape
    blocks, size, _ = second.shape
    try:
        backwards, factor = _factorize(second, rows, damping, input_scale)
    except np.linalg.LinAlgError:
        return np.asarray(nearest(exact if steps is None else exact / steps).clip(*limits))
    factor /= factor.diagonal(axis1=1, axis2=2)[:, None, :].copy()
    feedback = np.ascontiguousarray(factor[:, ::-1, ::-1].transpose(0, 2, 1))
    order = (np.arange(blocks)[:, None], backwards[:, ::-1])

    def by_input(values: Array | float) -> Array:
        if not isinstance(values, np.ndarray):
            return np.broadcast_to(np.float32(values), (1, size, 1))
        return np.asarray(values.transpose(0, 2, 1).reshape(blocks, size, outputs)[order])

    wanted, sizes, lows, highs = map(by_input, (exact, 1 if steps is None else steps, *limits))
    rounded, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, size, _STRIP):
        strip = slice(start, min(start + _STRIP, size))
        targets = wanted[:, strip] + feedback[:, strip, :start] @ errors[:, :start]
        for k in range(strip.start, strip.stop):
            target = targets[:, k - start] + (feedback[:, k : k + 1, start:k] @ errors[:, start:k])[:, 0]
            step = sizes[:, k]
            np.minimum(np.maximum(nearest(target / step), lows[:, k]), highs[:, k], out=rounded[:, k])
            # A pruned weight stays zero.
            rounded[:, k] *= wanted[:, k] != 0
            np.subtract(wanted[:, k], rounded[:, k] * step, out=errors[:, k])
    wanted[order] = rounded
    return np.asarray(wanted.reshape(groups, -1, outputs).transpose(0, 2, 1))
