"""`optimize attest`"""

from __future__ import annotations

from argparse import Namespace

from optimizer.cli.terminal import print_json
from optimizer.release import attestation
from optimizer.release.loading import located
from optimizer.release.manifest import MANIFEST
from optimizer.release.verification import verify


def main(arguments: Namespace) -> None:
    folder = located(arguments.folder)
    verify(folder)
    print_json(attestation.statement((folder / MANIFEST).read_bytes()))
