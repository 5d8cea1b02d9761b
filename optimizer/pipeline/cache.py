"""The content-addressed store of step results.

objects/DIGEST/   one output folder, named by its content
records/KEY.json  a finished step: its fingerprint and the digests of its outputs
verdicts/         what a gate made of its measurements, for one set of thresholds
reads/, last/     which files a step was seen to read, and what each step of a recipe last was
runs/, hints/     the scratch space of live runs, and what only saves time
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from optimizer import digests
from optimizer.api import Artifact
from optimizer.errors import SetupError
from optimizer.files import write_text


def default_folder() -> Path:
    if chosen := os.environ.get("OPTIMIZE_CACHE_DIR"):
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "optimize"


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in digests.files_in(folder))


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = (folder or default_folder()).absolute()
        self.hints = self.folder / "hints"
        self._sound: set[str] = set()

    def read(self, section: str, name: str) -> Any:
        """None for what is absent or damaged."""
        try:
            stored = json.loads((self.folder / section / f"{name}.json").read_bytes())
            return stored["value"] if stored["sha256"] == digests.of_value([name, stored["value"]]) else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, section: str, name: str, value: Any) -> None:
        value = json.loads(json.dumps(value))
        write_text(
            self.folder / section / f"{name}.json",
            json.dumps({"sha256": digests.of_value([name, value]), "value": value}),
        )

    def artifact(self, digest: str) -> Artifact | None:
        """The stored folder, if its content is still what its name says."""
        folder = self.folder / "objects" / digest
        with suppress(OSError):
            if digest in self._sound or (folder.is_dir() and digests.of_path(folder) == digest):
                self._sound.add(digest)
                return Artifact(folder, digest)
        return None

    def lookup(self, key: str) -> tuple[dict[str, Any], dict[str, Artifact]] | None:
        if (record := self.read("records", key)) is None:
            return None
        outputs = {kind: found for kind, digest in record["outputs"].items() if (found := self.artifact(digest))}
        return (record, outputs) if len(outputs) == len(record["outputs"]) else None

    def touch(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.folder / "records" / f"{key}.json")

    def adopt(self, folder: Path) -> Artifact:
        """Move a finished output in, with one rename."""
        digest = digests.of_path(folder)
        home = self.folder / "objects" / digest
        home.parent.mkdir(exist_ok=True)
        with self._lock():
            if self.artifact(digest) is None:
                shutil.rmtree(home, ignore_errors=True)
                folder.rename(home)
        self._sound.add(digest)
        return Artifact(home, digest)

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for one run. While it is held, nothing is pruned."""
        folder = self.folder / "runs" / os.urandom(8).hex()
        alive = FileLock(folder / "alive")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with self._lock():
                self._live_runs()
                folder.mkdir()
                alive.acquire()
        except OSError as error:
            raise SetupError(
                f"the cache {self.folder} cannot be written ({error.strerror}). Pass another `--cache-dir`."
            ) from error
        try:
            yield folder
        finally:
            with self._lock():
                alive.release()
                shutil.rmtree(folder, ignore_errors=True)

    def _live_runs(self) -> int:
        """Counts them, and clears up after those that were killed."""
        count = 0
        for folder in self.folder.glob("runs/" + "[0-9a-f]" * 16):
            try:
                with FileLock(folder / "alive", timeout=0):
                    pass
                shutil.rmtree(folder, ignore_errors=True)
            except Timeout:
                count += 1
        return count

    def entries(self) -> list[dict[str, Any]]:
        """The stored steps, the most recently used first."""
        found = []
        for path in self.folder.glob("records/*.json"):
            if record := self.read("records", path.stem):
                sizes = {digest: _size(self.folder / "objects" / digest) for digest in record["outputs"].values()}
                found.append(
                    {
                        "key": path.stem,
                        "pass": record["fingerprint"]["pass"],
                        "used": path.stat().st_mtime,
                        "objects": sizes,
                    }
                )
        return sorted(found, key=lambda entry: -entry["used"])

    def prune(self, *, max_bytes: float, max_age: float) -> tuple[int, int]:
        """Drop the least recently used steps until the rest fit. Returns how many went, and the bytes freed."""
        if not (self.folder / "runs").is_dir():
            return 0, 0
        with self._lock():
            if self._live_runs():
                raise SetupError(f"a run is using the cache {self.folder}. Prune when it has finished.")
            kept: dict[str, int] = {}
            dropped = 0
            for entry in self.entries():
                if time.time() - entry["used"] < max_age and sum((kept | entry["objects"]).values()) < max_bytes:
                    kept |= entry["objects"]
                else:
                    (self.folder / "records" / f"{entry['key']}.json").unlink()
                    dropped += 1
            unused = [path for path in self.folder.glob("objects/" + "[0-9a-f]" * 64) if path.name not in kept]
            freed = sum(map(_size, unused))
            shutil.rmtree(self.folder / "verdicts", ignore_errors=True)
            for folder in unused:
                shutil.rmtree(folder)
        return dropped, freed
