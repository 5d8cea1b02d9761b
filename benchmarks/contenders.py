"""Times the jobs of `job_peers.py` against each other. Each has a process of its own, and they take turns."""

import json
import subprocess
import sys
from argparse import ArgumentParser
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import measuring

Contender = tuple[str, Any]


def run_rows(parser: ArgumentParser, rows: dict[str, Any]) -> None:
    """Call the function of each row that the command line names."""
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON", help="runs peers that are installed apart")
    given = parser.parse_args()
    given.data, given.work = given.data.absolute(), given.work.absolute()
    given.work.mkdir(exist_ok=True)
    for name in given.models:
        rows[name.replace("-", "_")](given)


def listing(path: Path, items: Any, count: int) -> Path:
    path.write_text("".join(f"{item}\n" for item in islice(cycle(items), count)))
    return path


def start(title: str, peer: str, model: Any, items: Path, python: str = sys.executable) -> Contender:
    command = [python, Path(__file__).with_name("job_peers.py"), peer, model, items]
    return title, subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compare(
    ours: Contender, *peers: tuple[Contender, str], turns: int = 3, unit: tuple[str, float] = ("items", 1)
) -> None:
    """Each peer comes with the target for our speed over its own. One that fails to start has no figures.

    `unit` names what the rate counts, and says how many of it an item is.
    """
    targets = {ours: ""} | dict(peers)
    runs: dict[Contender, list[list[float]]] = {each: [] for each in targets if each[1].stdout.readline()}
    if ours not in runs:
        sys.exit(f"{ours[0]} did not start.")
    for _ in range(turns + 1):
        for (_, process), own in runs.items():
            print(file=process.stdin, flush=True)
            own.append(json.loads(process.stdout.readline()))
    rows, rate, size = [], f"{unit[0]}/s", unit[1]
    for (title, process), (first, *others) in runs.items():
        process.communicate()
        wall, cpu = map(median, zip(*others, strict=True))
        row = {"job": title, rate: size / wall, "in the first run": size / first[0], "CPU ms an item": 1000 * cpu}
        rows.append(
            row | {"the first row's speed": (rows or [row])[0][rate] * wall / size, "target": targets[title, process]}
        )
    measuring.print_table(rows + [{"job": each[0], rate: "did not start"} for each in targets if each not in runs])
    print()
