"""The seconds that the demo takes cold and fully cached, and `optimize --help`, beside importing onnx.

python benchmarks/startup.py
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import measuring

from optimizer.backends import timing


def _timer(*words: Any) -> timing.Timer:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return timing.wall_clock(partial(subprocess.run, words, check=True, capture_output=True, env=environment))


def main() -> None:
    command, recipe = Path(sys.executable).with_name("optimize"), Path(__file__).parents[1] / "recipes/digits.yaml"
    with tempfile.TemporaryDirectory() as folder:
        demo = _timer(command, "run", recipe, "--out", Path(folder, "out"), "--cache-dir", Path(folder, "cache"))
        timers = {"import onnx": _timer(sys.executable, "-c", "import onnx"), "--help": _timer(command, "--help")}
        seconds = {"demo, cold": demo(1)[0]}
        samples = timing.time_interleaved([*timers.values(), demo], seconds=15, warmup=0)
    seconds |= dict(zip([*timers, "demo, cached"], map(median, samples), strict=True))
    measuring.print_table([{"work": n, "seconds": s, "ratio": s / seconds["import onnx"]} for n, s in seconds.items()])


if __name__ == "__main__":
    main()
