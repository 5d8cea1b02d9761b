"""Finds the file that a table or an annotation means, however its name is written there."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path, PurePosixPath

from optimizer.data.folders import find_files
from optimizer.runtime import InputError


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


class FileFinder:
    def __init__(self, folder: Path, suffixes: Collection[str]) -> None:
        self._folder, self._suffixes = folder, suffixes

    @cached_property
    def _indices(self) -> list[dict[str, list[Path]]]:
        """The files by their paths, by those with no extension, and by their names alone in the same two ways."""
        indices: list[dict[str, list[Path]]] = [defaultdict(list) for _ in range(4)]
        for file in find_files(self._folder, self._suffixes):
            inner = file.relative_to(self._folder)
            spellings = (inner.as_posix(), inner.with_suffix("").as_posix(), inner.name, inner.stem)
            for index, spelling in zip(indices, spellings, strict=True):
                index[_composed(spelling).casefold()].append(file)
        return indices

    def _inner_paths(self, written: PurePosixPath) -> list[PurePosixPath]:
        """Return what it may be within the folder: itself, or what follows the folder's name in it."""
        own = {_composed(folder.name) for folder in (self._folder.absolute(), self._folder.resolve())}
        starts = [place + 1 for place, part in enumerate(written.parts[:-1]) if _composed(part) in own]
        tails = [written, *(PurePosixPath(*written.parts[start:]) for start in starts)]
        return [tail for tail in tails if tail.name and not tail.is_absolute() and ".." not in tail.parts]

    def matches(self, name: str) -> list[Path]:
        paths = self._inner_paths(written := PurePosixPath(name.strip().replace("\\", "/")))
        # `Path.is_file` would raise for a cell that is too long to be a name.
        if exact := [self._folder / path for path in paths if os.path.isfile(self._folder / path)]:  # noqa: PTH113
            return exact[:1]
        keys = [_composed(str(path)).casefold() for path in paths]
        found = next((index[key] for index in self._indices for key in keys if key in index), [])
        return found or self._under_foreign_folder(written)

    def _under_foreign_folder(self, written: PurePosixPath) -> list[Path]:
        """Return the files that its longest tail names, unless what comes before that is another folder here."""
        for start in range(1, len(written.parts)):
            head, tail = Path(*written.parts[:start]), _composed("/".join(written.parts[start:])).casefold()
            if found := self._indices[0].get(tail) or self._indices[1].get(tail):
                return [] if any(os.path.isdir(home / head) for home in (self._folder, self._folder.parent)) else found  # noqa: PTH112
        return []

    def find(self, name: str, place: str) -> Path:
        if not (found := self.matches(name)):
            raise InputError(f"{place}: `{name}` is not a file in {self._folder}. Correct or remove that entry.")
        if len(found) > 1:
            first, second = (path.relative_to(self._folder) for path in found[:2])
            raise InputError(f"{place}: `{name}` may be {first} or {second}. Write its whole path in the folder.")
        return found[0]
