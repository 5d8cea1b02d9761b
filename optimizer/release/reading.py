"""Opens a published release with its whole manifest, for commands and gates that read more than loading does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from pydantic import ValidationError

from optimizer.backends.engine import BuiltEngine
from optimizer.core.storage import remote
from optimizer.release.manifest import EngineEntry, Manifest, first_problem, unset
from optimizer.runtime import digests, oci
from optimizer.runtime.encryption import decrypted, matching_key
from optimizer.runtime.manifest import MANIFEST, damaged, read_index


def locate_release(folder: str | PathLike[str]) -> Path:
    """Return a release's folder on this host, given its path or URL, or an OCI layout that holds it."""
    return oci.unpack(remote.local_path(folder))


def read_manifest(folder: Path, *, allow_failed: bool = False) -> Manifest:
    try:
        return Manifest.model_validate(read_index(folder, allow_failed=allow_failed).stored)
    except ValidationError as error:
        raise damaged(folder, first_problem(error)) from error


def published_engine(folder: Path, entry: EngineEntry) -> BuiltEngine:
    """Return the engine that an entry of the manifest in `folder` describes."""
    assert entry.path is not None
    return BuiltEngine.at((folder / entry.path).parent, entry.to_json())


@contextmanager
def open_decrypted(root: Path, manifest: Manifest, key_file: str | PathLike[str] | None) -> Iterator[Path]:
    """Yield the folder of the release as it would be if it were not encrypted."""
    if (key := matching_key(root, manifest.encryption.key_id if manifest.encryption else None, key_file)) is None:
        yield root
        return
    clear = manifest.model_copy(deep=True)
    unset(clear, "encryption")
    with decrypted(root, manifest.files, key) as view:
        clear.files = {name: digests.of_file(view / name) for name in manifest.files}
        for entry in clear.engines:
            entry.files = {name: clear.files.get(name, digest) for name, digest in entry.files.items()}
            entry.sha256 = entry.files[entry.path or ""]
        (view / MANIFEST).write_text(json.dumps(clear.to_json()), encoding="utf-8")
        yield view
