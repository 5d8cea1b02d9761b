"""`optimize sign`"""

from argparse import Namespace

from optimizer.core.storage import remote
from optimizer.release.verification import sign


def main(arguments: Namespace) -> None:
    print(f"signed: {remote.without_credentials(arguments.folder)}/{sign(arguments.folder, arguments.key)}")
