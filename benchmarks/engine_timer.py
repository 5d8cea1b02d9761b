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

from optimizer import backends
from optimizer.backends import timing
from optimizer.release.loading import pick, published_engine, read_manifest


def _default_session(path: Path) -> backends.Runner:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    from optimizer.backends.onnxruntime import cuda_runner
    from optimizer.backends.onnxruntime.cuda_settings import CudaSettings

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), Path(folder, "cast.onnx"))
        return cuda_runner.Runner(Path(folder, "cast.onnx"), CudaSettings(), 0)


def _published(release: Path, name: str) -> backends.Runner:
    engine = pick(read_manifest(release), name)
    return published_engine(release, engine).load()


def main() -> None:
    # Runtimes print to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    arrays, source = dict(np.load(sys.argv[1])), Path(sys.argv[2])
    runner = _published(source, sys.argv[3]) if source.is_dir() else _default_session(source)
    print("ready", file=answers, flush=True)
    timers: dict[str, timing.Timer] = {}
    for line in sys.stdin:
        _, size, count = line.split()
        if size not in timers:
            feed = {name: array[: int(size)] for name, array in arrays.items()}
            timers = {size: runner.resident(feed) or timing.wall_clock(partial(runner.run, feed))}
        print(json.dumps(timers[size](int(count))), file=answers, flush=True)


if __name__ == "__main__":
    main()
