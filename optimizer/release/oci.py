"""A release as a ModelPack artifact in an OCI image layout. Each of its files is a layer, byte for byte."""

import json
import re
from collections.abc import Mapping
from typing import Any

from optimizer.release.folders import File
from optimizer.release.manifest import Manifest
from optimizer.runtime.oci import FILE_PATH, INDEX, MARKER

FORMAT = FOLDER = "oci"
# The layout holds the manifest, which therefore cannot list these.
PATHS = tuple(f"{FOLDER}/{name}" for name in ("blobs", MARKER, INDEX))
LAYOUT_FILE = re.compile(rf"{FOLDER}/(blobs/sha256/[0-9a-f]{{64}}|{MARKER}|index\.json)")
_IMAGE = "application/vnd.oci.image.manifest.v1+json"
_ARTIFACT = "application/vnd.cncf.model.manifest.v1+json"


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
    """Return the layout's files by their paths in the release. The index is last, since it makes the rest count."""
    found = {}

    def add_blob(file: File, media_type: str) -> dict[str, Any]:
        found[f"{FOLDER}/blobs/sha256/{file.digest}"] = file
        return {"mediaType": media_type, "digest": f"sha256:{file.digest}", "size": file.size}

    def as_file(value: Any) -> File:
        return File.of(json.dumps(value).encode())

    titles = {name: {FILE_PATH: name, "org.opencontainers.image.title": name} for name in sorted(files)}
    layers = [add_blob(files[name], _media_type(name)) | {"annotations": title} for name, title in titles.items()]
    engine = manifest.engines[0]
    config = {
        "descriptor": {"name": manifest.recipe.name, "createdAt": manifest.created},
        "config": {"format": engine.file.rpartition(".")[2], "precision": engine.asked},
        "modelfs": {"type": "layers", "diffIds": [layer["digest"] for layer in layers]},
    }
    described = add_blob(as_file(config), "application/vnd.cncf.model.config.v1+json")
    image = {"schemaVersion": 2, "mediaType": _IMAGE, "artifactType": _ARTIFACT, "config": described, "layers": layers}
    tagged = {"artifactType": _ARTIFACT, "annotations": {"org.opencontainers.image.ref.name": "latest"}}
    index = {"schemaVersion": 2, "manifests": [add_blob(as_file(image), _IMAGE) | tagged]}
    marker = as_file({"imageLayoutVersion": "1.0.0"})
    return found | {f"{FOLDER}/{MARKER}": marker, f"{FOLDER}/{INDEX}": as_file(index)}
