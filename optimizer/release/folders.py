"""Where a release is written: a folder on this host, or one at an fsspec URL. Each file appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from filelock import FileLock

from optimizer.core.storage import remote
from optimizer.core.storage.atomic import replacing
from optimizer.core.storage.lease import Lease
from optimizer.runtime import SetupError, digests

# A lock at a URL is renewed while it is held, and is free once it has not been for this long.
_LEASE_SECONDS = 30


class File(NamedTuple):
    """A file to publish."""

    content: Path | bytes
    digest: str

    @classmethod
    def of(cls, content: bytes) -> File:
        return cls(content, digests.of_bytes(content))

    @property
    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)


class Folder(Protocol):
    def names(self) -> list[str]:
        """Return the name of every file, hidden ones too. A file that stands in the folder's place is named "."."""

    def read(self, name: str) -> bytes | None: ...

    def holds(self, name: str, digest: str) -> bool: ...

    def write(self, name: str, content: bytes | Path) -> None: ...

    def remove(self, name: str) -> None: ...

    def locked(self) -> AbstractContextManager[None]: ...

    def reporting_errors(self) -> AbstractContextManager[None]:
        """Turns the storage's errors within the block into an `OptimizeError` that names this folder."""

    def beside(self, suffix: str) -> Folder: ...


def open_folder(location: str) -> Folder:
    return RemoteFolder(location) if remote.is_url(location) else LocalFolder(Path(location))


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.normpath(path.absolute())) if path.name in ("", "..") else path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        found = (path for path in self.path.rglob("*") if path.is_symlink() or not path.is_dir())
        return ["."] if self.path.is_file() else sorted(path.relative_to(self.path).as_posix() for path in found)

    def read(self, name: str) -> bytes | None:
        return (self.path / name).read_bytes() if (self.path / name).is_file() else None

    def holds(self, name: str, digest: str) -> bool:
        return (self.path / name).is_file() and digests.of_file(self.path / name) == digest

    def write(self, name: str, content: bytes | Path) -> None:
        with replacing(self.path / name) as partial:
            if isinstance(content, Path):
                shutil.copyfile(content, partial)
            else:
                partial.write_bytes(content)
            with partial.open("r+b") as file:
                os.fsync(file.fileno())

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in Path(name).parents:
                (self.path / parent).rmdir()

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = self.path.with_name(f".{self.path.name}.lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        # A mounted volume may be writable where its parent is not.
        with FileLock(lock if os.access(lock.parent, os.W_OK) else self.path / ".lock"):
            yield

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"{self} cannot be written ({error.strerror}). Make room, or change `--out`.") from error

    def beside(self, suffix: str) -> Folder:
        return LocalFolder(self.path.with_name(self.path.name + suffix))


class RemoteFolder:
    def __init__(self, url: str, leases: list[Lease] | None = None) -> None:
        """`leases` are the locks now held, which a folder shares with those beside it."""
        self._leases = [] if leases is None else leases
        self._url = url.rstrip("/")
        self._system, self._root = remote.open_url(url)

    def __str__(self) -> str:
        return remote.without_credentials(self._url)

    def names(self) -> list[str]:
        found = (name for name in self._system.find(self._root) if not name.endswith("/"))
        return sorted(name.removeprefix(self._root).lstrip("/") or "." for name in found)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._system.cat_file(f"{self._root}/{name}"))
        except FileNotFoundError:
            return None

    def holds(self, name: str, digest: str) -> bool:
        """Return False, since finding out would cost as much as sending the file again."""
        return False

    def write(self, name: str, content: bytes | Path) -> None:
        self._confirm_lock()
        path = f"{self._root}/{name}"
        # An object store shows a file only once it is whole, and other systems need a rename for that.
        staged = path if {"s3", "gs", "abfs"} & set(self._system.protocol) else f"{path}.{os.urandom(6).hex()}.partial"
        if staged != path:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if isinstance(content, Path):
            self._system.put_file(str(content), staged)
        else:
            self._system.pipe_file(staged, content)
        # An upload can outlast the lease.
        self._confirm_lock()
        if staged != path:
            self._system.mv(staged, path)

    def remove(self, name: str) -> None:
        self._confirm_lock()
        with suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        if "file" in self._system.protocol:
            self._system.makedirs(self._root, exist_ok=True)
        lease = Lease(self._system, f"{self._root}.lock", seconds=_LEASE_SECONDS, guarded=str(self))
        with lease.held():
            self._leases.append(lease)
            try:
                yield
            finally:
                self._leases.remove(lease)

    def _confirm_lock(self) -> None:
        for lease in self._leases:
            lease.confirm()

    def reporting_errors(self) -> AbstractContextManager[None]:
        return remote.reaching(self._url)

    def beside(self, suffix: str) -> Folder:
        return RemoteFolder(self._url + suffix, self._leases)
