"""What `optimize predict` is given, as a stream of items."""

import io
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from optimizer.runtime import InputError, media
from optimizer.runtime.items import ARRAY_FILES, Item
from optimizer.runtime.preprocess import image_files
from optimizer.runtime.processor import Processor
from optimizer.runtime.tasks import to_plain

_SUFFIXES = {"images": {*image_files.EXTENSIONS, *media.VIDEOS, media.PDF}, "audio": media.AUDIO}
# A NUL, or a byte that did not decode.
_NO_TEXT = re.compile("[\0\udc80-\udcff]")
_WRONG_ENCODING = "this is not UTF-8 or UTF-16 text. Save the file as UTF-8."


class Entry(NamedTuple):
    """What a line of the output is for."""

    # None for a blank line that is no item.
    item: Item | None
    # What `--named` calls it.
    name: Any = None
    frame: int | None = None
    # Its path below the folder that was given, or its file's name.
    relative: str = ""


def _lines(file: str) -> Iterator[Item]:
    """Yield each line of UTF-8 or UTF-16 text as it comes. One that is no text is an error in its own place."""
    name = "stdin" if file == "-" else file
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as source:
            stream = source if isinstance(source, io.BufferedReader) else io.BufferedReader(cast("Any", source))
            encoding = json.detect_encoding(stream.peek(4)[:4])
            text = io.TextIOWrapper(stream, encoding, "surrogateescape")
            for number, line in enumerate(text, 1):
                problem = _NO_TEXT.search(line) and InputError(_WRONG_ENCODING)
                yield Item(problem or line.removesuffix("\n"), f"{name}:{number}")
            text.detach()
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror}).") from error
    except UnicodeError as error:
        raise InputError(f"{name}: {_WRONG_ENCODING}") from error


def _parse_json(line: Item) -> Item:
    try:
        return Item(json.loads(line.value), line.place)
    except (ValueError, RecursionError) as error:
        return Item(InputError(f"this line is not JSON ({error}). For plain lines, use --lines."), line.place)


def _shown(value: Any) -> Any:
    return value if isinstance(value, str) else None if isinstance(value, InputError) else to_plain(value)


@dataclass
class Inputs:
    arguments: Namespace
    processor: Processor
    # How many files of its folders are of no kind that the release takes, and the first.
    passed_over: int = field(default=0, init=False)
    example: Path | None = field(default=None, init=False)

    @property
    def _kind(self) -> str:
        return self.processor.preprocessor.kind

    def _path(self, value: Any) -> Path | None:
        return Path(value) if self._kind != "text" and isinstance(value, str) and value else None

    def _is_several(self, value: Any) -> bool:
        path = self._path(value)
        return bool(path and (os.path.isdir(path) or (self._kind == "images" and media.has_frames(path))))  # noqa: PTH112  A long JSON item is no error to it.

    @cached_property
    def named(self) -> bool:
        return bool(self.arguments.named or any(map(self._is_several, self.arguments.items or ())))

    def _pass_over(self, path: Path) -> None:
        self.passed_over, self.example = self.passed_over + 1, self.example or path

    def _in_file(self, path: Path, name: str, relative: str) -> Iterator[Entry]:
        if self._kind != "images" or not media.has_frames(path):
            yield Entry(Item(path, name), name, None, relative)
            return
        keeps_levels = bool(getattr(self.processor.preprocessor, "pixel_range", None))
        for number, frame in enumerate(media.frames(path, keeps_levels=keeps_levels)):
            yield Entry(Item(frame, f"{name}, frame {number}"), name, number, relative)

    def _as_chat(self, item: Item) -> Item:
        """Return a text as a user's message, if the flags say so, and any chat after the system message."""
        system, value = self.arguments.system, item.value
        if not self.arguments.chat and system is None:
            return item
        if self._kind != "text":
            raise InputError(f"--chat and --system are for texts, and this release takes {self._kind}. Remove it.")
        value = [{"role": "user", "content": value}] if isinstance(value, str) else value
        first = [] if system is None else [{"role": "system", "content": system}]
        if isinstance(value, dict) and isinstance(value.get("messages"), list):
            return Item(value | {"messages": first + value["messages"]}, item.place)
        return Item(first + value if isinstance(value, list) else value, item.place)

    def _expand(self, item: Item) -> Iterator[Entry]:
        """Yield the item, or all those of the folder, the video or the document that it names."""
        path = self._path(item.value)
        if path is None or not (self.named and self._is_several(item.value)):
            yield Entry(self._as_chat(item), _shown(item.value), None, path.name if path else "")
        elif not path.is_dir():
            yield from self._in_file(path, item.value, path.name)
        else:
            suffixes, found = {*_SUFFIXES.get(self._kind, ()), *(() if self.processor.raw else ARRAY_FILES)}, None
            for found in media.walk(path, suffixes, self._pass_over, self.arguments.draw):
                yield from self._in_file(found, str(found), str(found.relative_to(path)))
            if found is None:
                problem = f"this folder holds none of {', '.join(sorted(suffixes))}. Name another."
                yield Entry(Item(InputError(problem), item.value), item.value)

    def _from_lines(self) -> Iterator[Entry]:
        """A blank line is a text like any other. Where it is no item it still has a place, unless only such follow."""
        is_text, blank = self._kind == "text" and not self.arguments.jsonl, 0
        for line in _lines(self.arguments.jsonl or self.arguments.lines):
            if isinstance(line.value, str):
                if not line.value.strip() and (not is_text or self.processor.task.generates):
                    blank += 1
                    continue
                if not is_text:
                    line = _parse_json(line) if self.arguments.jsonl else Item(line.value.strip(), line.place)
            yield from [Entry(None)] * blank
            blank = 0
            yield from self._expand(line)

    def __iter__(self) -> Iterator[Entry]:
        self.passed_over = 0
        if self.arguments.lines or self.arguments.jsonl:
            yield from self._from_lines()
        for number, value in enumerate(self.arguments.items or self.arguments.pair or (), 1):
            yield from self._expand(Item(value, f"item {number}"))

    def count(self) -> int | None:
        """Return how many entries there are, if that can be told without decoding or using up anything."""
        if file := self.arguments.lines or self.arguments.jsonl:
            return None if file == "-" or not Path(file).is_file() else sum(1 for _ in _lines(file))
        total = 0
        for entry in self:
            if entry.frame is not None:
                return None
            total += 1
        return total
