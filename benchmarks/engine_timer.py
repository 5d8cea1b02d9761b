"""Times one published engine, or a plain FP16 cast in a default ONNX Runtime session, when asked by gpu.py.

    python benchmarks/engine_timer.py ARRAYS.npz RELEASE ENGINE
    python benchmarks/engine_timer.py ARRAYS.npz MODEL.onnx

It answers as torch_baseline.py does. Each runtime has a process of its own, since they bring different CUDA libraries.
"""

import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import optimizer
from optimizer.backends import timing
from optimizer.release.reading import published_engine, read_manifest
from optimizer.runtime.engines import Runner, streams
from optimizer.runtime.manifest import pick


def _default_session(path: Path) -> Runner:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from optimizer.runtime.engines import onnxruntime_cuda
    from optimizer.runtime.engines.onnxruntime_cuda import CudaSettings

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), Path(folder, "cast.onnx"))
        return onnxruntime_cuda.CudaRunner(Path(folder, "cast.onnx"), CudaSettings(), 0)


def _timer(way: str, feed: dict[str, Any], source: Path, runner: Runner) -> timing.Timer:
    """`device` leaves the copies out. `numpy` and `array` are whole calls, from the host's memory or the device's."""
    if way == "device":
        return runner.device_timer(feed) or timing.wall_clock(partial(runner.run, feed))
    if way == "array":
        feed = {name: streams.Stream(0).to_device(array) for name, array in feed.items()}
    return timing.wall_clock(partial(optimizer.load(source).run, feed))


def main() -> None:
    # Runtimes print to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    arrays, source = dict(np.load(sys.argv[1])), Path(sys.argv[2])
    if source.is_dir():
        engine = published_engine(source, pick(read_manifest(source).engines, sys.argv[3]))
        runner = engine.load()
        if engine.inputs[0].pixels:
            arrays = {
                name: (64 * a.transpose(0, 2, 3, 1) + 128).clip(0, 255).astype(np.uint8, order="C")
                for name, a in arrays.items()
            }
    else:
        runner = _default_session(source)
    print("ready", file=answers, flush=True)
    timers: dict[tuple[str, str], timing.Timer] = {}
    for line in sys.stdin:
        way, size, count = line.split()
        if (way, size) not in timers:
            timers[way, size] = _timer(way, {name: a[: int(size)] for name, a in arrays.items()}, source, runner)
        print(json.dumps(timers[way, size](int(count))), file=answers, flush=True)


if __name__ == "__main__":
    main()
