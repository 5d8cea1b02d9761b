"""Keeps the output folder whole at every moment: new files first, then the manifest, then clearing up."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from optimizer.packaging.requirements import REQUIREMENTS
from optimizer.release import attestation, oci
from optimizer.release.folders import File, Folder
from optimizer.release.manifest import Manifest
from optimizer.release.report import page
from optimizer.release.signing import MODEL_SIGNATURE, Signer
from optimizer.runtime import InputError, OptimizeError
from optimizer.runtime.files import is_inside
from optimizer.runtime.manifest import MANIFEST
from optimizer.runtime.oci import INDEX
from optimizer.runtime.signatures import envelope_name

REPORT = "report.html"
# While the folder is being changed, this lists the files that come and go. They are ours to remove after a kill.
JOURNAL = ".publishing.json"
_PARTIAL = re.compile(r".*\.[0-9a-f]{12}\.partial")
_ENVELOPE = re.compile(r"provenance-[0-9a-f]{12}\.dsse\.json")
FAILED = ".failed"
# These keep their names from release to release, so they are written after the manifest.
UNVERSIONED = (REPORT, REQUIREMENTS)
_REWRITTEN = (*UNVERSIONED, MODEL_SIGNATURE, f"{oci.FOLDER}/{INDEX}")


@dataclass(frozen=True)
class Release:
    manifest: Manifest
    # By path in the output folder.
    files: Mapping[str, File]
    # Of a failed run: each failed step's log, and what went wrong.
    logs: Mapping[str, str] = field(default_factory=dict)
    error: OptimizeError | None = None
    # The manifest with what it says of the user's samples, where the published one leaves that out.
    private: Manifest | None = None


def journalled_files(folder: Folder) -> set[str]:
    """Return the files that an interrupted run was adding or removing."""
    with suppress(ValueError, TypeError):
        listed = {*json.loads(folder.read(JOURNAL) or b""), JOURNAL, *filter(_PARTIAL.fullmatch, folder.names())}
        return set(filter(is_inside, listed))
    return set()


def _is_seal(name: str) -> bool:
    return name == MODEL_SIGNATURE or bool(_ENVELOPE.fullmatch(name) or oci.LAYOUT_FILE.fullmatch(name))


def _make_seals(manifest: Manifest, files: Mapping[str, File], signer: Signer | None) -> dict[str, File]:
    """Return the signatures and OCI layout, which are made from the manifest and so are not listed in it."""
    found, text = {}, files[MANIFEST].content
    assert isinstance(text, bytes)
    if signer is not None:
        found[envelope_name(text)] = File.of(signer.envelope(attestation.statement(text)))
        listing = {name: file.digest for name, file in {**files, **found}.items()}
        if bundle := signer.model_signature(manifest.recipe.name, listing, [MODEL_SIGNATURE, ".lock", *oci.PATHS]):
            found[MODEL_SIGNATURE] = File.of(bundle)
    if any(package.format == oci.FORMAT for package in manifest.packages):
        found |= oci.layout(manifest, {**files, **found})
    return found


def _our_files(folder: Folder) -> set[str]:
    """Return the files that earlier runs wrote. Raises if there are others, and no manifest of ours beside them."""
    present = folder.names()
    names = journalled_files(folder) | set(filter(_PARTIAL.fullmatch, present))
    if MANIFEST in present:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            # Not validated, since a damaged release is one to replace.
            manifest = json.loads(folder.read(MANIFEST) or b"")
            if manifest["schema_version"] and manifest["steps"]:
                return names | {MANIFEST, *filter(_is_seal, present), *filter(is_inside, manifest["files"])}
    elif all(name in names or re.match(r"\.[^/]+$|lost\+found/", name) for name in present):
        return names
    raise InputError(f"{folder} holds something that optimize did not write. Pass a new or empty folder as `--out`.")


def _require_protection(folder: Folder, *, signs: bool, encrypts: bool) -> None:
    """Raise if the release in `folder` has a protection that its successor would lack."""
    lacking = {"signed": "--sign"} if not signs and any(map(_ENVELOPE.fullmatch, folder.names())) else {}
    with suppress(ValueError, AttributeError, RecursionError):
        if not encrypts and json.loads(folder.read(MANIFEST) or b"").get("encryption"):
            lacking["encrypted"] = "--encrypt"
    if lacking:
        raise InputError(
            f"the release in {folder} is {' and '.join(lacking)}, and the new one would not be. Give `optimize run` "
            f"{' and '.join(lacking.values())}, or pass --unprotected if you mean that."
        )


def check_destination(folder: Folder, *, signs: bool, encrypts: bool, unprotected: bool) -> None:
    with folder.reporting_errors():
        for each in (folder, folder.beside(FAILED)):
            _our_files(each)
        if not unprotected:
            _require_protection(folder, signs=signs, encrypts=encrypts)


def _write(folder: Folder, files: Mapping[str, File], stale: set[str], moving: set[str]) -> None:
    """Write `files` and remove the `stale`. Only the `moving` are journalled: the rest must match their digests."""
    last = [name for name in (MANIFEST, *_REWRITTEN) if name in files]
    folder.write(JOURNAL, json.dumps(sorted(moving | {*last} - {MANIFEST})).encode())
    for name in (*(name for name in files if name not in last), *last):
        if not folder.holds(name, files[name].digest):
            folder.write(name, files[name].content)
    for name in (*sorted(stale - {JOURNAL}), JOURNAL):
        folder.remove(name)


def _replace(folder: Folder, release: Release, extra: Mapping[str, bytes], signer: Signer | None) -> None:
    before, manifest = _our_files(folder), release.manifest
    files = dict(sorted(release.files.items()))
    files |= {name: File.of(content) for name, content in {**extra, REPORT: page.render(manifest).encode()}.items()}
    manifest.files = {name: file.digest for name, file in files.items()}
    files[MANIFEST] = File.of((json.dumps(manifest.to_json(), indent=2, allow_nan=False) + "\n").encode())
    files |= _make_seals(manifest, files, signer)
    _write(folder, files, before - files.keys(), before ^ files.keys())


def reseal(folder: Folder, manifest: Manifest, copy: Path, signer: Signer) -> None:
    """Sign a published release, of which `copy` is on this host. The caller holds the lock."""
    files = {name: File(copy / name, digest) for name, digest in manifest.files.items()}
    seals = _make_seals(manifest, files | {MANIFEST: File.of((copy / MANIFEST).read_bytes())}, signer)
    before = set(filter(_is_seal, folder.names()))
    _write(folder, seals, before - seals.keys(), before ^ seals.keys())


def publish(release: Release, folder: Folder, signer: Signer | None = None, *, unprotected: bool = False) -> None:
    with folder.reporting_errors(), folder.locked():
        if not unprotected:
            # Another run may have published since this one began.
            _require_protection(folder, signs=signer is not None, encrypts=release.manifest.encryption is not None)
        _replace(folder, release, {}, signer)
        failed = folder.beside(FAILED)
        for name in sorted(_our_files(failed), key=lambda name: name == MANIFEST):
            failed.remove(name)


def record_failure(release: Release, folder: Folder) -> Folder:
    failed = folder.beside(FAILED)
    with folder.reporting_errors(), folder.locked():
        _replace(failed, release, {f"logs/{step}.log": text.encode() for step, text in release.logs.items()}, None)
    return failed
