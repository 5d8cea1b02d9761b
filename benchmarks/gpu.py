"""Our GPU engines beside a default ONNX Runtime session, ModelOpt's Q/DQ model and PyTorch, on one card.

    python benchmarks/gpu.py --data DIR --work DIR [--torch PYTHON] [--target T] [MODEL ...]

Times are medians on the device, without copies, taking turns. ModelOpt's row needs the modelopt.onnx that
quantisers.py leaves in the work folder. A contender that fails has no figures, and the others go on.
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

from optimizer import timing

SIZES = (1, 32)
DATA = {
    "calibration": {"npz": "calibration.npz"},
    "validation": {"npz": "validation.npz", "label": "label", "batch_size": 32},
}
Server = subprocess.Popen[str]
# A row of the table, the process that times it, and the way to ask of that process.
Contender = tuple[dict[str, Any], Server, str]


def _recipes(folder: Path, targets: list[str]) -> list[Path]:
    arrays = np.load(folder / "calibration.npz")
    spans = {n: {c: [size, *arrays[n].shape[1:]] for c, size in (("min", 1), ("opt", 32), ("max", 32))} for n in arrays}
    shapes = {"shapes": {"profiles": [spans]}}
    passes: list[Any] = ["simplify", shapes, "calibrate", "fp16", {"build": {"id": "half"}}]
    quantised = folder.name.startswith("resnet") and "tensorrt" in targets
    passes += [{"int8": {"needs": "calibrate", "target": "tensorrt"}}, {"build": {"id": "qdq"}}] * quantised
    recipes = [write_recipe(folder / "gpu.yaml", model="model.onnx", target=targets, data=DATA, passes=passes)]
    if quantised and (folder / "modelopt.onnx").exists():
        # Its float remainder goes to FP16 as ours does, and its reference is the same FP32 model.
        gate = {"parity": measuring.OPEN_GATE["parity"] | {"reference": "model.onnx"}}
        passes = [shapes, "fp16", {"build": {"id": "modelopt"}}, gate]
        recipes.append(
            write_recipe(folder / "peer.yaml", model="modelopt.onnx", target="tensorrt", data=DATA, passes=passes)
        )
    return recipes


def _calibration(folder: Path) -> None:
    seconds = {}
    for device in ("cpu", "cuda"):
        data = {"calibration": {"npz": "calibration.npz", "batch_size": 32}, "validation": {"random": 1}}
        passes = [{"calibrate": {"device": device}}, "build"]
        recipe = write_recipe(folder / "stats.yaml", model="model.onnx", data=data, passes=passes)
        seconds[device] = measuring.seconds(measuring.optimize(recipe, "--rerun", "calibrate")[0], "calibrate")
    measuring.print_table([{"calibrate": folder.name} | seconds | {"speed": seconds["cpu"] / seconds["cuda"]}])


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


def _contenders(folder: Path, targets: list[str], torch: str | None) -> list[Contender]:
    def timed(*words: Any) -> Server:
        return _serve(sys.executable, "engine_timer.py", folder / "calibration.npz", *words)

    compiling = _serve(torch, "torch_baseline.py", folder.name) if torch else None
    found = [({"engine": "default FP16 session"}, timed(folder / "model.onnx"), "-")]
    for recipe in _recipes(folder, targets):
        with suppress(subprocess.CalledProcessError):
            for engine in measuring.optimize(recipe)[0]["engines"]:
                row = {"engine": engine["id"], "int8_share": engine["precision"].get("int8", 0.0)}
                row |= {key: engine["metrics"][key] for key in ("top1", "agreement", "kl")}
                found.append((row, timed(recipe.with_suffix(""), engine["id"]), "-"))
    return found + [({"engine": f"PyTorch {way}"}, compiling, way) for way in ("eager", "compile") if compiling]


def _compare(contenders: list[Contender]) -> None:
    servers = {server for _, server, _ in contenders}
    # Nothing is timed until all have loaded or compiled.
    for server in servers:
        assert server.stdout is not None
        server.stdout.readline()
    for size in SIZES:
        timers = [_asking(server, way, size) for _, server, way in contenders]
        for (row, _, _), seconds in zip(contenders, timing.take_turns(timers, seconds=2, warmup=10), strict=True):
            row[f"ms at {size}"] = 1000 * median(seconds)
    measuring.print_table([row for row, _, _ in contenders])
    for server in servers:
        server.kill()
        server.wait()


def main() -> None:
    parser = measuring.arguments(__doc__, ["resnet50", "vit", "distilbert"])
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter with torch for CUDA, timm and transformers")
    parser.add_argument("--target", action="append", metavar="T", help="default: onnxruntime-cuda and tensorrt")
    given = parser.parse_args()
    for name in given.models:
        folder = prepare(name, given.data, given.work)
        contenders = _contenders(folder, given.target or ["onnxruntime-cuda", "tensorrt"], given.torch)
        print(f"\n{name}\n")
        _compare(contenders)
        if name == "resnet50":
            _calibration(folder)


if __name__ == "__main__":
    main()
