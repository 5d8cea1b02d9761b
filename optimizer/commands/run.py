"""`optimize run`"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from optimizer.commands.terminal import print_json, progress, table
from optimizer.errors import OptimizeError
from optimizer.pipeline.driver import output_folder, run
from optimizer.release import summary


def show(manifest: Mapping[str, Any], *, as_json: bool) -> None:
    for line in summary.remarks(manifest):
        print(line, file=sys.stderr)
    if as_json:
        print_json(manifest)
    elif rows := summary.rows(manifest):
        print(f"\n{table(summary.COLUMNS, rows)}\n", flush=True)


def main(arguments: Namespace) -> None:
    try:
        with progress() as listener:
            manifest = run(
                arguments.recipe,
                arguments.out,
                cache_dir=arguments.cache_dir,
                variables=dict(arguments.set),
                target=arguments.target,
                jobs=arguments.jobs,
                rerun=arguments.rerun,
                listener=listener,
            )
    except OptimizeError as error:
        if error.manifest:
            show(error.manifest, as_json=arguments.json)
        raise
    show(manifest, as_json=arguments.json)
    if not arguments.json:
        folder = output_folder(manifest["recipe"]["name"], arguments.out)
        print(f"{manifest['status']}: {folder}")
        if manifest["status"] == "unvalidated":
            print(f"On the host with the GPU, run: optimize verify {folder} --run --out DIR")
