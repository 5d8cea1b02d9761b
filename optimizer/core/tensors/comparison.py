"""The distance between two sets of outputs that should be the same."""

import math

from optimizer.runtime import Array, Feed, np

# Runtimes approximate a sigmoid to an absolute error. In an output that stays below FAINT, that is all there is.
FAINT, SIGMOID_ERROR = 1e-3, 2.5e-7


def on_sigmoid_grid(values: Array) -> bool:
    """Whether these are what is left of FP32 sums with 0.5, as an approximated sigmoid's small values are."""
    return not (values.astype(np.float64) * 2**25 % 1).any()


def _relative_error(wanted: Array, got: Array) -> float:
    if wanted.dtype.kind not in "fiub":
        return math.sqrt((wanted.astype(str) != got.astype(str)).mean()) if wanted.size else 0.0
    # An infinity that both have is no error.
    compared = ~(np.isinf(wanted) & (wanted == got))
    a, b = wanted[compared].astype(np.float64), got[compared].astype(np.float64)
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf
    errors = np.abs(a - b)
    if ((a >= 0) & (a < FAINT)).all() and (on_sigmoid_grid(a) or on_sigmoid_grid(b)):
        errors[errors <= SIGMOID_ERROR] = 0
    return math.sqrt((errors @ errors) / (a @ a or 2))


def distance(reference: Feed, outputs: Feed) -> float:
    """Return the largest relative error of any output, or infinity where a shape differs or a value is not finite."""
    if any(name not in outputs or outputs[name].shape != wanted.shape for name, wanted in reference.items()):
        return math.inf
    return max((_relative_error(wanted, outputs[name]) for name, wanted in reference.items()), default=0.0)
