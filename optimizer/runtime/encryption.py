"""Encrypts a release's files with AES-256-GCM, and opens them in memory.

A file is `_MAGIC`, a nonce, the ciphertext and the tag. Its path in the release is authenticated with it. The nonce is
an HMAC of that path and of the content's digest, so the same release gives the same bytes and no nonce has two uses.
"""

import ctypes
import hmac
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import IO, Any

from optimizer.runtime import GateError, InputError, SetupError, digests
from optimizer.runtime.files import decode_text
from optimizer.runtime.packages import Package, require

_MAGIC = b"OPTIMIZE-AES-GCM"
_NONCE, _TAG, _CHUNK = 12, 16, 2**22
_CLOSE_ON_EXEC = 1
ENCRYPTED_FOLDERS = ("engines/", "samples/", "deferred/")
CRYPTOGRAPHY = Package("cryptography")


class Key:
    def __init__(self, path: str | PathLike[str]) -> None:
        require([CRYPTOGRAPHY], "encryption")
        try:
            text = decode_text(Path(path).read_bytes(), "the key file").strip()
        except OSError as error:
            # The path is not shown, since it may be a key that was pasted in its place.
            raise InputError(f"the key file cannot be read ({error.strerror}). Name a file of 64 hex digits.") from None
        if not re.fullmatch("[0-9a-fA-F]{64}", text):
            raise InputError(f"{path} does not hold 64 hex digits. Make a key with: openssl rand -hex 32 > release.key")
        self._secret = bytes.fromhex(text)
        self.id = self._derive("id").hex()[:16]

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self._secret, purpose.encode(), "sha256")

    def _cipher(self, nonce: bytes) -> Any:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        return Cipher(algorithms.AES(self._secret), modes.GCM(nonce))

    def encrypt(self, name: str, source: Path, folder: Path) -> Path:
        """Write `source` into `folder` as it is to be published under `name`, and return that file."""
        nonce = self._derive(f"nonce {digests.of_file(source)} {name}")[:_NONCE]
        encryptor, path = self._cipher(nonce).encryptor(), folder / nonce.hex()
        encryptor.authenticate_additional_data(name.encode())
        with source.open("rb") as clear, path.open("wb") as file:
            file.write(_MAGIC + nonce)
            while chunk := clear.read(_CHUNK):
                file.write(encryptor.update(chunk))
            file.write(encryptor.finalize() + encryptor.tag)
        return path

    def decrypt(self, root: Path, name: str, clear: IO[bytes]) -> None:
        from cryptography.exceptions import InvalidTag

        try:
            with (root / name).open("rb") as file:
                decryptor = self._cipher(file.read(len(_MAGIC) + _NONCE)[len(_MAGIC) :]).decryptor()
                decryptor.authenticate_additional_data(name.encode())
                end = (root / name).stat().st_size - _TAG
                while file.tell() < end:
                    clear.write(decryptor.update(file.read(min(_CHUNK, end - file.tell()))))
                decryptor.finalize_with_tag(file.read())
        except (InvalidTag, ValueError, OSError):
            raise GateError(f"{root}: {name} was changed after it was encrypted. Copy the release again.") from None
        clear.flush()


def matching_key(root: Path, key_id: str | None, path: str | PathLike[str] | None) -> Key | None:
    """Return the key in the file `path`, which must have the `key_id` of the release in `root`. None if it has none."""
    if key_id is None:
        if path is not None:
            raise InputError(f"{root} is not encrypted. Leave the key out.")
        return None
    if path is None:
        raise InputError(f"{root} is encrypted. Name its key's file with `--decrypt`, or with `key=` to `load`.")
    if (key := Key(path)).id != key_id:
        raise InputError(f"{path} is the wrong key: {root} was encrypted with another. Name the one that it was given.")
    if sys.platform != "linux":
        raise SetupError("decrypting in memory needs Linux. Open the release there.")
    return key


@contextmanager
def decrypted(root: Path, names: Iterable[str], key: Key) -> Iterator[Path]:
    """Yield a folder that has these files of the release in `root`, in clear.

    Libraries open files by name, so each is a link to anonymous memory.
    """
    with ExitStack() as stack:
        view = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="optimize-", ignore_cleanup_errors=True)))
        for name in names:
            target = (root / name).absolute()
            if name.startswith(ENCRYPTED_FOLDERS):
                # conda's Python has no `os.memfd_create`.
                memory = stack.enter_context(os.fdopen(ctypes.CDLL(None).memfd_create(b"engine", _CLOSE_ON_EXEC), "wb"))
                key.decrypt(root, name, memory)
                target = Path(f"/proc/{os.getpid()}/fd/{memory.fileno()}")
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            (view / name).symlink_to(target)
        yield view
