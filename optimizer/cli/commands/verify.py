"""`optimize verify`"""

from argparse import Namespace

from optimizer.cli.api_keys import read_api_key
from optimizer.cli.commands.run import show
from optimizer.cli.steps import progress
from optimizer.cli.terminal import table, warn
from optimizer.core.storage import remote
from optimizer.deployed import verify
from optimizer.release.manifest import Manifest
from optimizer.runtime import InputError, OptimizeError

_OPTIONS: tuple[str, ...] = ("key", "run", "out", "trust_code", "decrypt", "unprotected")
_OPTIONS += ("url", "model", "engine", "recipe", "target", "cache_dir")


def _show(manifest: Manifest, arguments: Namespace) -> None:
    """For a server, print its own gates, and not the figures of the run that built the release."""
    if arguments.json or not arguments.url:
        return show([manifest], as_json=arguments.json)
    rows = []
    for engine in manifest.engines:
        for gate in (own := [gate for gate in engine.gates if gate.step == "verify"]):
            value, limit = ("-" if number is None else f"{number:.4g}" for number in (gate.value, gate.threshold))
            rows.append([gate.name, value, f"{gate.bound} {limit}", "passed" if gate.passed else "FAILED"])
        for caveat in engine.caveats if own else ():
            warn(caveat)
    print(f"\n{table(('Gate', 'Through the server', 'Limit', 'Verdict'), rows)}\n", flush=True)
    return None


def main(arguments: Namespace) -> None:
    if arguments.out and not arguments.run:
        raise InputError("--out writes the release that --run has validated. Add --run.")
    try:
        options = {name: getattr(arguments, name) for name in _OPTIONS}
        api_key = arguments.api_key_file and read_api_key(arguments.api_key_file)
        with progress() as listener:
            result = verify(
                arguments.folder, api_key=api_key, variables=dict(arguments.set), listener=listener, **options
            )
    except OptimizeError as error:
        if error.manifest:
            _show(Manifest.model_validate(error.manifest), arguments)
        raise
    manifest = Manifest.model_validate(result)
    _show(manifest, arguments)
    if not arguments.json:
        checks = ["every file matches the manifest"]
        checks.append("the signature is good" if arguments.key else "no signature was checked")
        if arguments.run:
            checks.append("every engine runs here")
        if arguments.url:
            checks.append("the server answers as the release does")
        if arguments.recipe:
            checks.append("it passes the recipe's gates")
        if arguments.out:
            checks.append("this copy is not signed")
        folder = remote.without_credentials(arguments.out or arguments.folder)
        print(f"{manifest.status}: {folder}: {', '.join(checks)}")
