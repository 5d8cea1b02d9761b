"""The limits of the default gates, for each precision."""

import math
from dataclasses import replace

from calibration.precisions import BF16, FP8, FP16, FP32, INT4, INT8
from optimizer.runtime.metrics import Tolerance


def _scaled(allowed: Tolerance, factor: float) -> Tolerance:
    """Return the limits for `factor` times the harm. What a score loses grows as the errors' squares do."""
    floors = ("agreement", "decisions", "rare_values", "cosine", "recall", "overlap")
    errors = ("relative_error", "scaled_error", "channel_error", "sample_error", "score_shift")
    changed = {name: round(max(1 - (1 - getattr(allowed, name)) * factor, 0), 9) for name in floors}
    return replace(allowed, **changed, **{name: round(getattr(allowed, name) * factor**0.5, 9) for name in errors})


def within(allowed: Tolerance, drop: float, *, labelled: bool) -> Tolerance:
    """Return the limits for a score that may fall by `drop`. Without labels, the reference stands in for them."""
    if allowed == TOLERANCES[INT4.name]:
        return within(TOLERANCES[INT8.name], drop, labelled=labelled)
    factor = drop / TOLERANCES[INT8.name].drop
    kl = max(allowed.kl, 1.5 * math.log1p(drop))
    loosened = replace(_scaled(allowed, max(factor, 1)), drop=drop, perplexity=drop, kl=kl)
    if labelled:
        return loosened
    # A precision that is more exact than the drop calls for keeps its own limits.
    limits = _scaled(TOLERANCES[INT8.name], factor) if factor < 1 and allowed == TOLERANCES[INT8.name] else loosened
    return replace(limits, drop=drop, perplexity=drop, agreement=1 - drop, decisions=1 - drop)


# For recipe version 1, by the lowest precision in the engine.
_PRECISIONS = (FP32, FP16, BF16, INT8)
_LIMITS = {
    "drop": (0.001, 0.005, 0.01, 0.01),
    "agreement": (0.995, 0.98, 0.95, 0.95),
    "decisions": (0.995, 0.99, 0.98, 0.98),
    "expected_drop": (0.002, 0.005, 0.02, 0.02),
    "rare_values": (0.98, 0.9, 0.85, 0.85),
    "cosine": (0.99999, 0.999, 0.995, 0.98),
    "relative_error": (0.001, 0.03, 0.1, 0.2),
    "scaled_error": (0.02, 0.1, 0.25, 0.25),
    "channel_error": (0.1, 0.3, 0.5, 0.5),
    "sample_error": (0.1, 0.3, 0.5, 0.5),
    "score_shift": (0.01, 0.03, 0.08, 0.08),
    "kl": (0.001, 0.01, 0.025, 0.025),
    "recall": (0.995, 0.98, 0.95, 0.9),
    "overlap": (0.995, 0.98, 0.93, 0.9),
    "perplexity": (0.001, 0.005, 0.01, 0.025),
}
TOLERANCES = {p.name: Tolerance(**{name: row[n] for name, row in _LIMITS.items()}) for n, p in enumerate(_PRECISIONS)}
TOLERANCES[FP8.name] = TOLERANCES[INT8.name]
# A small language model loses this much perplexity at best. Other scores may fall no further than in INT8.
TOLERANCES[INT4.name] = replace(_scaled(TOLERANCES[INT8.name], 3), kl=0.2, perplexity=0.2)
