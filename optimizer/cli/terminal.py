"""Tables, and progress that is live on a terminal and plain lines anywhere else."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from optimizer.runtime.errors import printable

if TYPE_CHECKING:
    from optimizer.pipeline.planning.steps import Result, Step
    from optimizer.pipeline.scheduler import Listener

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


def _line(step: Step, result: Result | None) -> str:
    if result is None:
        return f"started  {step.id}"
    details = []
    if result.seconds:
        details.append(f"{result.seconds:.1f} s")
    if result.reason:
        details.append(result.reason)
    if result.verdict and result.verdict.gates:
        details.append("passed" if result.verdict.passed else "FAILED")
    line = f"{result.status:<8} {step.id}"
    return f"{line} ({', '.join(details)})" if details else line


def _is_news(step: Step, result: Result | None) -> bool:
    """Of a candidate that was not needed, only the first step is shown."""
    return not (result and result.needless) or bool(step.instead_of)


def _print_line(step: Step, result: Result | None) -> None:
    if _is_news(step, result):
        print(_line(step, result), file=sys.stderr, flush=True)


def _style(result: Result) -> str:
    if result.status == "skipped":
        return "yellow"
    if not result.passed:
        return "red"
    return "green" if result.status == "ran" else "dim"


def _is_live() -> bool:
    return sys.stderr.isatty() and not os.environ.get("CI") and os.environ.get("TERM") != "dumb"


@contextmanager
def item_progress(count: Callable[[], int | None]) -> Iterator[Callable[[str | None], None]]:
    """Yield a function to call for each item, with any line to print. It draws without `rich`, for servers."""
    # Results on the same terminal show progress themselves.
    screen = sys.__stderr__ if _is_live() and not sys.stdout.isatty() else None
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


@contextmanager
def progress() -> Iterator[Listener]:
    if not _is_live():
        yield _print_line
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    # Only the display itself may write a terminal's codes.
    console = Console(file=sys.__stderr__)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:
        tasks = {}

        def listen(step: Step, result: Result | None) -> None:
            if result is None:
                tasks[step.id] = live.add_task(printable(step.id), total=None)
                return
            if step.id in tasks:
                live.remove_task(tasks.pop(step.id))
            if _is_news(step, result):
                live.console.print(printable(_line(step, result)), style=_style(result), markup=False, highlight=False)

        yield listen
