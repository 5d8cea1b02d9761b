"""A lock at a URL. It is a small file that names its owner, who keeps changing it to show that it is alive."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from optimizer.runtime import SetupError


class Lease:
    """No clocks are compared: a lock that has not changed for `seconds` is dead, and may be taken over."""

    def __init__(self, system: Any, path: str, *, seconds: float, guarded: str) -> None:
        """`path` is the lock's file in the fsspec `system`, and `guarded` names the folder in errors."""
        self._system = system
        self._path = path
        self._seconds = seconds
        self._guarded = guarded
        self._owner = os.urandom(16).hex().encode()
        self._renewing = threading.RLock()

    def _read(self) -> bytes | None:
        try:
            return bytes(self._system.cat_file(self._path))
        except FileNotFoundError:
            return None

    def _is_ours(self, content: bytes | None) -> bool:
        return content is not None and content.startswith(self._owner)

    def _write(self, **condition: str) -> None:
        """Write the lock as ours, unless the store refuses the `condition`. Reading it back tells which."""
        try:
            self._system.pipe_file(self._path, self._owner + b" " + os.urandom(8).hex().encode(), **condition)
        except OSError as error:
            # Stores other than Amazon's word the refusal in their own ways.
            refused = re.search("pre-?condition|conflicting", str(error), re.I)
            if not (refused or isinstance(error, FileExistsError | FileNotFoundError)):
                raise

    def _replace(self, expected: bytes | None) -> None:
        """Write the lock as ours if it still holds `expected`. On S3, the store makes that one atomic step."""
        with suppress(FileNotFoundError):
            condition = {"IfMatch": self._system.info(self._path)["ETag"]} if "s3" in self._system.protocol else {}
            if self._read() == expected:
                self._write(**condition)

    def _acquire(self) -> None:
        seen = None
        since = time.monotonic()
        self._write(mode="create")
        while not self._is_ours(content := self._read()):
            if content is None:
                self._write(mode="create")
            elif content != seen:
                seen = content
                since = time.monotonic()
            elif time.monotonic() - since > self._seconds:
                self._replace(content)
            time.sleep(0.25)

    def _renew(self) -> bool:
        """Start the lease's time again. False if the lock is no longer ours, and then it is left alone."""
        with self._renewing:
            if not self._is_ours(content := self._read()):
                return False
            self._replace(content)
            return self._is_ours(self._read())

    def confirm(self) -> None:
        """Renew the lease, or raise if another run has taken it."""
        if not self._renew():
            raise SetupError(
                f"{self._guarded}: this run lost the folder's lock, and stopped publishing. Another run takes the lock "
                f"if it is not renewed for {self._seconds:g} seconds. Run again: finished steps are cached."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait for the lock, renew it in the background, and release it if it is still ours."""
        self._acquire()
        done = threading.Event()

        def keep_alive() -> None:
            while not done.wait(self._seconds / 6):
                # A store that is down may be back in time, and `confirm` finds out if it was not.
                with suppress(Exception):
                    self._renew()

        renewal = threading.Thread(target=keep_alive, daemon=True)
        renewal.start()
        try:
            yield
        finally:
            done.set()
            renewal.join()
            # Just renewed, it cannot be taken over before it is removed.
            if self._renew():
                self._system.rm_file(self._path)
