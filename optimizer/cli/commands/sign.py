"""`optimize sign`"""

from __future__ import annotations

from argparse import Namespace

from optimizer.core.storage import remote
from optimizer.release.verification import sign


def main(arguments: Namespace) -> None:
    print(f"signed: {remote.shown(arguments.folder)}/{sign(arguments.folder, arguments.key)}")
