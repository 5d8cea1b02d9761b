"""DSSE envelopes, signed with an Ed25519 or ECDSA key through `cryptography`."""

from __future__ import annotations

import json
import os
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimizer.errors import InputError
from optimizer.storage import digests
from optimizer.system import tools

PASSWORD = "OPTIMIZE_KEY_PASSWORD"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(_PAYLOAD_TYPE), _PAYLOAD_TYPE.encode(), len(payload), payload)


def _scheme(public: Any) -> tuple[Any, ...]:
    """What `sign` and `verify` take after the message."""
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519

    if isinstance(public, ed25519.Ed25519PublicKey):
        return ()
    if not isinstance(public, ec.EllipticCurvePublicKey):
        raise ValueError("it is neither Ed25519 nor ECDSA")
    return (ec.ECDSA({384: hashes.SHA384(), 521: hashes.SHA512()}.get(public.curve.key_size, hashes.SHA256())),)


def _read(path: Path, *, private: bool) -> Any:
    tools.require(["cryptography"], "a signature")
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    try:
        content = path.read_bytes()
    except OSError as error:
        # The path is not shown, since it may be a key that was pasted in its place.
        raise InputError(f"the key file cannot be read ({error.strerror}). Name a PEM file.") from None
    try:
        if b"PRIVATE KEY" not in content and not private:
            _scheme(public := serialization.load_pem_public_key(content))
            return public
        password = os.environ.get(PASSWORD, "").encode() if b"ENCRYPTED" in content else None
        key = serialization.load_pem_private_key(content, password or None)
        _scheme(key.public_key())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(
            f"{path} is not an Ed25519 or ECDSA {'private' if private else 'public'} key in PEM, or {PASSWORD} does "
            "not open it. Make one with: openssl genpkey -algorithm ed25519 -out key.pem"
        ) from None
    return key if private else key.public_key()


class Signer:
    def __init__(self, path: Path) -> None:
        self._key = _read(path, private=True)

    def envelope(self, statement: dict[str, Any]) -> bytes:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        payload = json.dumps(statement).encode()
        public = self._key.public_key()
        signature = {
            "keyid": digests.of_bytes(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)),
            "sig": b64encode(self._key.sign(_signed_bytes(payload), *_scheme(public))).decode(),
        }
        envelope = {"payloadType": _PAYLOAD_TYPE, "payload": b64encode(payload).decode(), "signatures": [signature]}
        return json.dumps(envelope).encode()


def signed_subjects(envelope: bytes | None, key: Path) -> dict[str, str]:
    """The digests that the holder of `key` has signed, by file. Empty if they signed nothing here."""
    public = _read(key, private=False)
    from cryptography.exceptions import InvalidSignature

    with suppress(ValueError, KeyError, TypeError):
        found = json.loads(envelope or b"")
        payload = b64decode(found["payload"])
        if found["payloadType"] != _PAYLOAD_TYPE:
            return {}
        for signature in found["signatures"]:
            with suppress(InvalidSignature):
                public.verify(b64decode(signature["sig"]), _signed_bytes(payload), *_scheme(public))
                return {subject["name"]: subject["digest"]["sha256"] for subject in json.loads(payload)["subject"]}
    return {}
