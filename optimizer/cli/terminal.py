"""Tables, warnings, and the progress of a job's items."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from optimizer.runtime.errors import printable

_BAR = 20


class PrintableStream:
    """Writes to a stream with control characters spelt out. Names of files and classes may hold a terminal's codes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def is_live() -> bool:
    return sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb"


@contextmanager
def item_progress(count: Callable[[], int | None]) -> Iterator[Callable[[str | None], None]]:
    """Yield a function to call for each item, with any line to print. It draws without `rich`, for servers."""
    # Results on the same terminal show progress themselves.
    screen = sys.__stderr__ if is_live() and not sys.stdout.isatty() else None
    total, done, start = count() if screen else None, 0, time.monotonic()
    drawn = start

    def advance(line: str | None) -> None:
        nonlocal done, drawn
        done += 1
        if line:
            print("\r\x1b[K" * bool(screen) + printable(line), file=screen or sys.stderr)
        if screen and (now := time.monotonic()) > drawn + 0.1:
            rate, drawn = done / (now - start), now
            text = f"{done:,} items, {rate:,.1f} a second"
            if total and done <= total:
                bar = ("#" * (_BAR * done // total)).ljust(_BAR, "-")
                text = f"[{bar}] {done:,} of {total:,}, {rate:,.1f} a second, {(total - done) / rate:,.0f} s left"
            print(f"\r\x1b[K{text}", end="", file=screen, flush=True)

    try:
        yield advance
    finally:
        if screen:
            print("\r\x1b[K", end="", file=screen, flush=True)
