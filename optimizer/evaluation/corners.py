"""Gates on each output at the corners of the profiles, where an engine runs other kernels than on the data."""

import math
from collections.abc import Collection

from optimizer.evaluation.evaluation import Corner, Evaluation
from optimizer.evaluation.verdicts import Gate
from optimizer.runtime.metrics import Tolerance

# A corner may be this many times as wrong as the worst real sample, since its inputs are only made to fit.
_FACTOR = 3
# And never more than this, over its norm and over its variation.
_MOST_RELATIVE, _MOST_SCALED = 0.5, 0.8


def _gate(corner: Corner, name: str, allowed: Tolerance, *, by_value: bool) -> Gate | None:
    place = f"at {corner.label}, `{corner.output}`"
    if not math.isfinite(corner.relative):
        failure = f"{place} holds NaN or infinity. Narrow the profile."
        return Gate(name, math.inf, "max", allowed.relative_error, failure)
    if corner.misshapen:
        failure = f"{place} has another shape than the reference's. Narrow the profile."
        return Gate(name, math.inf if by_value else 0, "max", allowed.relative_error, failure)
    gates = []
    for what, error, least, seen, most in (
        ("relative error", corner.relative, allowed.relative_error, corner.worst_relative, _MOST_RELATIVE),
        ("scaled error", corner.scaled, allowed.sample_error, corner.worst_scaled, _MOST_SCALED),
    ):
        # Whether real samples may be this far off is for the metrics to say.
        if seen <= most:
            limit = max(least, min(_FACTOR * seen, most))
            failure = f"{place} has a {what} of {error:.3g}, and the limit is {limit:.3g}. Narrow the profile."
            gates.append(Gate(name, error, "max", limit, failure))
    return min(gates, key=lambda gate: gate.passed, default=None)


def judge(evaluation: Evaluation, allowed: Tolerance, by_value: Collection[str | None]) -> tuple[list[Gate], list[str]]:
    """Return gates and caveats. The outputs in `by_value` are compared value by value, and must keep their shape."""
    several = len({corner.output for corner in evaluation.corners}) > 1
    gates, unjudged = [], {}
    for corner in evaluation.corners:
        name = f"corner[{corner.label}, {corner.output}]" if several else f"corner[{corner.label}]"
        if gate := _gate(corner, name, allowed, by_value=corner.output in by_value):
            gates.append(gate)
        else:
            unjudged[corner.output] = corner.worst_relative
    caveat = "the corners of `{}` were only checked for NaN, since real samples already have errors of {:.0%}"
    caveats = [caveat.format(output, error) for output, error in unjudged.items()]
    return gates, caveats
