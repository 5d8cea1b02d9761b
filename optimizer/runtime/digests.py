"""SHA-256 of files, folders and JSON values. Content is always read: sizes and times can lie."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple


class Stamp(NamedTuple):
    """Shows that a file was written to or replaced, even if its content was then put back."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def stamp(path: Path) -> Stamp | None:
    """Return the file's stamp, or None if it is absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def of_value(value: Any) -> str:
    return of_bytes(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def files_in(folder: Path) -> list[Path]:
    """Return every file below `folder` in a fixed order, through links, but for hidden ones and Python's caches."""
    found, visited = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(root)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        found += [Path(root, name) for name in names if not name.startswith(".")]
    return sorted(found, key=lambda path: path.relative_to(folder).parts)


def listing(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): of_file(path) for path in files_in(folder)}


def of_path(path: Path) -> str:
    return of_value(listing(path)) if path.is_dir() else of_file(path)
