"""The definition of an image in which `optimize serve` holds one engine of a release."""

import json
import sys
from collections.abc import Iterable, Mapping

from optimizer.packaging.requirements import REQUIREMENTS, server_requirements
from optimizer.packaging.runtime_archive import ARCHIVE, runtime_archive
from optimizer.runtime import digests
from optimizer.runtime.manifest import MANIFEST, code_digests

DOCKERFILE = "serve.Dockerfile"


def _dockerfile(home: str, engine: str, folders: Iterable[str], *, encrypted: bool, has_code: bool) -> str:
    install = [
        "python",
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        "-r",
        f"/release/{REQUIREMENTS}",
        *server_requirements(),
    ]
    secrets = ["--api-key-file", "/run/secrets/api-key", *["--decrypt", "/run/secrets/release-key"] * encrypted]
    trust = ["--trust-code"] * has_code
    steps = [
        ("COPY", [REQUIREMENTS, "/release/"]),
        ("RUN", install),
        ("COPY", [f"{home}/{ARCHIVE}", "/opt/"]),
        *(("COPY --chown=nobody", [folder, f"/release/{folder}"]) for folder in folders),
        ("COPY --chown=nobody", [MANIFEST, "provenance-*.dsse.json", "/release/"]),
        (
            "ENTRYPOINT",
            ["python", "-m", "optimizer", "serve", "/release", "--engine", engine, "--host", "0.0.0.0", *trust],
        ),
        ("CMD", secrets),
    ]
    lines = [
        f"# In the release's folder: docker build -f {home}/{DOCKERFILE} .",
        f"ARG IMAGE=python:{sys.version_info.major}.{sys.version_info.minor}-slim",
        "FROM ${IMAGE}",
        *(f"{step} {json.dumps(words)}" for step, words in steps),
        f"ENV PYTHONPATH=/opt/{ARCHIVE}",
        "USER nobody",
        "EXPOSE 8000",
    ]
    return "\n".join([*lines, ""])


def image_files(parent: str, engine: str, files: Mapping[str, str], *, encrypted: bool) -> dict[str, bytes]:
    """Return them by their paths in the release, below `parent`. `files` are those that it serves, with digests."""
    archive, folders = runtime_archive(), sorted({"/".join(name.split("/")[:2]) for name in files})
    # Whoever builds the image chooses the code in it.
    has_code = bool(code_digests(files))
    # As elsewhere in a release, other content has another name.
    unnamed = _dockerfile("", engine, folders, encrypted=encrypted, has_code=has_code)
    home = f"{parent}/serve-{digests.of_bytes(archive + unnamed.encode())[:12]}"
    text = _dockerfile(home, engine, folders, encrypted=encrypted, has_code=has_code)
    return {f"{home}/{ARCHIVE}": archive, f"{home}/{DOCKERFILE}": text.encode()}
