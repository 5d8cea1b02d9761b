"""DSSE envelopes and OpenSSF model signatures, made with an Ed25519 or ECDSA key through `cryptography`."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optimizer.core.system import tools
from optimizer.runtime import digests
from optimizer.runtime.signatures import PAYLOAD_TYPE, read_key, signature_arguments, signed_bytes

MODEL_SIGNATURE = "model.sig"
_MODEL_CURVES = ("secp256r1", "secp384r1", "secp521r1")


class Signer:
    def __init__(self, path: Path) -> None:
        tools.require(["cryptography"], "a signature")
        self._key = read_key(path, private=True)

    def envelope(self, statement: dict[str, Any]) -> bytes:
        return json.dumps(self._envelope(statement)).encode()

    def _envelope(self, statement: dict[str, Any]) -> dict[str, Any]:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        payload = json.dumps(statement).encode()
        public = self._key.public_key()
        signature = {
            "keyid": digests.of_bytes(public.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)),
            "sig": b64encode(self._key.sign(signed_bytes(payload), *signature_arguments(public))).decode(),
        }
        return {"payloadType": PAYLOAD_TYPE, "payload": b64encode(payload).decode(), "signatures": [signature]}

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
