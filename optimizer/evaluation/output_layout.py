"""What can be told of an output from its values and shape: where its classes lie, and which values are only filling."""

import math
from collections.abc import Iterator

import numpy as np

from optimizer.runtime import Array

# Large outputs are worked on in parts of about this many values, or one sample.
_PART = 2**19
# Filling lies at least this many times further from zero than any other value on its side.
_GAP = 16


def class_axis(shape: tuple[int, ...]) -> int | None:
    """Return axis 1 of a map whose height and width do not come first, or else the last. None for one number."""
    if len(shape) < 2:
        return None
    channels_last = len(shape) == 4 and shape[1] == shape[2] != shape[3]
    return 1 if len(shape) >= 4 and not channels_last else len(shape) - 1


def class_count(shape: tuple[int, ...]) -> int:
    axis = class_axis(shape)
    return 1 if axis is None else shape[axis]


def sums_to_one(values: Array) -> bool:
    axis = class_axis(values.shape)
    if axis is None or values.shape[axis] < 2 or not values.min() >= 0:
        return False
    return bool(np.allclose(values.sum(axis), 1, atol=1e-2))


def filling(values: Array) -> Array | None:
    """Return where `values` holds a mask constant, such as -10,000 or the largest float, perhaps with a score added."""
    finite, found = only(values, np.isfinite(values)), None
    for sign, extreme in ((-1, -float(finite.min(initial=0))), (1, float(finite.max(initial=0)))):
        if extreme < (90 if sign < 0 else 1e4):
            continue
        sizes = sign * finite
        far = sizes > extreme / 4
        if far.all() or np.count_nonzero(sizes >= extreme / _GAP) > np.count_nonzero(far):
            continue
        level = float(np.median(sizes[far].astype(np.float64)))
        # A channel with a large offset is no mask, so the number must be one that a programmer would write.
        round_number = abs(level / 10 ** round(math.log10(level)) - 1) < 0.05
        if (round_number or level >= 3e4) if sign < 0 else level == extreme:
            found = far if found is None else found | far
    return found


def only(values: Array, where: Array, otherwise: float = 0) -> Array:
    """Return `numpy.where`, with no copy in the usual case that every value is wanted."""
    return values if where.all() else np.where(where, values, otherwise)


def counts(counted: Array, axis: int) -> Array:
    """Return how many are true along `axis`, and at least 1, to divide by."""
    if counted.all():
        return np.full(counted.shape[:axis] + counted.shape[axis + 1 :], max(counted.shape[axis], 1))
    return np.asarray(np.maximum(counted.sum(axis), 1))


def unmasked(values: Array, real: Array | None) -> Array:
    """Return where `values` holds neither filling, infinity nor padding. `real` has its first two axes."""
    counted = np.isfinite(values)
    if (filled := filling(values)) is not None:
        counted &= ~filled
    return np.asarray(counted if real is None else counted & spread(real, values.ndim))


def spread(real: Array, rank: int) -> Array:
    return real.reshape(real.shape + (1,) * (rank - real.ndim))


def parts(array: Array, samples: int) -> Iterator[slice]:
    """Return slices of a batch that are small enough to work on. An output with no batch axis is one part."""
    if array.shape[:1] != (samples,):
        yield slice(None)
        return
    step = max(_PART * samples // max(array.size, 1), 1)
    for start in range(0, samples, step):
        yield slice(start, start + step)
