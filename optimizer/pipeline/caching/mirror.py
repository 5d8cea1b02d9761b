"""A cache that machines share, at an fsspec URL. It is only ever a way to save time: any trouble with it is a miss.

SECTION/NAME.json  as in the local cache
trees/DIGEST.json  the files of one output folder, with their digests
blobs/SHA256       one file
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from optimizer.core.storage import remote
from optimizer.runtime import digests
from optimizer.runtime.files import is_inside

T = TypeVar("T")


class Mirror:
    def __init__(self, url: str) -> None:
        self.url = remote.without_credentials(url)
        self._system, self._root = remote.open_url(url)
        # After the first failure it is left alone, so that a run waits for it once.
        self.unreadable: str | None = None
        self.unwritable: str | None = None

    def _try_read(self, action: Callable[[], T]) -> T | None:
        try:
            return None if self.unreadable else action()
        except (FileNotFoundError, ValueError, AttributeError, TypeError):
            return None
        except Exception as error:
            self.unreadable = remote.cause(error)
            return None

    def _try_write(self, action: Callable[[], object]) -> bool:
        try:
            if not (self.unreadable or self.unwritable):
                action()
                return True
        except Exception as error:
            self.unwritable = remote.cause(error)
        return False

    def _prepare_path(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if "file" in self._system.protocol:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def get(self, name: str) -> bytes | None:
        return self._try_read(lambda: bytes(self._system.cat_file(f"{self._root}/{name}")))

    def put(self, name: str, content: bytes) -> bool:
        return self._try_write(lambda: self._system.pipe_file(self._prepare_path(name), content))

    def fetch(self, digest: str, folder: Path) -> None:
        """Download an output folder into `folder`. The caller must check its content."""

        def download() -> None:
            folder.mkdir(parents=True)
            for name, blob in json.loads(self.get(f"trees/{digest}.json") or b"{}").items():
                if is_inside(name) and re.fullmatch("[0-9a-f]{64}", blob):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    self._system.get_file(f"{self._root}/blobs/{blob}", str(folder / name))

        self._try_read(download)

    def push(self, digest: str, folder: Path) -> bool:
        """Upload a folder. Files that are already there are sent too, since damage to them makes a step run again."""

        def upload() -> None:
            listing = digests.listing(folder)
            for name, blob in listing.items():
                self._system.put_file(str(folder / name), self._prepare_path(f"blobs/{blob}"))
            self._system.pipe_file(self._prepare_path(f"trees/{digest}.json"), json.dumps(listing).encode())

        return self._try_write(upload)

    def warnings(self) -> list[str]:
        troubles = {"read": self.unreadable, "written": self.unwritable}
        failed = [f"{verb} ({why})" for verb, why in troubles.items() if why]
        return [f"the cache {self.url} could not be {each}, which cost only time" for each in failed]
