"""Keeps the output folder whole at every moment: new files first, then the manifest, then clearing up."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from optimizer import digests
from optimizer.errors import InputError, SetupError
from optimizer.files import replacing, write_text
from optimizer.release import report

if TYPE_CHECKING:
    from optimizer.release.manifest import Release

MANIFEST = "manifest.json"
REPORT = "report.html"
_OUR_FOLDER = re.compile(r".+-[0-9a-f]{12}")


def _beside(folder: Path, pattern: str) -> Path:
    folder = Path(os.path.normpath(folder.absolute())) if folder.name in ("", "..") else folder
    return folder.with_name(pattern.format(folder.name))


def failure_folder(folder: Path) -> Path:
    return _beside(folder, "{}.failed")


def _is_ours(folder: Path) -> bool:
    if (folder / MANIFEST).exists():
        try:
            return {"schema_version", "engines", "steps"} <= set(json.loads((folder / MANIFEST).read_bytes()))
        except (ValueError, TypeError, OSError):
            return False
    # Empty, or left by a first run that was killed before its manifest was written.
    stored = [path for name in ("engines", "deferred") for path in folder.glob(f"{name}/*")]
    top = {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {
        "engines",
        "deferred",
        "lost+found",
    }
    return all(_OUR_FOLDER.fullmatch(path.name) for path in stored) and top <= ({REPORT} if stored else set())


def check_destination(folder: Path) -> None:
    for path in (folder, failure_folder(folder)):
        if path.exists() and not (path.is_dir() and _is_ours(path)):
            raise InputError(
                f"{path} holds something that optimize did not write. Pass a new or empty folder as `--out`."
            )


@contextmanager
def _changing(folder: Path) -> Iterator[None]:
    try:
        lock = _beside(folder, ".{}.lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            check_destination(folder)
            yield
    except OSError as error:
        raise SetupError(
            f"{error.filename or folder} cannot be written ({error.strerror}). Pass another `--out`."
        ) from error


def _commit(release: Release, folder: Path) -> None:
    write_text(folder / MANIFEST, json.dumps(release.manifest, indent=2, allow_nan=False) + "\n")
    write_text(folder / REPORT, report.render(release.manifest))


def publish(release: Release, folder: Path) -> None:
    with _changing(folder):
        for name, (source, digest) in release.files.items():
            if not (folder / name).is_file() or digests.of_file(folder / name) != digest:
                with replacing(folder / name) as partial:
                    shutil.copyfile(source, partial)
                    with partial.open("r+b") as file:
                        os.fsync(file.fileno())
        _commit(release, folder)
        current = {(folder / name).parent for name in release.files}
        for path in [*folder.glob("engines/*"), *folder.glob("deferred/*")]:
            if path not in current and _OUR_FOLDER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)
        for path in folder.rglob(".*.partial"):
            path.unlink()
        if (folder / "deferred").is_dir() and not any((folder / "deferred").iterdir()):
            (folder / "deferred").rmdir()
        shutil.rmtree(failure_folder(folder), ignore_errors=True)


def record_failure(release: Release, folder: Path) -> Path:
    failed = failure_folder(folder)
    with _changing(folder):
        _commit(release, failed)
        shutil.rmtree(failed / "logs", ignore_errors=True)
        for step, text in release.logs.items():
            write_text(failed / "logs" / f"{step}.log", text)
    return failed
