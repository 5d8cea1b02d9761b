"""`optimize attest`"""

from argparse import Namespace

from optimizer.cli.terminal import print_json
from optimizer.release import attestation
from optimizer.release.reading import locate_release
from optimizer.release.verification import check_release
from optimizer.runtime.manifest import MANIFEST


def main(arguments: Namespace) -> None:
    folder = locate_release(arguments.folder)
    check_release(folder)
    print_json(attestation.statement((folder / MANIFEST).read_bytes()))
