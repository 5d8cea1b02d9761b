"""`optimize verify`"""

from argparse import Namespace

from optimizer.cli.commands.run import show
from optimizer.core.storage import remote
from optimizer.release.manifest import Manifest
from optimizer.release.verification import verify
from optimizer.runtime import InputError, OptimizeError


def main(arguments: Namespace) -> None:
    if arguments.out and not arguments.run:
        raise InputError("--out writes the release that --run has validated. Add --run.")
    try:
        options = {
            name: getattr(arguments, name) for name in ("key", "run", "out", "trust_code", "decrypt", "unprotected")
        }
        result = verify(arguments.folder, **options)
    except OptimizeError as error:
        if error.manifest:
            show([Manifest.model_validate(error.manifest)], as_json=arguments.json)
        raise
    manifest = Manifest.model_validate(result)
    show([manifest], as_json=arguments.json)
    if not arguments.json:
        checks = ["every file matches the manifest"]
        checks.append("the signature is good" if arguments.key else "no signature was checked")
        if arguments.run:
            checks.append("every engine runs here")
        if arguments.out:
            checks.append("this copy is not signed")
        folder = remote.without_credentials(arguments.out or arguments.folder)
        print(f"{manifest.status}: {folder}: {', '.join(checks)}")
