"""Our GPU engines beside a default ONNX Runtime session, ModelOpt's Q/DQ model and PyTorch, on one card.

    python benchmarks/gpu.py --data DIR --work DIR [--torch PYTHON] [MODEL ...]

Times are medians on the device, without copies, taking turns. ModelOpt's row needs the modelopt.onnx that
quantisers.py leaves in the work folder. `--build-only` fills the cache, so that several models can build at once.
"""

import json
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

import measuring
import numpy as np
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from workloads import prepare, write_recipe

from optimizer import backends, timing
from optimizer.backends import ort_cuda_runner

SIZES = (1, 32)
DATA = {
    "calibration": {"npz": "calibration.npz"},
    "validation": {"npz": "validation.npz", "label": "label", "batch_size": 32},
}


def _recipes(name: str, folder: Path) -> list[Path]:
    arrays = np.load(folder / "calibration.npz")
    spans = {n: {c: [size, *arrays[n].shape[1:]] for c, size in (("min", 1), ("opt", 32), ("max", 32))} for n in arrays}
    shapes = {"shapes": {"profiles": [spans]}}
    passes: list[Any] = [shapes, "calibrate", "fp16", {"build": {"id": "half"}}]
    convolutional = name.startswith("resnet")
    passes += [{"int8": {"needs": "calibrate", "target": "tensorrt"}}, {"build": {"id": "qdq"}}] * convolutional
    targets = ["onnxruntime-cuda", "tensorrt"]
    recipes = [write_recipe(folder / "gpu.yaml", model="model.onnx", target=targets, data=DATA, passes=passes)]
    if convolutional and (folder / "modelopt.onnx").exists():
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


def _asking(server: "subprocess.Popen[str]", way: str, size: int) -> timing.Timer:
    def timer(count: int) -> list[float]:
        assert server.stdout is not None
        print(way, size, count, file=server.stdin, flush=True)
        return list(json.loads(server.stdout.readline()))

    return timer


def _compare(folder: Path, engines: list[tuple[Path, dict[str, Any]]], server: "subprocess.Popen[str] | None") -> None:
    cast = convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True)
    onnx.save(cast, folder / "cast.onnx")
    rows: list[dict[str, Any]] = [{"engine": "default FP16 session"}]
    loaders: list[Callable[[], Any]] = [lambda: ort_cuda_runner.Runner(folder / "cast.onnx", {"provider": {}}, 0)]
    for release, engine in engines:
        loaders.append(backends.Engine((release / engine["path"]).parent, engine).load)
        accuracy = {key: engine["metrics"][key] for key in ("top1", "agreement", "kl")}
        rows.append({"engine": engine["id"], "int8_share": engine["precision"].get("int8", 0.0)} | accuracy)
    ways = ("eager", "compile") if server else ()
    rows += [{"engine": f"PyTorch {way}"} for way in ways]
    arrays = dict(np.load(folder / "calibration.npz"))
    with ExitStack() as stack:
        runners = [stack.enter_context(closing(load())) for load in loaders]
        for size in SIZES:
            timers = [runner.resident({name: array[:size] for name, array in arrays.items()}) for runner in runners]
            timers += [_asking(server, way, size) for way in ways if server]
            for row, seconds in zip(rows, timing.take_turns(timers, seconds=2, warmup=10), strict=True):
                row[f"ms at {size}"] = 1000 * median(seconds)
    print(f"\n{folder.name} on {engines[0][1]['device']}\n")
    measuring.print_table(rows)


def main() -> None:
    parser = measuring.arguments(__doc__, ["resnet50", "vit", "distilbert"])
    parser.add_argument(
        "--torch", metavar="PYTHON", help="an interpreter that has torch with CUDA, timm and transformers"
    )
    parser.add_argument("--build-only", action="store_true")
    given = parser.parse_args()
    script = Path(__file__).with_name("torch_baseline.py")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = {name: subprocess.Popen([given.torch, script, name], **pipes) for name in given.models if given.torch}
    built = {}
    for name in given.models:
        folder = prepare(name, given.data, given.work)
        releases = {recipe.with_suffix(""): measuring.optimize(recipe)[0] for recipe in _recipes(name, folder)}
        built[name] = [(release, engine) for release, manifest in releases.items() for engine in manifest["engines"]]
    if given.build_only:
        return
    # Nothing is timed while anything compiles.
    ready = {name: server for name, server in servers.items() if server.stdout and server.stdout.readline()}
    for name, engines in built.items():
        _compare(given.work.absolute() / name, engines, ready.get(name))
    for server in servers.values():
        server.communicate()
    if "resnet50" in built:
        _calibration(given.work.absolute() / "resnet50")


if __name__ == "__main__":
    main()
