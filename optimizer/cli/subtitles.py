"""For `optimize predict --out`: a file of subtitles for each recording."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from optimizer.cli.inputs import Entry
from optimizer.runtime import InputError, SetupError
from optimizer.runtime.speech.subtitles import subtitles


class SubtitleFiles:
    """Saves each recording's subtitles under its own name. That keeps its suffix where another's is the same."""

    def __init__(self, arguments: Namespace) -> None:
        self._folder, self._form = arguments.out, arguments.format
        self._taken: set[Path] = set()

    def save(self, entry: Entry, result: Any) -> None:
        assert entry.item is not None
        if not entry.relative:
            raise InputError(f"{entry.item.place}: --out needs a recording's file. Remove it, or give one.")
        path = self._folder / Path(entry.relative).with_suffix(f".{self._form}")
        path = self._folder / f"{entry.relative}.{self._form}" if path in self._taken else path
        self._taken.add(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(subtitles(result["segments"], self._form))
        except FileExistsError as error:
            raise InputError(f"--out would overwrite {error.filename}. Remove it, or name another folder.") from error
        except OSError as error:
            raise SetupError(f"{path} cannot be written ({error.strerror}).") from error
