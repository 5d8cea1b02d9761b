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

import numpy as np

from optimizer.backends import timing
from optimizer.release.reading import published_engine, read_manifest
from optimizer.runtime.engines import Runner
from optimizer.runtime.manifest import pick


def _default_session(path: Path) -> Runner:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from optimizer.runtime.engines import onnxruntime_cuda
    from optimizer.runtime.engines.onnxruntime_cuda import CudaSettings

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), Path(folder, "cast.onnx"))
        return onnxruntime_cuda.CudaRunner(Path(folder, "cast.onnx"), CudaSettings(), 0)


def main() -> None:
    # Runtimes print to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    arrays, source = dict(np.load(sys.argv[1])), Path(sys.argv[2])
    if source.is_dir():
        engine = published_engine(source, pick(read_manifest(source).engines, sys.argv[3]))
        runner = engine.load()
    else:
        runner = _default_session(source)
    print("ready", file=answers, flush=True)
    timers: dict[tuple[str, str], timing.Timer] = {}
    for line in sys.stdin:
        way, size, count = line.split()
        if (way, size) not in timers:
            feed = {name: array[: int(size)] for name, array in arrays.items()}
            timers[way, size] = runner.device_timer(feed) or timing.wall_clock(partial(runner.run, feed))
        print(json.dumps(timers[way, size](int(count))), file=answers, flush=True)


if __name__ == "__main__":
    main()
