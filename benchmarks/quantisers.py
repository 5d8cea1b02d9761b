"""Our quantiser beside NNCF, ModelOpt and ONNX Runtime's, all at their defaults on the same 256 samples.

    python benchmarks/quantisers.py --data DIR --work DIR [--modelopt PYTHON] [--budget] [MODEL ...]

Accuracy is on all of the validation data. Speed is over FP32 on ONNX Runtime's CPU provider, taking turns. The rows
for TensorRT's scheme are simulated, and have no speed. A peer's result is kept in the work folder: delete it to rerun.
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import measuring
from workloads import prepare, write_recipe

from calibration.graphs.session import Session
from optimizer.backends import timing

MODELS = ["resnet50", "distilbert", "resnet18", "minilm", "vit"]
BUDGET = {"budget": {"agreement": {"min": 0.985}}}


def _scored(row: dict[str, Any], model: Path, folder: Path, *, gpu: bool) -> dict[str, Any]:
    accuracy = measuring.scores(measuring.outputs(model, folder, simulate=gpu), folder)
    return row | accuracy | {"int8_share": measuring.share(model, "int8"), "file": None if gpu else str(model)}


def peer(name: str, folder: Path, python: str) -> dict[str, Any]:
    result, model = folder / f"{name}.json", folder / f"{name}.onnx"
    if not result.exists():
        script = Path(__file__).with_name("peers.py")
        output, peak = measuring.measured(
            python, script, name, folder / "model.onnx", folder / "calibration.npz", model
        )
        row = {"tool": name, "seconds": float(output.split()[-1]), "peak_gib": peak / 2**30}
        result.write_text(json.dumps(_scored(row, model, folder, gpu=name == "modelopt")))
    return dict(json.loads(result.read_text()))


def _quantise(name: str, folder: Path, target: str, options: dict[str, Any]) -> tuple[dict[str, Any], int, Path]:
    gpu = target != "onnxruntime-cpu"
    data = {"calibration": {"npz": "calibration.npz"}, "validation": {"npz": "validation.npz", "limit": 8}}
    build = {"build": {"validate": "deferred"} if gpu else {}}
    passes = [{"calibrate": {"device": "cpu"}}, {"int8": options}, build, measuring.OPEN_GATE]
    recipe = write_recipe(folder / f"{name}.yaml", model="model.onnx", target=target, data=data, passes=passes)
    manifest, peak = measuring.optimize(recipe)
    return manifest, peak, folder / name / manifest["engines"][0]["path"]


def ours(folder: Path, *, tensorrt: bool, budget: bool) -> list[dict[str, Any]]:
    shutil.rmtree(folder / "cache", ignore_errors=True)
    manifest, peak, model = _quantise("ours", folder, "onnxruntime-cpu", {})
    cold, calibrating = measuring.seconds(manifest, "calibrate", "int8"), measuring.seconds(manifest, "calibrate")
    again = measuring.seconds(_quantise("again", folder, "onnxruntime-cpu", {"method": "percentile"})[0], "int8")
    row = {"tool": "optimize", "seconds": cold, "peak_gib": peak / 2**30, "cold_over_again": cold / again}
    rows = [_scored(row, model, folder, gpu=False)]
    more: dict[str, tuple[str, dict[str, Any]]] = {"optimize-tensorrt": ("onnxruntime-cuda", {})} if tensorrt else {}
    if budget:
        more["optimize-budget"] = ("onnxruntime-cpu", BUDGET)
    for name, (target, options) in more.items():
        manifest, peak, model = _quantise(name, folder, target, options)
        row = {"tool": name, "seconds": calibrating + measuring.seconds(manifest, "int8")}
        rows.append(_scored(row, model, folder, gpu=target != "onnxruntime-cpu"))
    return rows


def add_speeds(rows: list[dict[str, Any]], folder: Path) -> None:
    files = [row.pop("file") for row in rows]
    sessions = [Session(Path(file)) for file in (folder / "model.onnx", *files) if file]
    feed = next(measuring.batches(folder))
    timers = [timing.wall_clock(partial(session.run, feed)) for session in sessions]
    fp32, *others = map(median, timing.time_interleaved(timers, seconds=20, warmup=1))
    for row, seconds in zip((row for row, file in zip(rows, files, strict=True) if file), others, strict=True):
        row["speed"] = fp32 / seconds


def main() -> None:
    parser = measuring.arguments(__doc__, MODELS)
    parser.add_argument("--modelopt", metavar="PYTHON", help="an interpreter that has nvidia-modelopt[onnx]")
    parser.add_argument("--budget", action="store_true", help="also search for 98.5%% agreement, as NNCF does slowly")
    given = parser.parse_args()
    for name in given.models:
        folder = prepare(name, given.data, given.work)
        peers = ["nncf", "ort-static"]
        if "resnet" not in name:
            peers.append("ort-dynamic")
        if given.budget:
            peers.append("nncf-budget")
        rows = ours(folder, tensorrt=bool(given.modelopt), budget=given.budget)
        rows += [peer(tool, folder, sys.executable) for tool in peers]
        if given.modelopt:
            rows.append(peer("modelopt", folder, given.modelopt))
        add_speeds(rows, folder)
        print(f"\n{name}\n")
        measuring.print_table(rows)


if __name__ == "__main__":
    main()
