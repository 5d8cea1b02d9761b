"""`optimize verify`"""

from __future__ import annotations

from argparse import Namespace

from optimizer.commands.run import show
from optimizer.errors import InputError, OptimizeError
from optimizer.release.verification import verify


def main(arguments: Namespace) -> None:
    if arguments.out and not arguments.run:
        raise InputError("--out writes the release that --run has validated. Add --run.")
    try:
        manifest = verify(arguments.folder, run=arguments.run, out=arguments.out)
    except OptimizeError as error:
        if error.manifest:
            show(error.manifest, as_json=arguments.json)
        raise
    show(manifest, as_json=arguments.json)
    if not arguments.json:
        print(f"{manifest['status']}: every file matches the manifest in {arguments.out or arguments.folder}")
