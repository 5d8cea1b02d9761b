"""Checks a release against its manifest and its signature. It needs only the folder, and runs no code from it."""

import tempfile
from os import PathLike
from pathlib import Path

from optimizer.core.storage import remote
from optimizer.release import folders, oci, publish, signing
from optimizer.release.manifest import EngineEntry, Manifest
from optimizer.release.reading import locate_release, open_decrypted, published_engine, read_manifest
from optimizer.runtime import GateError, InputError, digests
from optimizer.runtime.encryption import Key
from optimizer.runtime.errors import combine_errors
from optimizer.runtime.manifest import MANIFEST, code_digests, engine_problems, mismatches
from optimizer.runtime.oci import read_layers
from optimizer.runtime.signatures import envelope_name, signature_problem, signed_files

Location = str | PathLike[str]


def _find_problems(root: Path, manifest: Manifest, key: Path | None) -> list[str]:
    folder = folders.LocalFolder(root)
    content = (root / MANIFEST).read_bytes()
    envelope = envelope_name(content)
    # Anyone could write a journal, so it excuses nothing where a signature is asked for.
    moving = set() if key else publish.journalled_files(folder)
    rewritten = moving.intersection(publish.UNVERSIONED)
    files = {name: digest for name, digest in manifest.files.items() if name not in rewritten}
    problems = mismatches(root, files)
    for engine in manifest.engines:
        problems += engine_problems(root, engine.to_json(), files)
    layout = set(filter(oci.LAYOUT_FILE.fullmatch, folder.names()))
    seals = {MANIFEST, envelope, signing.MODEL_SIGNATURE}.intersection(folder.names())
    added = set(folder.names()) - {*manifest.files, *seals, *layout, ".lock"}
    listing = manifest.files | {name: digests.of_file(root / name) for name in seals}
    if layout and not moving and {name: blob.name for name, blob in read_layers(root / oci.FOLDER).items()} != listing:
        problems.append(f"{oci.FOLDER} holds another release than this one")
    problems += [f"{name} is not in the manifest" for name in sorted(added - moving)]
    if added & moving:
        manifest.warnings.append("a run was changing this folder, and the next one will clear up after it")
    if key and (problem := signature_problem(root, content, key)):
        problems.append(problem)
    bundled = listing.pop(signing.MODEL_SIGNATURE, None) and signing.MODEL_SIGNATURE not in moving
    if key and bundled and signed_files(folder.read(signing.MODEL_SIGNATURE), key) != listing:
        problems.append(f"{signing.MODEL_SIGNATURE} is not what this key signed")
    return problems


def check_release(folder: Location, key: Location | None = None) -> tuple[Path, Manifest]:
    """Return a release's folder on this host and its manifest, which its files match. With `key`, it is signed."""
    root = locate_release(folder)
    manifest = read_manifest(root)
    if problems := _find_problems(root, manifest, Path(key) if key else None):
        place = remote.without_credentials(str(folder))
        raise GateError("\n".join(f"{place}: {problem}." for problem in dict.fromkeys(problems)))
    return root, manifest


def require_trust(engine: EngineEntry, *, trusted: bool) -> None:
    if code_digests(engine.files) and not trusted:
        raise InputError(f"{engine.id} has a `decode` function. Check who signed it with --key, or pass --trust-code.")


def run_here(
    root: Path, manifest: Manifest, out: Location | None, decrypt: Location | None, *, trusted: bool, unprotected: bool
) -> None:
    """Run a checked release's engines, and update `manifest`. Only a `trusted` one may have native code."""
    from optimizer.release import replay

    for engine in manifest.engines:
        if published_engine(root, engine).has_native_code and not trusted:
            raise InputError(f"{engine.id} holds native code. Check who signed it with --key, or pass --trust-code.")
        if engine.deferred:
            require_trust(engine, trusted=trusted)
    destination = None if out is None else folders.open_folder(str(out))
    if destination:
        publish.check_destination(destination, signs=False, encrypts=bool(decrypt), unprotected=unprotected)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        with open_decrypted(root, manifest, decrypt) as clear:
            errors, samples = replay.run_engines(manifest, clear, Path(scratch))
        if errors:
            error = combine_errors(errors)
            error.manifest = manifest.to_json()
            raise error
        if destination:
            kept = [name for name in manifest.files if name != publish.REPORT and not name.startswith("deferred/")]
            files = {name: folders.File(root / name, manifest.files[name]) for name in kept}
            for name, path in samples.items():
                path = Key(decrypt).encrypt(name, path, Path(scratch)) if decrypt else path
                files[name] = folders.File(path, digests.of_file(path))
            publish.publish(publish.Release(manifest, files), destination, unprotected=unprotected)


def sign(folder: Location, key: Location) -> str:
    """Sign a release that matches its manifest. Returns the envelope's name."""
    signer = signing.Signer(Path(key))
    destination = folders.open_folder(str(folder))
    read_manifest(remote.local_path(folder))
    with destination.reporting_errors(), destination.locked():
        check_release(folder)
        copy = remote.local_path(folder)
        publish.reseal(destination, read_manifest(copy), copy, signer)
    return envelope_name((copy / MANIFEST).read_bytes())
