"""The passes that a recipe has without naming them, and the pipeline of one that has no `passes`."""

from collections.abc import Mapping, Sequence
from typing import Any

from calibration.precisions import FP32, INT8, PRECISIONS
from optimizer.core.system.targets import Target
from optimizer.data import DataSet

SOURCE = "export"
ACCURACY_GATE = "parity"
TASK = "task"
BASELINE_GATE = "regression"


def can_calibrate(data: Mapping[str, DataSet]) -> bool:
    return "calibration" in data and not data["calibration"].synthetic


def tunes_job(data: Mapping[str, DataSet]) -> bool:
    return "validation" in data and data["validation"].raw


def pipeline(targets: Sequence[Target], data: Mapping[str, DataSet], *, staged: bool = False) -> list[Any]:
    """Return passes that build one engine a target, in its preferred precision. INT8 needs real calibration data."""
    calibrated = can_calibrate(data)
    branches: dict[str | None, list[str]] = {}
    for target in targets:
        precision = next((p for p in target.definition.precisions if calibrated or not PRECISIONS[p].quantized), None)
        branches.setdefault(precision, []).append(target.name)
    entries: list[Any] = [SOURCE, "simplify", "shapes"]
    if calibrated:
        entries.append("calibrate")
    trunk = entries[-1]
    for precision, names in branches.items():
        start = {"needs": trunk, "target": names}
        if precision:
            options = {"autotune": True} if precision == INT8.name else {}
            entries += [{precision: start | options}, {"build": {"id": f"{precision}-engine"}}]
        else:
            entries.append({"build": {"id": f"{FP32.name}-engine"} | start})
        entries += [
            "inspect",
            ACCURACY_GATE,
            *["tune"] * (tunes_job(data) and not staged),
            {"benchmark": {"baseline": precision is not None}},
        ]
    return entries
