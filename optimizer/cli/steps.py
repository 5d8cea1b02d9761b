"""A run's steps as they start and end: live on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from optimizer.cli.terminal import is_live
from optimizer.runtime.errors import printable

if TYPE_CHECKING:
    from optimizer.pipeline.planning.steps import Result, Step
    from optimizer.pipeline.scheduler import Listener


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


@contextmanager
def progress() -> Iterator[Listener]:
    if not is_live():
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
