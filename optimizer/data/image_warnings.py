"""What in a folder of images is likely a mistake."""

from collections.abc import Sequence
from pathlib import Path

from optimizer.data.base import EXAMPLE
from optimizer.data.folders import class_folders, find_files, loose_files
from optimizer.runtime import InputError
from optimizer.runtime.preprocess import image_files
from optimizer.runtime.preprocess.image_files import EXTENSIONS

_DEPTH_PROBES = 8
_UNREAD_EXTENSIONS = frozenset({".avif", ".dcm", ".exr", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jxl", ".pnm"})


def depth_warnings(files: Sequence[Path]) -> list[str]:
    """Warn of 16-bit files that use 12 bits or fewer. A cached run asks too, so only a few are read."""
    probed, brightest = files[:: len(files) // _DEPTH_PROBES + 1], 0
    for path in probed:
        try:
            peak = image_files.peak_of_16_bits(path)
        except InputError:
            # It is reported if it is among the samples.
            continue
        if peak is None or peak >= 2**12:
            return []
        brightest = max(brightest, peak)
    if not brightest:
        return []
    return [
        f"the images have 16 bits, and {len(probed)} of them have no pixel above {brightest}, so they are read as "
        "almost black. Say which values are black and white, as in `pixel_range: [0, 4095]`"
    ]


def folder_warnings(root: Path, *, has_classes: bool) -> list[str]:
    """Warn of what is left out or mislabelled, where the sub-folders are the only labels."""
    files, found = find_files(root, EXTENSIONS), []
    if unread := find_files(root, _UNREAD_EXTENSIONS):
        name = unread[0].relative_to(root).as_posix()
        found.append(f"images in a format that is not read are left out ({len(unread)}){EXAMPLE}{name}")
    if loose := loose_files(root, files):
        found.append(
            f"images lie beside the folders ({len(loose)}), so none has a label. If the folders are classes, "
            f"move or remove those{EXAMPLE}{loose[0].name}"
        )
    elif has_classes and not class_folders(root, files):
        found.append("`classes` labels nothing, since there are no class folders. Add them, or a `labels` table")
    elif not has_classes:
        found += _rank_warnings(root, set(class_folders(root, files)))
    return found


def _rank_warnings(root: Path, folders: set[str]) -> list[str]:
    """Warn of folders that shift the others' labels, where a label is a folder's rank."""
    named = sorted(name for name in folders if not name.isdecimal())
    if not named:
        return []
    if len(named) < len(folders):
        return [f"the folder `{named[0]}` is not a number, so every label is its folder's rank. Give `classes`"]
    present = (path.name for path in root.iterdir() if path.is_dir())
    empty = sorted(name for name in present if name not in folders and not name.startswith((".", "__")))
    if empty and empty[0] < named[-1]:
        return [f"the folder `{empty[0]}` has no images, so later classes move down by one. Give `classes`"]
    return []
