"""Opens a release that was pulled from a registry into an OCI image layout."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optimizer.runtime import GateError, digests
from optimizer.runtime.files import is_inside

MARKER, INDEX = "oci-layout", "index.json"
# The annotation of a layer that has its path in the release.
FILE_PATH = "org.cncf.model.filepath"


def _blob(folder: Path, descriptor: Mapping[str, Any]) -> Path:
    digest: str = descriptor["digest"].removeprefix("sha256:")
    path = folder / "blobs" / "sha256" / digest
    if not digest.isalnum() or digests.of_file(path) != digest:
        raise ValueError(f"blobs/sha256/{digest} does not match its digest")
    return path


def read_layers(folder: Path) -> dict[str, Path]:
    """Return, by its path in the release, each blob of the one artifact in a layout. A blob's name is its digest."""
    try:
        entries = json.loads((folder / INDEX).read_bytes())["manifests"]
        if len(entries) != 1:
            raise ValueError(f"it holds {len(entries)} artifacts")
        image = json.loads(_blob(folder, entries[0]).read_bytes())
        _blob(folder, image["config"])
        found = {layer["annotations"][FILE_PATH]: _blob(folder, layer) for layer in image["layers"]}
        if escaping := [name for name in found if not is_inside(name)]:
            raise ValueError(f"it names {escaping[0]}, which is outside its folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        problem = f"{folder} is not the OCI layout of one release ({error})"
        raise GateError(f"{problem}. Pull the release again, into a new folder.") from error
    return found


def unpack(folder: Path) -> Path:
    """Return `folder`, or if it is a layout, its release as a folder of links that lasts as long as this process."""
    if not (folder / MARKER).is_file():
        return folder
    root = Path(tempfile.mkdtemp(prefix="optimize-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name, blob in read_layers(folder.absolute()).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(blob)
    return root
