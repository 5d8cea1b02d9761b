"""Our INT8 engine for OpenVINO beside NNCF's, which quantises OpenVINO's own IR, taking turns at batch 1 and 8.

python benchmarks/openvino_int8.py --data DIR --work DIR [MODEL ...]
"""

import os
from functools import partial
from statistics import median
from typing import Any

import measuring
import numpy as np
import peers
from workloads import prepare, write_recipe

from optimizer.backends import timing


def main() -> None:
    os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
    import nncf
    import openvino as ov

    given = measuring.arguments(__doc__, ["resnet50"]).parse_args()
    for name in given.models:
        folder = prepare(name, given.data, given.work)
        data = {"calibration": {"npz": "calibration.npz"}, "validation": {"npz": "validation.npz", "limit": 8}}
        passes = ["calibrate", "int8", "build", measuring.OPEN_GATE]
        recipe = write_recipe(folder / "ov.yaml", model="model.onnx", target="openvino", data=data, passes=passes)
        engine, core = measuring.optimize(recipe)[0]["engines"][0], ov.Core()
        samples = nncf.Dataset(peers.batches(dict(np.load(folder / "calibration.npz")), 1))
        models = {"fp32": folder / "model.onnx", "optimize": folder / "ov" / engine["path"]}
        models["nncf"] = nncf.quantize(core.read_model(folder / "model.onnx"), samples)
        compiled = [core.compile_model(model, "CPU", engine["settings"]["config"]) for model in models.values()]
        rows: list[dict[str, Any]] = [
            {"tool": tool} | measuring.scores(np.concatenate([run(f)[0] for f in _inputs(folder)]), folder)
            for tool, run in zip(models, compiled, strict=True)
        ]
        for size in (1, measuring.BATCH):
            feed = {key: array[:size] for key, array in _inputs(folder)[0].items()}
            timers = [timing.wall_clock(partial(run, feed)) for run in compiled]
            times = list(map(median, timing.time_interleaved(timers, seconds=15, warmup=2)))
            for row, seconds in zip(rows, times, strict=True):
                row[f"speed at {size}"] = times[0] / seconds
        measuring.print_table(rows)


def _inputs(folder: Any) -> list[dict[str, Any]]:
    return [{name: array for name, array in feed.items() if name != "label"} for feed in measuring.batches(folder)]


if __name__ == "__main__":
    main()
