"""`baseline`: the FP32 model, built as the engine was, for `benchmark` to time that engine against."""

from optimizer.api import Context, Pass
from passes import build


def run(options: build.BuildEntry, context: Context[build.BuildFacts]) -> None:
    build.build_engine(options, context, "fp32", "baseline")


PASS = Pass(
    build.BuildEntry,
    run,
    takes=("fp32", "original"),
    may_take=("profiles", "fold"),
    gives=("baseline",),
    tools=("onnx",),
    per_target=True,
    prepare=build.prepare,
    internal=True,
)
