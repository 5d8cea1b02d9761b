"""Our GPU engines beside a default ONNX Runtime session, ModelOpt's Q/DQ model and PyTorch, on one card.

    python benchmarks/gpu.py --data DIR --work DIR [--torch PYTHON] [--target T] [--all] [MODEL ...]

Times are medians, taking turns, and on the device. --all adds 2:4 sparsity, and the time of `calibrate`. ModelOpt's row
needs the modelopt.onnx that quantisers.py leaves in the work folder. A contender that fails takes no other with it.
"""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import measuring
import numpy as np
from workloads import prepare, write_recipe

from optimizer.backends import timing
from optimizer.runtime.engines import cuda

TARGETS = ["onnxruntime-cuda", "tensorrt", "tensorrt-rtx"]
SIZES = (1, 32)
TORCH_WAYS = ("eager", "compile", "compile+graphs")
DEFAULT, INT8, MODELOPT, BEST = "default FP16 session", "tensorrt INT8", "ModelOpt on tensorrt", "our fastest"
SPARSE = "tensorrt INT8 2:4"
DATA = {
    "calibration": {"npz": "calibration.npz"},
    "validation": {"npz": "validation.npz", "label": "label", "batch_size": 32},
}
Server = subprocess.Popen[str]
# A row of the table, the process that times it, and the way to ask of that process.
Contender = tuple[dict[str, Any], Server, str]


def _recipes(folder: Path, targets: list[str], *, sparse: bool) -> dict[str, Path]:
    """One for each engine, so that one that fails takes no other with it. They share a cache."""
    arrays, convolves = np.load(folder / "calibration.npz"), folder.name.startswith("resnet")
    spans = {n: {c: [size, *arrays[n].shape[1:]] for c, size in (("min", 1), ("opt", 32), ("max", 32))} for n in arrays}

    def recipe(name: str, target: str, *passes: Any, **more: Any) -> Path:
        given = {"model": "model.onnx", "target": target, "data": DATA} | more
        # TensorRT fuses attention only at a profile's one shape, and the build adds that of the first `opt` alone.
        single = [{n: dict.fromkeys(span, span["min"]) for n, span in spans.items()}] if name == "tensorrt-fp16" else []
        shapes = {"shapes": {"profiles": [spans] if convolves else [spans, *single]}}
        return write_recipe(folder / f"{name}.yaml", passes=[shapes, *passes], **given)

    recipes = {f"{target} FP16": recipe(f"{target}-fp16", target, "calibrate", "fp16", "build") for target in targets}
    if "tensorrt-rtx" in targets and not convolves:
        for name in ("int8", "fp8"):
            recipes[f"tensorrt-rtx {name.upper()}"] = recipe(f"rtx-{name}", "tensorrt-rtx", "calibrate", name, "build")
    if "tensorrt" in targets and convolves:
        recipes[INT8] = recipe("tensorrt-int8", "tensorrt", "calibrate", "int8", "build")
    if "tensorrt" in targets and convolves and sparse:
        pruning = ("calibrate", {"prune": {"pattern": "2:4"}}, {"int8": {"check": False}})
        recipes[SPARSE] = recipe("tensorrt-sparse", "tensorrt", *pruning, "build", measuring.OPEN_GATE)
    if "tensorrt" in targets and (folder / "modelopt.onnx").exists():
        # Its float remainder goes to FP16 as ours does. With no calibration data, the build leaves its Q/DQ as it is.
        gate = {"parity": measuring.OPEN_GATE["parity"] | {"reference": "model.onnx"}}
        own = {"model": "modelopt.onnx", "data": {"validation": DATA["validation"]}}
        recipes[MODELOPT] = recipe("tensorrt-modelopt", "tensorrt", "fp16", "build", gate, **own)
    return recipes


def _calibration(folder: Path) -> None:
    """The whole step. The larger set, which is only timed, tells the cost of starting from that of the samples."""
    rows = []
    for arrays in ("calibration.npz", "validation.npz"):
        row: dict[str, Any] = {}
        for device in ("cpu", "cuda"):
            label = {"label": "label"} if arrays == "validation.npz" else {}
            data = {"calibration": {"npz": arrays, "batch_size": 32} | label, "validation": {"random": 1}}
            passes = [{"calibrate": {"device": device}}, "build"]
            recipe = write_recipe(folder / "stats.yaml", model="model.onnx", data=data, passes=passes)
            manifest = measuring.optimize(recipe, "--rerun", "calibrate")[0]
            (step,) = (step for step in manifest["steps"] if step["pass"] == "calibrate")
            row |= {"calibrate, samples": step["notes"]["samples"], f"{device} seconds": step["seconds"]}
        rows.append(row | {"speed": row["cpu seconds"] / row["cuda seconds"]})
    measuring.print_table([rows[0] | {"target": 5}, rows[1]])


def _serve(python: str, script: str, *words: Any) -> Server:
    command = [python, Path(__file__).with_name(script), *words]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _asking(server: Server, way: str, size: int) -> timing.Timer:
    def timer(count: int) -> list[float]:
        assert server.stdout is not None
        with suppress(OSError):
            print(way, size, count, file=server.stdin, flush=True)
        return list(json.loads(server.stdout.readline() or "[Infinity]"))

    return timer


def _contenders(folder: Path, targets: list[str], torch: str | None, *, sparse: bool) -> list[Contender]:
    def timed(*words: Any) -> Server:
        return _serve(sys.executable, "engine_timer.py", folder / "calibration.npz", *words)

    compiling = _serve(torch, "torch_baseline.py", folder.name) if torch else None
    found = [({"engine": DEFAULT}, timed(folder / "model.onnx"), "device")]
    for name, recipe in _recipes(folder, targets, sparse=sparse).items():
        try:
            (engine,) = measuring.optimize(recipe)[0]["engines"]
        except subprocess.CalledProcessError:
            print(f"{name} failed")
            continue
        row = {"engine": name, "int8_share": engine["precision"].get("int8", 0.0)}
        row |= {key: engine["metrics"][key] for key in ("top1", "agreement", "kl")}
        found.append((row, timed(recipe.with_suffix(""), engine["id"]), "device"))
    return found + [({"engine": f"PyTorch {way}"}, compiling, way) for way in TORCH_WAYS if compiling]


def _ratios(name: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each speed-up that has a target, and the target."""
    times = {row["engine"]: {size: row[f"ms at {size}"] for size in SIZES} for row in rows}
    if ours := [own for engine, own in times.items() if engine.endswith(("FP16", "INT8"))]:
        times[BEST] = {size: min(own[size] for own in ours) for size in SIZES}
    wanted = [
        ("onnxruntime-cuda FP16", DEFAULT, {1: 3 if name.startswith("resnet") else 2, 32: 1.4}),
        (INT8, "tensorrt FP16", {32: 1.4} if name.startswith("resnet") else {}),
        (INT8, MODELOPT, {32: 1.05}),
        (SPARSE, INT8, {32: 1}),
        *((BEST, f"PyTorch {way}", dict.fromkeys(SIZES, 1)) for way in TORCH_WAYS),
    ]
    return [
        {"engine": own, "over": peer, "batch": size, "speed": times[peer][size] / times[own][size], "target": least}
        for own, peer, targets in wanted
        for size, least in targets.items()
        if own in times and peer in times
    ]


def _compare(name: str, contenders: list[Contender]) -> None:
    servers = {server for _, server, _ in contenders}
    # Nothing is timed until all have loaded or compiled.
    for server in servers:
        assert server.stdout is not None
        server.stdout.readline()
    for size in SIZES:
        timers = [_asking(server, way, size) for _, server, way in contenders]
        for (row, _, _), seconds in zip(contenders, timing.time_interleaved(timers, seconds=2, warmup=10), strict=True):
            row[f"ms at {size}"] = 1000 * median(seconds)
    rows = [row for row, _, _ in contenders]
    for table in (rows, _ratios(name, rows)):
        measuring.print_table(table)
        print()
    for server in servers:
        server.kill()
        server.wait()


def main() -> None:
    parser = measuring.arguments(__doc__, ["resnet50", "vit", "distilbert"])
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter with torch for CUDA, timm and transformers")
    parser.add_argument("--target", action="append", metavar="T", help="default: all three")
    parser.add_argument("--all", action="store_true")
    given = parser.parse_args()
    for name in given.models:
        folder = prepare(name, given.data, given.work)
        contenders = _contenders(folder, given.target or TARGETS, given.torch, sparse=given.all)
        print(f"\n{name} on {cuda.gpus()[0]}\n")
        _compare(name, contenders)
        if name == "resnet50" and given.all:
            _calibration(folder)


if __name__ == "__main__":
    main()
