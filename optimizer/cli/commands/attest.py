"""`optimize attest`"""

from __future__ import annotations

from argparse import Namespace

from optimizer.cli.terminal import print_json
from optimizer.release import attestation
from optimizer.release.loading import MANIFEST
from optimizer.release.verification import verify
from optimizer.storage import remote


def main(arguments: Namespace) -> None:
    folder = remote.local_path(arguments.folder)
    verify(folder)
    print_json(attestation.statement((folder / MANIFEST).read_bytes()))
