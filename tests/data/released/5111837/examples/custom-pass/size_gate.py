"""`size`: a gate on how well an engine compresses, for devices that download it."""

import zlib
from collections.abc import Mapping

from optimizer.api import Artifact
from optimizer.api import Context
from optimizer.api import Gate
from optimizer.api import Options
from optimizer.api import Pass
from optimizer.api import Verdict


class SizeOptions(Options):
    max_kb: float
    """The largest download."""
    level: int = 6
    """zlib's effort."""


def run(options: SizeOptions, context: Context) -> None:
    engine = context.inputs["engine"]
    packed = zlib.compress((engine.folder / engine.meta["file"]).read_bytes(), options.level)
    context.describe("gate", kb=len(packed) / 1000)


def judge(options: SizeOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    return Verdict([Gate.limit("download_kb", artifacts["gate"].meta["kb"], "max", options.max_kb, "max_kb")])


# `max_kb` stays out of the key, so a new limit is judged without compressing again.
PASS = Pass(SizeOptions, run, takes=("engine",), gives=("gate",), judge=judge, unkeyed=("max_kb",))
