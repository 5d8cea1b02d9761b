"""`optimize predict --draw`"""

import os
from argparse import Namespace
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

from PIL.PngImagePlugin import PngInfo

from optimizer.cli.inputs import Entry
from optimizer.runtime import InputError, SetupError, drawing
from optimizer.runtime.items import is_array_file
from optimizer.runtime.preprocess import image_files
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.processor import Processor

_MARK = "drawn by optimize"


def _is_drawing(path: Path) -> bool:
    with suppress(InputError), image_files.open_image(path) as image:
        return image.info.get("comment") in (_MARK, _MARK.encode())
    return False


class Pictures:
    """Saves each item's picture with its result drawn on it, under a name that no other has."""

    def __init__(self, arguments: Namespace, processor: Processor) -> None:
        self._folder: Path = arguments.draw
        self._open = cast("ImagePreprocessor", processor.preprocessor).open
        self._taken: set[str] = set()
        for given in map(Path, arguments.items or ()):
            self._require_outside(given)

    def _require_outside(self, given: Path) -> None:
        if given.resolve().is_relative_to(self._folder.resolve()):
            problem = f"--draw {self._folder} holds {given}, which pictures might overwrite"
            raise InputError(f"{problem}. Name another folder.")

    def save(self, entry: Entry, result: Any) -> None:
        assert entry.item is not None
        if not entry.relative or is_array_file(entry.relative):
            raise InputError(f"{entry.item.place}: --draw needs an image's file. Remove it, or give one.")
        self._require_outside(Path(entry.name))
        stem, suffix = os.path.splitext(entry.relative)  # noqa: PTH122  It keeps the folders.
        stem += "" if entry.frame is None else f"-{entry.frame:06}"
        suffix = suffix if suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"
        names = (f"{stem}{f'-{n}' if n > 1 else ''}{suffix}" for n in count(1))
        self._taken.add((name := next(n for n in names if n.lower() not in self._taken)).lower())
        if (path := self._folder / name).exists() and not _is_drawing(path):
            raise InputError(f"--draw would overwrite {path}, which it did not draw. Name another folder.")
        picture = drawing.draw(self._open(entry.item.value), result)
        (text := PngInfo()).add_text("comment", _MARK)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            picture.save(path, quality=90, comment=_MARK, pnginfo=text)
        except OSError as error:
            raise SetupError(f"{path} cannot be written ({error.strerror}).") from error
