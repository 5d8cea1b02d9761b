"""`size`: a gate on how well an engine compresses, for devices that download it."""

import zlib
from collections.abc import Mapping

from optimizer.api import Artifact, Context, Gate, Options, Pass, Verdict


class SizeOptions(Options):
    max_kb: float
    """The largest download."""
    level: int = 6
    """zlib's effort."""


def run(options: SizeOptions, context: Context) -> None:
    # An engine may be several files: OpenVINO's weights, for one, are in a .bin beside the .xml.
    files = context.inputs["engine"].engine.files
    packed = sum(len(zlib.compress(path.read_bytes(), options.level)) for path in files)
    context.describe("gate", kb=packed / 1000)


def judge(options: SizeOptions, artifacts: Mapping[str, Artifact]) -> Verdict:
    return Verdict([Gate.limit("download_kb", artifacts["gate"].meta["kb"], "max", options.max_kb, "max_kb")])


# `max_kb` stays out of the key, so a new limit is judged without compressing again.
PASS = Pass(SizeOptions, run, takes=("engine",), gives=("gate",), judge=judge, unkeyed=("max_kb",))
