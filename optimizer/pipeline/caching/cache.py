"""The content-addressed store of step results. All of it is JSON and plain files, and is checked when it is read.

objects/DIGEST/   one output folder, named by its content
records/KEY.json  a finished step: its fingerprint and the digests of its outputs
verdicts/         what a gate made of its measurements, for one set of thresholds
reads/, last/     which files a step said that it read, and what each step of a recipe last was
runs/, hints/     the scratch space of live runs with the objects that they hold, and what only saves time
shared/           which records and objects the mirror has
"""

import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from optimizer.api import Artifact
from optimizer.core.storage import remote
from optimizer.core.storage.atomic import replacing
from optimizer.core.system import host
from optimizer.pipeline.caching.mirror import Mirror
from optimizer.pipeline.planning.steps import Result
from optimizer.runtime import SetupError, digests

Location = str | PathLike[str] | None
# Under `hints`: what `int8` has timed.
TIMINGS = "timings"
_DIGEST = "[0-9a-f]" * 64


def _size(folder: Path) -> int:
    with suppress(OSError):
        return sum(path.stat().st_size for path in digests.files_in(folder))
    return 0


def _parse_checked(name: str, content: bytes) -> Any:
    """Return the value in a stored JSON file, or None if it does not match its checksum."""
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(content)
        return stored["value"] if stored["sha256"] == digests.of_value([name, stored["value"]]) else None
    return None


class Cache:
    def __init__(self, location: Location = None) -> None:
        location = location or os.environ.get("OPTIMIZE_CACHE_DIR")
        self.mirror = Mirror(str(location)) if remote.is_url(location) else None
        if self.mirror:
            location = host.cache_folder() / "mirrors" / remote.local_name(str(location))
        self.folder = Path(location or host.cache_folder()).absolute()
        self.hints = self.folder / "hints"
        # The results of steps that are not reusable. They serve this run alone, and are never written.
        self.transient: dict[str, Result] = {}
        self._verified: set[str] = set()
        self._run: Path | None = None

    def _write_file(self, name: str, content: bytes) -> None:
        with replacing(self.folder / name) as partial:
            partial.write_bytes(content)

    def read(self, section: str, name: str) -> Any:
        """Return a stored value, from this disk or else the mirror, or None if it is absent or damaged."""
        value, file = None, f"{section}/{name}.json"
        with suppress(OSError):
            value = _parse_checked(name, (self.folder / file).read_bytes())
        if value is None and self.mirror and (content := self.mirror.get(file)):
            value = _parse_checked(name, content)
            if value is not None:
                self._write_file(file, content)
                self._write_file(f"shared/{name}", b"")
        return value

    def write(self, section: str, name: str, value: Any) -> None:
        value = json.loads(json.dumps(value))
        content = json.dumps({"sha256": digests.of_value([name, value]), "value": value}).encode()
        self._write_file(f"{section}/{name}.json", content)
        if self.mirror and section == "records":
            (self.folder / "shared" / name).unlink(missing_ok=True)
            self._upload(name, value)
        elif self.mirror:
            self.mirror.put(f"{section}/{name}.json", content)

    def _upload(self, key: str, record: dict[str, Any]) -> None:
        """Upload a record, after its outputs so that whoever finds it finds them. A failure is retried next time."""
        if not self.mirror or (self.folder / "shared" / key).exists():
            return
        for digest in record["outputs"].values():
            if not (self.folder / "shared" / digest).exists():
                if not self.mirror.push(digest, self.folder / "objects" / digest):
                    return
                self._write_file(f"shared/{digest}", b"")
        with suppress(OSError):
            if self.mirror.put(f"records/{key}.json", (self.folder / "records" / f"{key}.json").read_bytes()):
                self._write_file(f"shared/{key}", b"")

    def _hold(self, digest: str) -> None:
        """Keep an object from being pruned while this run lives. Call with the lock."""
        if self._run:
            (self._run / digest).touch()

    def artifact(self, digest: str) -> Artifact | None:
        """Return the stored folder, if its content still has this digest."""
        folder = self.folder / "objects" / digest
        if digest not in self._verified and re.fullmatch(_DIGEST, digest):
            with suppress(OSError):
                with self._lock():
                    self._hold(digest)
                if folder.is_dir() and digests.of_path(folder) == digest:
                    self._verified.add(digest)
            if digest not in self._verified and self.mirror and self._run:
                self.mirror.fetch(digest, fetched := self._run / os.urandom(8).hex())
                if fetched.is_dir() and digests.of_path(fetched) == digest:
                    self.adopt(fetched)
                    self._write_file(f"shared/{digest}", b"")
        return Artifact(folder, digest) if digest in self._verified else None

    def lookup(self, key: str) -> tuple[dict[str, Any], dict[str, Artifact]] | None:
        """Return a step's record and its outputs by kind, or None unless all of them are intact."""
        if (record := self.read("records", key)) is None:
            return None
        outputs = {kind: found for kind, digest in record["outputs"].items() if (found := self.artifact(digest))}
        if len(outputs) < len(record["outputs"]):
            return None
        self._upload(key, record)
        return record, outputs

    def touch(self, key: str) -> None:
        with suppress(OSError):
            os.utime(self.folder / "records" / f"{key}.json")

    def adopt(self, folder: Path) -> Artifact:
        """Move a finished output folder into the cache, with one rename."""
        digest = digests.of_path(folder)
        home = self.folder / "objects" / digest
        home.parent.mkdir(exist_ok=True)
        with self._lock():
            self._hold(digest)
            if not (home.is_dir() and digests.of_path(home) == digest):
                shutil.rmtree(home, ignore_errors=True)
                folder.rename(home)
                (self.folder / "shared" / digest).unlink(missing_ok=True)
        self._verified.add(digest)
        return Artifact(home, digest)

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a folder for one run. Until the run ends, nothing that it has found or made is pruned."""
        folder = self.folder / "runs" / os.urandom(8).hex()
        alive = FileLock(folder / "alive")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with self._lock():
                self._held_objects()
                folder.mkdir()
                alive.acquire()
        except OSError as error:
            problem = f"the cache {self.folder} cannot be written ({error.strerror})"
            raise SetupError(f"{problem}. Pass another `--cache-dir`.") from error
        self._run = folder
        try:
            yield folder
        finally:
            self._run = None
            self.transient.clear()
            with self._lock():
                alive.release()
                shutil.rmtree(folder, ignore_errors=True)

    def _held_objects(self) -> set[str]:
        """Return the digests of the objects that live runs hold, and remove the folders of killed runs."""
        held = set()
        for folder in self.folder.glob("runs/" + "[0-9a-f]" * 16):
            try:
                with FileLock(folder / "alive", timeout=0):
                    pass
                shutil.rmtree(folder, ignore_errors=True)
            except Timeout:
                held |= {path.name for path in folder.glob(_DIGEST)}
        return held

    def entries(self) -> list[dict[str, Any]]:
        """Return the stored steps, the most recently used first."""
        found = []
        for path in self.folder.glob("records/*.json"):
            with suppress(OSError):
                if record := _parse_checked(path.stem, path.read_bytes()):
                    sizes = {digest: _size(self.folder / "objects" / digest) for digest in record["outputs"].values()}
                    name, used = record["fingerprint"]["pass"], path.stat().st_mtime
                    found.append({"key": path.stem, "pass": name, "used": used, "objects": sizes})
        return sorted(found, key=lambda entry: -entry["used"])

    def prune(self, *, max_bytes: float, max_age: float) -> tuple[int, int]:
        """Drop the least recently used steps until the rest fit. Returns how many went, and the bytes freed."""
        if not (self.folder / "runs").is_dir():
            return 0, 0
        with self._lock():
            held, kept, dropped = self._held_objects(), dict[str, int](), 0
            for entry in self.entries():
                fits = time.time() - entry["used"] < max_age and sum((kept | entry["objects"]).values()) < max_bytes
                if fits or held.issuperset(entry["objects"]):
                    kept |= entry["objects"]
                else:
                    (self.folder / "records" / f"{entry['key']}.json").unlink()
                    dropped += 1
            unused = [path for path in self.folder.glob(f"objects/{_DIGEST}") if path.name not in kept.keys() | held]
            freed = sum(map(_size, unused))
            for path in self.folder.glob("verdicts/*.json"):
                path.unlink(missing_ok=True)
            for path in self.hints.glob(f"{TIMINGS}/*.json"):
                if not max_bytes or time.time() - path.stat().st_mtime >= max_age:
                    path.unlink()
            for folder in unused:
                shutil.rmtree(folder)
        return dropped, freed
