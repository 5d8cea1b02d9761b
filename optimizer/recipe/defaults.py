"""The pipeline of a recipe that has no `passes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from optimizer.data import DataSet
from optimizer.system.targets import Target


def pipeline(targets: Sequence[Target], data: Mapping[str, DataSet]) -> list[Any]:
    """One engine a target, in the precision that it prefers. INT8 needs real calibration data, or gives way to FP32."""
    calibrated = "calibration" in data and not data["calibration"].synthetic
    branches: dict[str | None, list[str]] = {}
    for target in targets:
        precision = next((p for p in target.runtime.precisions if calibrated or p != "int8"), None)
        branches.setdefault(precision, []).append(target.name)
    entries: list[Any] = ["export", "simplify", "shapes", *["calibrate"] * calibrated]
    trunk = entries[-1]
    for precision, names in branches.items():
        start = {"needs": trunk, "target": names}
        entries += [{precision: start}] if precision else []
        entries.append({"build": {"id": f"{precision or 'fp32'}-engine"} | ({} if precision else start)})
        entries += ["inspect", "parity", {"benchmark": {"baseline": precision is not None}}]
    return entries
