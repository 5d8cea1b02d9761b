"""Finds the samples in a folder, and the labels that its sub-folders give them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from optimizer.runtime import digests


def find_files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the files below `folder` that have one of these suffixes in any case, in a fixed order."""
    files = (path for path in digests.files_in(folder) if path.suffix.lower() in suffixes)
    return [path for path in files if "__MACOSX" not in path.parts]


def class_folders(root: Path, files: Sequence[Path]) -> list[str]:
    """Return each file's folder directly under `root`, or nothing unless every file has one."""
    return [path.relative_to(root).parts[0] for path in files] if all(path.parent != root for path in files) else []


def folder_classes(folders: Collection[str]) -> list[str]:
    """Return the class names from label 0, or nothing if the folders are named by their labels."""
    return [] if all(map(str.isdecimal, folders)) else sorted(set(folders))


def folder_labels(folders: Collection[str]) -> dict[str, int]:
    """Return each folder's label: its number if all are numbers, and else its rank."""
    return {name: rank for rank, name in enumerate(folder_classes(folders))} or {name: int(name) for name in folders}


def loose_files(root: Path, files: Sequence[Path]) -> list[Path]:
    """Return the files that lie beside sub-folders of such files, which then give no labels."""
    loose = [path for path in files if path.parent == root]
    return loose if len(loose) < len(files) else []
