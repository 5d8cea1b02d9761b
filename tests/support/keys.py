"""Keys for signing, as PEM files."""

from cryptography.hazmat.primitives import serialization


def write_keys(project, key, name="key", encryption=None):
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption or serialization.NoEncryption())
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    return project.file(f"{name}.pem", private), project.file(f"{name}.pub", public)
