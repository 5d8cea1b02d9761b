"""Measures all that docs/benchmarks.md shows for a CPU, or for a GPU.

    python benchmarks/suite.py cpu --data DIR --work DIR [--peers PYTHON] [--infinity PROGRAM]
    python benchmarks/suite.py gpu --data DIR --work DIR [--peers PYTHON] [--model FOLDER]

Each part's tables and log are kept in the work folder's `results/`. A part that has its tables there is not run again,
so a run that was stopped goes on where it ended. The exit status is 1 if a part failed.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

# A script, with its rows and options. It is given those of this command's flags that it names in braces.
PARTS = {
    "cpu": {
        "int4": "generation.py int4 int4_gpt2",
        "gains": "deployed.py pp-lcnet shufflenet yolov5n pp-ocr-det",
        "start-up": "startup.py",
        "jobs": "jobs.py yolo e5-int8 memory --peers={peers}",
        "ocr": "ocr.py pages",
        "server": "serving.py sentences images lone --infinity={infinity}",
        "quantisers": "quantisers.py resnet50 distilbert",
        "recipes": "recipes.py",
    },
    "gpu": {
        "engines": "gpu.py resnet50 --target=onnxruntime-cuda --target=tensorrt --torch={peers}",
        "jobs": "jobs.py resnet50 resnet50-1080p e5 calls --peers={peers}",
        "calls": "jobs.py calls --target=tensorrt",
        "tokens": "generation_jobs.py gpu --peers={peers} --model={model}",
    },
}


def _measure(part: str, tables: Path, given: argparse.Namespace) -> None:
    script, *words = (word.format(**vars(given)) for word in part.split())
    folders = [] if script == "startup.py" else ["--data", given.data, "--work", given.work]
    command = [sys.executable, Path(__file__).with_name(script), *folders]
    command += [word for word in words if not word.endswith("=None")]
    partial, start = tables.with_suffix(".partial"), time.perf_counter()
    with partial.open("w") as output, tables.with_suffix(".log").open("w") as log:
        if subprocess.run(command, stdout=output, stderr=log, check=False).returncode == 0:
            print(f"\nThis took {time.perf_counter() - start:.0f} s.", file=output)
            partial.rename(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=PARTS)
    parser.add_argument("--data", type=Path, required=True, help="holds the data sets that docs/benchmarks.md lists")
    parser.add_argument("--work", type=Path, required=True, help="exported models and results are kept here")
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="runs peers that are installed apart")
    parser.add_argument("--infinity", metavar="PROGRAM", help="`infinity_emb`, in an environment of its own")
    parser.add_argument("--model", metavar="FOLDER", help="SmolLM2, for a host that cannot download it")
    given = parser.parse_args()
    results = {name: given.work / "results" / f"{given.device}-{name}.md" for name in PARTS[given.device]}
    (given.work / "results").mkdir(parents=True, exist_ok=True)
    for name, tables in results.items():
        if not tables.exists():
            _measure(PARTS[given.device][name], tables, given)
        text = tables.read_text() if tables.exists() else f"It failed. See {tables.with_suffix('.log')}."
        print(f"\n## {name}\n\n{text}", flush=True)
    sys.exit(not all(tables.exists() for tables in results.values()))


if __name__ == "__main__":
    main()
