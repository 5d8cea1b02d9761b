"""What the benchmarks share: running a recipe in a process of its own, and scoring an ONNX file."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from calibration.graphs import graph, precision
from calibration.graphs.session import Session
from calibration.rewrites import widen
from optimizer.backends import layers, timing
from optimizer.backends.engine import BuiltEngine
from optimizer.evaluation import summary
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.reference import Expected
from optimizer.evaluation.request import EvaluationRequest
from optimizer.release.reading import published_engine, read_manifest

BATCH = 8
# A child starts with its parent's peak memory as its own, so a small process stands between.
_LAUNCHER = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""
# The benchmarks score each engine themselves, on all of the data, so the recipe's own gate is kept small and open.
OPEN_GATE = {"parity": {"metrics": {"cosine": {"min": -1}}, "may_lose": "*"}}


def arguments(description: str | None, models: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=models)
    parser.add_argument("--data", type=Path, required=True, help="holds the data sets that docs/benchmarks.md lists")
    parser.add_argument("--work", type=Path, required=True, help="exported models and results are kept here")
    return parser


def measured(*command: Any) -> tuple[str, int]:
    """A command's output, and the peak memory of the largest process under it."""
    done = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, *map(str, command)], stdout=subprocess.PIPE, text=True, check=True
    )
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    return output, int(peak) * 1024


def optimize(recipe: Path, *options: Any) -> tuple[dict[str, Any], int]:
    folder = recipe.with_suffix("")
    run = [sys.executable, "-m", "optimizer", "run", recipe, "--json", "--jobs", 1, "--out", folder]
    output, peak = measured(*run, "--cache-dir", recipe.parent / "cache", *options)
    return json.loads(output), peak


def attempt(recipe: Path, *options: Any) -> dict[str, Any]:
    """The manifest, also of a run that fails its gates."""
    run = [sys.executable, "-m", "optimizer", "run", recipe, "--json", "--jobs", 1, "--out", recipe.with_suffix("")]
    run += ["--cache-dir", recipe.parent / "cache", *options]
    return json.loads(subprocess.run(list(map(str, run)), stdout=subprocess.PIPE, check=False).stdout)


def engine_of(recipe: Path) -> BuiltEngine:
    """The one that `optimize` has published."""
    return published_engine(recipe.with_suffix(""), read_manifest(recipe.with_suffix("")).engines[0])


def latencies(engines: list[BuiltEngine], feed: dict[str, Any], seconds: float = 10) -> list[float]:
    """Medians in seconds, taking turns."""
    timers = [timing.wall_clock(engine.timed_call(engine.load(), feed)) for engine in engines]
    return list(map(median, timing.time_interleaved(timers, seconds=seconds, warmup=2)))


def seconds(manifest: dict[str, Any], *passes: str) -> float:
    return sum(step["seconds"] for step in manifest["steps"] if step["pass"] in passes)


def batches(folder: Path) -> Iterator[dict[str, Any]]:
    arrays = dict(np.load(folder / "validation.npz"))
    for start in range(0, len(next(iter(arrays.values()))), BATCH):
        yield {name: array[start : start + BATCH] for name, array in arrays.items()}


def outputs(model: Path, folder: Path, *, simulate: bool = False) -> Any:
    """`simulate` computes a GPU's graph in float, rounding wherever the GPU would."""
    source = widen.widen(graph.normalize(graph.load(model)), keep_rounding=True) if simulate else model
    session = Session(source, simulate=simulate, optimize=not simulate)
    return np.concatenate([session.run(feed)[session.outputs[0]] for feed in batches(folder)])


def scores(got: Any, folder: Path) -> dict[str, float]:
    if not (folder / "reference.npy").exists():
        np.save(folder / "reference.npy", outputs(folder / "model.onnx", folder))
    labels = np.load(folder / "validation.npz").get("label")
    expected = Expected({"y": np.load(folder / "reference.npy")}, len(got), labels)
    found = Evaluator(lambda: [expected], EvaluationRequest()).evaluate([{"y": got}])
    return summary.figures(found, []) | {"non_finite": sum(found.non_finite.values())}


def share(model: Path, wanted: str) -> float:
    """Of the compute, as the graph asks for it."""
    loaded = graph.normalize(graph.load(model))
    assert wanted != "int8" or precision.is_quantized(loaded)
    return sum((layer.share for layer in layers.compute_layers(loaded, [], {}) if layer.asked == wanted), 0.0)


def print_table(rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[f"{v:.5g}" if isinstance(v := row.get(name, ""), float) else str(v) for name in columns] for row in rows]
    for line in (columns, ["---"] * len(columns), *cells):
        print(f"| {' | '.join(line)} |", flush=True)


def print_ratios(rows: list[dict[str, Any]]) -> None:
    """The rows, and then each over the one before it."""
    ratios = [{name: large[name] / small[name] for name in small} for small, large in pairwise(rows)]
    print_table([*rows, *(ratio | {next(iter(ratio)): "ratio"} for ratio in ratios)])
