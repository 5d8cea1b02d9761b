"""`optimize init`"""

from __future__ import annotations

import sys
from argparse import Namespace
from pathlib import Path

from optimizer.cli import starter
from optimizer.cli.terminal import progress
from optimizer.errors import InputError
from optimizer.storage.files import write_text


def main(arguments: Namespace) -> None:
    path: Path = arguments.output
    if path.exists() and not arguments.force:
        raise InputError(f"{path} exists. Pass --force to replace it, or name another file with --output.")
    with progress() as listener:
        text, remarks = starter.compose(
            arguments.model, arguments.data, path, arguments.target, arguments.cache_dir, listener
        )
    write_text(path, text)
    for remark in remarks:
        print(f"note: {remark}", file=sys.stderr)
    print(f"Wrote {path}. Next: optimize run {path}")
