"""DSSE envelopes and OpenSSF model signatures, made with an Ed25519 or ECDSA key through `cryptography`."""

import json
import os
from base64 import b64encode, urlsafe_b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimizer.core.system import tools
from optimizer.runtime import InputError, digests

PASSWORD = "OPTIMIZE_KEY_PASSWORD"
MODEL_SIGNATURE = "model.sig"
_MODEL_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_PAYLOAD_TYPE = "application/vnd.in-toto+json"


def _signed_bytes(payload: bytes) -> bytes:
    return b"DSSEv1 %d %b %d %b" % (len(_PAYLOAD_TYPE), _PAYLOAD_TYPE.encode(), len(payload), payload)


def _signature_arguments(public: Any) -> tuple[Any, ...]:
    """Return the arguments that this key's `sign` and `verify` take after the message."""
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec, ed25519

    if isinstance(public, ed25519.Ed25519PublicKey):
        return ()
    if not isinstance(public, ec.EllipticCurvePublicKey):
        raise ValueError("it is neither Ed25519 nor ECDSA")
    return (ec.ECDSA({384: hashes.SHA384(), 521: hashes.SHA512()}.get(public.curve.key_size, hashes.SHA256())),)


def _read_key(path: Path, *, private: bool) -> Any:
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
            _signature_arguments(public := serialization.load_pem_public_key(content))
            return public
        password = os.environ.get(PASSWORD, "").encode() if b"ENCRYPTED" in content else None
        key = serialization.load_pem_private_key(content, password or None)
        _signature_arguments(key.public_key())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(
            f"{path} is not an Ed25519 or ECDSA {'private' if private else 'public'} key in PEM, or {PASSWORD} does "
            "not open it. Make one with: openssl genpkey -algorithm ed25519 -out key.pem"
        ) from None
    return key if private else key.public_key()


class Signer:
    def __init__(self, path: Path) -> None:
        self._key = _read_key(path, private=True)

    def envelope(self, statement: dict[str, Any]) -> bytes:
        return json.dumps(self._envelope(statement)).encode()

    def _envelope(self, statement: dict[str, Any]) -> dict[str, Any]:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        payload = json.dumps(statement).encode()
        public = self._key.public_key()
        signature = {
            "keyid": digests.of_bytes(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)),
            "sig": b64encode(self._key.sign(_signed_bytes(payload), *_signature_arguments(public))).decode(),
        }
        return {"payloadType": _PAYLOAD_TYPE, "payload": b64encode(payload).decode(), "signatures": [signature]}

    def model_signature(self, name: str, files: Mapping[str, str], ignored: Sequence[str]) -> bytes | None:
        """Return a Sigstore bundle over these files' digests, or None unless the format has the key's curve."""
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        public = self._key.public_key()
        if not hasattr(public, "curve") or public.curve.name not in _MODEL_CURVES:
            return None
        paths = sorted(files, key=lambda path: path.split("/"))
        whole = digests.of_bytes(b"".join(bytes.fromhex(files[path]) for path in paths))
        hashing = {"method": "files", "hash_type": "sha256", "allow_symlinks": False, "ignore_paths": ignored}
        statement = {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": name, "digest": {"sha256": whole}}],
            "predicateType": "https://model_signing/signature/v1.0",
            "predicate": {
                "serialization": hashing,
                "resources": [{"name": path, "algorithm": "sha256", "digest": files[path]} for path in paths],
            },
        }
        hint = digests.of_bytes(public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
        bundle = {
            "mediaType": "application/vnd.dev.sigstore.bundle.v0.3+json",
            "verificationMaterial": {"publicKey": {"hint": hint}, "tlogEntries": []},
            "dsseEnvelope": self._envelope(statement),
        }
        return json.dumps(bundle).encode()


def _decode_base64(text: str) -> bytes:
    """Decode base64 in either alphabet, padded or not, since DSSE allows both."""
    return urlsafe_b64decode(text + "==")


def signed_files(content: bytes | None, key: Path) -> dict[str, str]:
    """Return the digests, by file, that the holder of `key` signed in an envelope or a bundle. It may be none."""
    public = _read_key(key, private=False)
    from cryptography.exceptions import InvalidSignature

    with suppress(ValueError, KeyError, TypeError, AttributeError):
        found = json.loads(content or b"")
        envelope = found.get("dsseEnvelope", found)
        payload = _decode_base64(envelope["payload"])
        if envelope["payloadType"] != _PAYLOAD_TYPE:
            return {}
        for signature in envelope["signatures"]:
            with suppress(InvalidSignature):
                public.verify(_decode_base64(signature["sig"]), _signed_bytes(payload), *_signature_arguments(public))
                statement = json.loads(payload)
                if envelope is found:
                    return {subject["name"]: subject["digest"]["sha256"] for subject in statement["subject"]}
                return {file["name"]: file["digest"] for file in statement["predicate"]["resources"]}
    return {}
