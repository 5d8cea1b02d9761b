"""Keeps the output folder whole at every moment: new files first, then the manifest, then clearing up."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from optimizer.errors import InputError, OptimizeError
from optimizer.release import attestation
from optimizer.release.folders import Folder
from optimizer.release.loading import MANIFEST
from optimizer.release.manifest import Manifest
from optimizer.release.report import page
from optimizer.release.signing import Signer
from optimizer.storage import digests
from optimizer.storage.files import is_inside

REPORT = "report.html"
# While the folder is being changed, this lists the files that come and go. They are ours to remove after a kill.
JOURNAL = ".publishing.json"
_PARTIAL = re.compile(r".*\.[0-9a-f]{12}\.partial")
_ENVELOPE = re.compile(r"provenance-[0-9a-f]{12}\.dsse\.json")
_FAILED = ".failed"


class File(NamedTuple):
    source: Path
    digest: str


@dataclass(frozen=True)
class Release:
    manifest: Manifest
    # By path in the output folder.
    files: Mapping[str, File]
    # Of a failed run: each failed step's log, and what went wrong.
    logs: Mapping[str, str] = field(default_factory=dict)
    error: OptimizeError | None = None


def in_transit(folder: Folder) -> set[str]:
    """The files that an interrupted run was adding or removing."""
    with suppress(ValueError, TypeError):
        listed = {*json.loads(folder.read(JOURNAL) or b""), JOURNAL, *filter(_PARTIAL.fullmatch, folder.names())}
        return set(filter(is_inside, listed))
    return set()


def _written_by_us(folder: Folder) -> set[str]:
    """The files that earlier runs wrote. Raises if there are others, and no manifest of ours beside them."""
    present = folder.names()
    names = in_transit(folder) | set(filter(_PARTIAL.fullmatch, present))
    if MANIFEST in present:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            # Not validated, since a damaged release is one to replace.
            manifest = json.loads(folder.read(MANIFEST) or b"")
            if manifest["schema_version"] and manifest["steps"]:
                return names | {
                    MANIFEST,
                    *filter(_ENVELOPE.fullmatch, present),
                    *filter(is_inside, manifest["files"]),
                }
    elif all(name in names or re.match(r"\.[^/]+$|lost\+found/", name) for name in present):
        return names
    raise InputError(f"{folder} holds something that optimize did not write. Pass a new or empty folder as `--out`.")


def check_destination(folder: Folder) -> None:
    with folder.reporting_errors():
        for each in (folder, folder.beside(_FAILED)):
            _written_by_us(each)


def _replace(folder: Folder, release: Release, extra: Mapping[str, bytes], signer: Signer | None) -> None:
    before = _written_by_us(folder)
    manifest = release.manifest
    html = page.render(manifest).encode()
    manifest.files = {name: file.digest for name, file in sorted(release.files.items())}
    manifest.files |= {name: digests.of_bytes(content) for name, content in {**extra, REPORT: html}.items()}
    text = (json.dumps(manifest.to_json(), indent=2, allow_nan=False) + "\n").encode()
    files: dict[str, bytes | Path] = {
        name: file.source for name, file in release.files.items() if not folder.holds(name, file.digest)
    }
    files |= extra
    if signer is not None:
        files[attestation.envelope_name(text)] = signer.envelope(attestation.statement(text))
    current = {*manifest.files, *files, MANIFEST}
    # What stays the same is in no transit, and is held to its digest all along.
    folder.write(JOURNAL, json.dumps(sorted((before ^ current) | {REPORT})).encode())
    for name, content in {**files, MANIFEST: text, REPORT: html}.items():
        folder.write(name, content)
    for name in (*sorted(before - current - {JOURNAL}), JOURNAL):
        folder.remove(name)


def publish(release: Release, folder: Folder, signer: Signer | None = None) -> None:
    with folder.reporting_errors(), folder.locked():
        _replace(folder, release, {}, signer)
        failed = folder.beside(_FAILED)
        for name in sorted(_written_by_us(failed), key=lambda name: name == MANIFEST):
            failed.remove(name)


def record_failure(release: Release, folder: Folder) -> Folder:
    failed = folder.beside(_FAILED)
    with folder.reporting_errors(), folder.locked():
        _replace(failed, release, {f"logs/{step}.log": text.encode() for step, text in release.logs.items()}, None)
    return failed
