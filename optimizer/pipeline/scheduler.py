"""Runs each step as soon as its inputs exist: from the cache if it can, and otherwise on the executor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

from optimizer.errors import OptimizeError, SetupError
from optimizer.pipeline.execution.executor import Executor, Outcome
from optimizer.pipeline.plan import Plan
from optimizer.pipeline.planning.steps import Result, Step

# Told of each step twice at most: with None when it starts, and with its result when it ends.
Listener = Callable[[Step, Result | None], None]


@dataclass(eq=False)
class _Task:
    plan: Plan
    step: Step
    identity: str = ""


@contextmanager
def _stopping(plan: Plan) -> Iterator[None]:
    """Trouble that is no one step's stops its plan, and leaves the others to go on."""
    try:
        yield
    except OptimizeError as error:
        plan.problems.append(error)
    except OSError as error:
        place = error.filename or "the cache"
        plan.problems.append(SetupError(f"{place}: {error.strerror}. Make room, or pass another `--cache-dir`."))


class Scheduler:
    def __init__(self, executor: Executor, listener: Listener | None = None) -> None:
        self._executor, self._listener = executor, listener or (lambda *_: None)
        self._waiting: list[_Task] = []
        self._ready: list[_Task] = []
        self._running: dict[Future[Outcome], _Task] = {}

    def run(self, plans: Iterable[Plan]) -> None:
        self._waiting = [_Task(plan, step) for plan in plans for step in plan.steps.values()]
        while self._waiting or self._ready or self._running:
            for task in list(self._waiting):
                with _stopping(task.plan):
                    self._consider(task)
            # A step that runs alone waits until nothing else can run, so that it never holds others up.
            for task in sorted(self._ready, key=lambda task: task.step.uses.alone):
                with _stopping(task.plan):
                    self._start(task)
            for future in wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done:
                task = self._running.pop(future)
                with _stopping(task.plan):
                    self._finish(task, task.plan.collect(task.step, future.result()))
            self._waiting, self._ready = (
                [t for t in tasks if not t.plan.problems] for tasks in (self._waiting, self._ready)
            )

    def _busy_with(self, identity: str) -> bool:
        return any(other.identity == identity for other in (*self._ready, *self._running.values()))

    def _consider(self, task: _Task) -> None:
        """A step whose twin is under way waits for it, and then finds its result in the cache."""
        if task.plan.problems or not task.plan.unblocked(task.step) or self._busy_with(task.identity):
            return
        if result := task.plan.without_running(task.step):
            self._finish(task, result)
        else:
            task.identity = task.plan.identity(task.step)
            if self._busy_with(task.identity):
                return
            self._ready.append(task)
        self._waiting.remove(task)

    def _start(self, task: _Task) -> None:
        # Elsewhere than on this host, a step is kept alone by what it demands of its node.
        here = [other.step for other in (*self._running.values(), task) if not other.step.demand]
        crowded = not task.step.demand and len(here) > 1 and any(step.uses.alone for step in here)
        if crowded or (not task.step.demand and len(here) > self._executor.jobs):
            return
        task.plan.check_before(task.step)
        if not task.plan.problems:
            self._ready.remove(task)
            self._listener(task.step, None)
            self._running[self._executor.submit(task.plan.job(task.step))] = task

    def _finish(self, task: _Task, result: Result) -> None:
        task.plan.finish(task.step, result)
        self._listener(task.step, result)
