"""The user's files as one run sees them: each is digested once, and must hold the same for as long as steps read it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from optimizer.data import DataSet
from optimizer.runtime import InputError, digests

# The coarsest clock of a file system in use. Two writes this close together may leave the same stamp.
_TICK_NS = 2 * 10**9

Stamps = dict[Path, digests.Stamp | None]


@dataclass(frozen=True)
class SourcePath:
    """A file or a folder."""

    path: Path
    # The name of the data set that says which of a folder's files count. With none, all do that are not hidden.
    data: str | None = None


@dataclass(frozen=True)
class _FileState:
    digest: str
    # From before the content was read. None if the file was too new for a later write to be sure to change it.
    stamp: digests.Stamp | None


def written_since(path: Path, moment_ns: int) -> bool:
    """Return whether the timestamps of `path` say that it was written, relinked or removed after that moment."""
    existing = next(place for place in (path, *path.absolute().parents) if place.exists())
    statuses = existing.stat(), existing.lstat()
    return any(max(status.st_mtime_ns, status.st_ctime_ns) >= moment_ns for status in statuses)


def _read_state(file: Path) -> _FileState:
    try:
        stamp = digests.stamp(file)
        recent = written_since(file, time.time_ns() - _TICK_NS)
        return _FileState(digests.of_file(file), None if recent else stamp)
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from error


class SourceFiles:
    def __init__(self, data: Mapping[str, DataSet], cache_folder: Path | None) -> None:
        self._data, self._cache_folder = data, cache_folder
        self._states: dict[Path, _FileState] = {}
        self._listings: dict[SourcePath, list[Path]] = {}
        self._digests: dict[SourcePath, str] = {}

    def _list(self, source: SourcePath) -> list[Path]:
        """Return the files that count, as they are now. A cache that lies in a folder is no part of it."""
        if not source.path.is_dir():
            return [source.path]
        files = self._data[source.data].files_read(source.path) if source.data else digests.files_in(source.path)
        if self._cache_folder and self._cache_folder.is_relative_to(source.path):
            return [file for file in files if not file.is_relative_to(self._cache_folder)]
        return files

    def digest(self, source: SourcePath) -> str:
        """Return the digest of the content that the run first saw."""
        if source not in self._digests:
            files = self._list(source)
            self._states |= {file: _read_state(file) for file in files if file not in self._states}
            listing = {file.relative_to(source.path).as_posix(): self._states[file].digest for file in files}
            self._listings[source] = files
            self._digests[source] = listing["."] if files == [source.path] else digests.of_value(listing)
        return self._digests[source]

    def stamps(self, sources: Iterable[SourcePath]) -> Stamps:
        """Return the files' stamps. If those before a step and after it are equal, nothing wrote to the files."""
        return {file: digests.stamp(file) for source in sources for file in self._list(source)}

    def edited(self, sources: Iterable[SourcePath]) -> Path | None:
        """Return a file that has come, gone or changed its content since it was digested, if there is one."""
        for source in sources:
            self.digest(source)
            files = self._list(source)
            if odd := set(files).symmetric_difference(self._listings[source]):
                return min(odd)
            for file in files:
                before, stamp = self._states[file], digests.stamp(file)
                if stamp is None or (stamp != before.stamp and _read_state(file).digest != before.digest):
                    return file
        return None
