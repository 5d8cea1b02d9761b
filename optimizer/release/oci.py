"""A release as a ModelPack artifact in an OCI image layout. Each of its files is a layer, byte for byte."""

from __future__ import annotations

import atexit
import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optimizer.errors import GateError
from optimizer.release.folders import File
from optimizer.release.manifest import Manifest
from optimizer.storage import digests
from optimizer.storage.files import is_inside

FORMAT = FOLDER = "oci"
MARKER, INDEX = "oci-layout", "index.json"
# The layout holds the manifest, which therefore cannot list these.
PATHS = tuple(f"{FOLDER}/{name}" for name in ("blobs", MARKER, INDEX))
LAYOUT_FILE = re.compile(rf"{FOLDER}/(blobs/sha256/[0-9a-f]{{64}}|{MARKER}|index\.json)")
_IMAGE = "application/vnd.oci.image.manifest.v1+json"
_ARTIFACT = "application/vnd.cncf.model.manifest.v1+json"
_PATH = "org.cncf.model.filepath"


def _media_type(name: str) -> str:
    if name.endswith((".html", ".txt")):
        return "application/vnd.cncf.model.doc.v1.raw"
    if name.endswith((".json", ".pbtxt", ".sig")):
        return "application/vnd.cncf.model.weight.config.v1.raw"
    if name.endswith((".py", ".zip", "Dockerfile")):
        return "application/vnd.cncf.model.code.v1.raw"
    if name.endswith(".arrays"):
        return "application/vnd.cncf.model.dataset.v1.raw"
    return "application/vnd.cncf.model.weight.v1.raw"


def layout(manifest: Manifest, files: Mapping[str, File]) -> dict[str, File]:
    """The layout's files by their paths in the release. The index comes last, since it makes the rest count."""
    found = {}

    def stored(file: File, media_type: str) -> dict[str, Any]:
        found[f"{FOLDER}/blobs/sha256/{file.digest}"] = file
        return {"mediaType": media_type, "digest": f"sha256:{file.digest}", "size": file.size}

    def as_file(value: Any) -> File:
        return File.of(json.dumps(value).encode())

    layers = [
        stored(file, _media_type(name)) | {"annotations": {_PATH: name, "org.opencontainers.image.title": name}}
        for name, file in sorted(files.items())
    ]
    engine = manifest.engines[0]
    config = {
        "descriptor": {"name": manifest.recipe.name, "createdAt": manifest.created},
        "config": {"format": engine.file.rpartition(".")[2], "precision": engine.asked},
        "modelfs": {"type": "layers", "diffIds": [layer["digest"] for layer in layers]},
    }
    image = {
        "schemaVersion": 2,
        "mediaType": _IMAGE,
        "artifactType": _ARTIFACT,
        "config": stored(as_file(config), "application/vnd.cncf.model.config.v1+json"),
        "layers": layers,
    }
    tagged = {"artifactType": _ARTIFACT, "annotations": {"org.opencontainers.image.ref.name": "latest"}}
    index = {"schemaVersion": 2, "manifests": [stored(as_file(image), _IMAGE) | tagged]}
    return found | {
        f"{FOLDER}/{MARKER}": as_file({"imageLayoutVersion": "1.0.0"}),
        f"{FOLDER}/{INDEX}": as_file(index),
    }


def _blob(folder: Path, descriptor: Mapping[str, Any]) -> Path:
    digest: str = descriptor["digest"].removeprefix("sha256:")
    path = folder / "blobs" / "sha256" / digest
    if not digest.isalnum() or digests.of_file(path) != digest:
        raise ValueError(f"blobs/sha256/{digest} does not match its digest")
    return path


def layers(folder: Path) -> dict[str, Path]:
    """By its path in the release, each blob of the one artifact in a layout. A blob's name is its digest."""
    try:
        entries = json.loads((folder / INDEX).read_bytes())["manifests"]
        if len(entries) != 1:
            raise ValueError(f"it holds {len(entries)} artifacts")
        image = json.loads(_blob(folder, entries[0]).read_bytes())
        _blob(folder, image["config"])
        found = {layer["annotations"][_PATH]: _blob(folder, layer) for layer in image["layers"]}
        if escaping := [name for name in found if not is_inside(name)]:
            raise ValueError(f"it names {escaping[0]}, which is outside its folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise GateError(
            f"{folder} is not the OCI layout of one release ({error}). Pull the release again, into a new folder."
        ) from error
    return found


def unpacked(folder: Path) -> Path:
    """The release in a layout, as a folder of links that lasts as long as this process."""
    root = Path(tempfile.mkdtemp(prefix="optimize-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name, blob in layers(folder.absolute()).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(blob)
    return root
