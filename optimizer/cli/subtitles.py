"""For `optimize predict --format`: a transcript's segments as SubRip or WebVTT."""

import html
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from optimizer.cli.inputs import Entry
from optimizer.runtime import InputError, SetupError


def _clock(seconds: float, mark: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"


def subtitles(segments: Sequence[Mapping[str, Any]], form: str) -> str:
    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        # A blank line would end the cue, and an arrow would start another. SubRip has no way to escape one.
        text = " ".join(segment["text"].split())
        text = html.escape(text, quote=False) if form == "vtt" else text.replace("-->", "--\N{WORD JOINER}>")
        start, end = (_clock(segment[key], "." if form == "vtt" else ",") for key in ("start", "end"))
        cues.append(f"{number}\n{start} --> {end}\n{text}\n")
    return "\n".join(cues)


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
