"""For `optimize diagnose`: whether the ranges that calibration saw are those of the validation data."""

from typing import Any

import numpy as np

from calibration.graphs.graph import name_of
from calibration.graphs.session import Session
from calibration.rewrites import widen
from calibration.statistics import RequiredStats, Statistics
from calibration.statistics.collect import collect
from optimizer.api import STATISTICS, Context
from optimizer.pipeline.search import read_batches

_SAMPLES = 64
# A range is off if it is so many times as wide on the validation data, which is then clipped, or on the calibration
# data, which leaves it few levels.
_CLIPPED, _COARSE = 1.5, 4
# Some tensors' extremes are rare, so this share of them must be off, unless an input is.
_MIN_SHARE = 0.25


def describe_mismatch(context: Context[Any]) -> str | None:
    """Return how the ranges in the step's statistics differ from those on its data set "validation", if they do."""
    calibrated = Statistics.load(context.inputs["statistics"].folder / STATISTICS)
    if not (names := [name for name in calibrated.ranges if name in calibrated.channels]):
        return None
    model, batches = widen.in_fp32(context.load_model()), read_batches(context, "validation", _SAMPLES)
    feeds = context.inputs["model"].model.calibration_feeds((batch.feed for batch in batches), lambda: Session(model))
    seen = collect(model, RequiredStats(ranges=frozenset(names)), feeds).ranges
    spans = {name: (np.ptp([0, *calibrated.ranges[name]]), np.ptp([0, *seen[name]])) for name in names}
    off = [name for name, (before, now) in spans.items() if now > _CLIPPED * before or before > _COARSE * now]
    if len(off) < _MIN_SHARE * len(names) and {*off}.isdisjoint(map(name_of, model.graph.inputs)):
        return None
    before, now = (f"{low:.3g} to {high:.3g}" for low, high in (calibrated.ranges[off[0]], seen[off[0]]))
    return (
        f"  {len(off)} of {len(names)} tensors have another range. The first is `{off[0]}`: "
        f"{before} in calibration, and {now} in validation."
    )
