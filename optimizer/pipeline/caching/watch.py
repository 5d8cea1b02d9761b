"""Notices a file that is written while a step reads it, so that no result is stored under another content's digest."""

import time
from collections.abc import Collection, Iterable
from pathlib import Path

from optimizer.pipeline.caching.sources import SourceFiles, SourcePath, written_since
from optimizer.runtime import digests

# The clock that stamps files may lag this far behind the one that we read.
_LAG_NS = 20 * 10**6


class FileWatch:
    """Make one just before a job starts. `expected` are the paths that the step is likely to discover."""

    def __init__(self, sources: SourceFiles, keyed: Collection[SourcePath], expected: Iterable[Path] = ()) -> None:
        self._sources, self._keyed = sources, keyed
        self._start_ns = time.time_ns() - _LAG_NS
        self._stamps = sources.stamps(keyed)
        self._expected = {path: digests.stamp(path) for path in expected}

    def edited(self, discovered: Iterable[Path]) -> Path | None:
        """Return a file whose content is no longer what this run's keys say, if there is one."""
        return self._sources.edited([*self._keyed, *(SourcePath(path) for path in discovered if path.is_file())])

    def touched(self, discovered: Iterable[Path]) -> Path | None:
        """Return a file that was written since the job started, so that the job may have read other content."""
        now = self._sources.stamps(self._keyed)
        for path in self._stamps | now:
            if now.get(path) != self._stamps.get(path):
                return path
        for path in discovered:
            if path not in self._expected and written_since(path, self._start_ns):
                return path
            if path in self._expected and digests.stamp(path) != self._expected[path]:
                return path
        return None
