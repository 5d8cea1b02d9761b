"""Checks a release's DSSE envelopes and OpenSSF signatures, made with an Ed25519 or ECDSA key."""

import json
import os
from base64 import urlsafe_b64decode
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimizer.runtime import InputError, digests
from optimizer.runtime.encryption import CRYPTOGRAPHY
from optimizer.runtime.manifest import MANIFEST
from optimizer.runtime.packages import require

PASSWORD = "OPTIMIZE_KEY_PASSWORD"
PAYLOAD_TYPE = "application/vnd.in-toto+json"


def envelope_name(manifest: bytes) -> str:
    """Return the signature's file name. It has the manifest's digest, so that it can be written before the manifest."""
    return f"provenance-{digests.of_bytes(manifest)[:12]}.dsse.json"


def signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(PAYLOAD_TYPE), PAYLOAD_TYPE.encode(), len(payload), payload)


def signature_arguments(public: Any) -> tuple[Any, ...]:
    """Return the arguments that this key's `sign` and `verify` take after the message."""
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519

    if isinstance(public, ed25519.Ed25519PublicKey):
        return ()
    if not isinstance(public, ec.EllipticCurvePublicKey):
        raise ValueError("it is neither Ed25519 nor ECDSA")
    return (ec.ECDSA({384: hashes.SHA384(), 521: hashes.SHA512()}.get(public.curve.key_size, hashes.SHA256())),)


def read_key(path: Path, *, private: bool) -> Any:
    require([CRYPTOGRAPHY], "a signature")
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization

    try:
        content = path.read_bytes()
    except OSError as error:
        # The path is not shown, since it may be a key that was pasted in its place.
        raise InputError(f"the key file cannot be read ({error.strerror}). Name a PEM file.") from None
    try:
        if b"PRIVATE KEY" not in content and not private:
            signature_arguments(public := serialization.load_pem_public_key(content))
            return public
        password = os.environ.get(PASSWORD, "").encode() if b"ENCRYPTED" in content else None
        key = serialization.load_pem_private_key(content, password or None)
        signature_arguments(key.public_key())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(
            f"{path} is not an Ed25519 or ECDSA {'private' if private else 'public'} key in PEM, or {PASSWORD} does "
            "not open it. Make one with: openssl genpkey -algorithm ed25519 -out key.pem"
        ) from None
    return key if private else key.public_key()


def _decode_base64(text: str) -> bytes:
    """Decode base64 in either alphabet, padded or not, since DSSE allows both."""
    return urlsafe_b64decode(text + "==")


def signed_files(content: bytes | None, key: Path) -> dict[str, str]:
    """Return the digests, by file, that the holder of `key` signed in an envelope or a bundle. It may be none."""
    public = read_key(key, private=False)
    from cryptography.exceptions import InvalidSignature

    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        found = json.loads(content or b"")
        envelope = found.get("dsseEnvelope", found)
        payload = _decode_base64(envelope["payload"])
        if envelope["payloadType"] != PAYLOAD_TYPE:
            return {}
        for signature in envelope["signatures"]:
            with suppress(InvalidSignature):
                public.verify(_decode_base64(signature["sig"]), signed_bytes(payload), *signature_arguments(public))
                statement = json.loads(payload)
                if envelope is found:
                    return {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
                return {file["name"]: file["digest"] for file in statement["predicate"]["resources"]}
    return {}


def signature_problem(root: Path, manifest: bytes, key: Path) -> str | None:
    """Return what is wrong, unless the holder of `key` signed these bytes of the manifest in `root`."""
    envelope = root / envelope_name(manifest)
    signed = signed_files(envelope.read_bytes() if envelope.is_file() else None, key)
    if signed.get(MANIFEST) == digests.of_bytes(manifest):
        return None
    return f"{MANIFEST} is not what this key signed" if any(root.glob("*.dsse.json")) else "there is no signature"
