"""Runs each step as soon as its inputs exist: from the cache if it can, and otherwise on the executor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

from optimizer.pipeline.execution.executor import Executor, Job, Outcome
from optimizer.pipeline.plan import Plan
from optimizer.pipeline.planning.steps import Result, Step
from optimizer.runtime.errors import OptimizeError, SetupError

# Told of each step twice at most: with None when it starts, and with its result when it ends.
Listener = Callable[[Step, Result | None], None]


@dataclass(eq=False)
class _Task:
    plan: Plan
    step: Step
    # Set once it is known that the cache lacks the step.
    identity: str | None = None
    # The last that was started. A gate has one to measure and one to judge.
    job: Job | None = None

    @property
    def local(self) -> bool:
        return not self.step.demand or self.plan.awaits_verdict(self.step)

    @property
    def alone(self) -> bool:
        return self.step.uses.alone and not self.plan.awaits_verdict(self.step)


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
            for task in sorted(self._ready, key=lambda task: task.alone):
                with _stopping(task.plan):
                    self._start(task)
            for future in wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done:
                task = self._running.pop(future)
                with _stopping(task.plan):
                    self._advance(task, task.plan.collect(task.step, future.result()))
            self._cancel_abandoned()
            self._waiting, self._ready = (
                [t for t in tasks if not t.plan.problems] for tasks in (self._waiting, self._ready)
            )

    def _has_twin(self, task: _Task) -> bool:
        others = (*self._ready, *self._running.values())
        return task.identity is not None and any(other.identity == task.identity for other in others)

    def _consider(self, task: _Task) -> None:
        """A step whose twin is under way waits for it, and then finds its result in the cache."""
        if task.plan.problems or not task.plan.unblocked(task.step) or self._has_twin(task):
            return
        result = task.plan.without_running(task.step)
        if result is None:
            task.identity = task.plan.identity(task.step)
            if self._has_twin(task):
                return
        self._waiting.remove(task)
        self._advance(task, result)

    def _has_room(self, task: _Task) -> bool:
        """Elsewhere than on this host, a step is kept alone by what it demands of its node."""
        here = [other for other in self._running.values() if other.local]
        if not task.local or not here:
            return True
        return len(here) < self._executor.jobs and not any(other.alone for other in (*here, task))

    def _start(self, task: _Task) -> None:
        if task.plan.problems:
            return
        if result := task.plan.abandoned(task.step):
            self._ready.remove(task)
            self._advance(task, result)
        elif self._has_room(task):
            task.plan.check_before(task.step)
            if not task.plan.problems:
                self._submit(task)

    def _submit(self, task: _Task) -> None:
        self._ready.remove(task)
        first = task.job is None
        task.job = task.plan.job(task.step)
        if first:
            self._listener(task.step, None)
        self._running[self._executor.submit(task.job)] = task

    def _advance(self, task: _Task, result: Result | None) -> None:
        """End the task with `result`, or queue it if it has work left."""
        if result and task.plan.finish(task.step, result):
            self._listener(task.step, result)
        else:
            self._ready.append(task)

    def _cancel_abandoned(self) -> None:
        for future, task in self._running.items():
            if task.job and not future.done() and task.plan.abandoned(task.step):
                self._executor.cancel(task.job)
