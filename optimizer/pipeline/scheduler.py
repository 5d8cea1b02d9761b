"""Runs each step as soon as its inputs exist: from the cache if it can, and otherwise on the executor."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

from optimizer.pipeline.execution.executor import Executor, Job, Outcome
from optimizer.pipeline.plan import RunPlan
from optimizer.pipeline.planning.steps import Result, Step
from optimizer.runtime import OptimizeError, SetupError

# Told of each step twice at most: with None when it starts, and with its result when it ends.
Listener = Callable[[Step, Result | None], None]


@dataclass(eq=False)
class _QueuedStep:
    plan: RunPlan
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
def _stop_plan_on_error(plan: RunPlan) -> Iterator[None]:
    """Record an error that belongs to no step as a problem of `plan`. That stops it, and other plans go on."""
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
        self._waiting: list[_QueuedStep] = []
        self._ready: list[_QueuedStep] = []
        self._running: dict[Future[Outcome], _QueuedStep] = {}

    def run(self, plans: Iterable[RunPlan]) -> None:
        self._waiting = [_QueuedStep(plan, step) for plan in plans for step in plan.steps.values()]
        while self._waiting or self._ready or self._running:
            for queued in list(self._waiting):
                with _stop_plan_on_error(queued.plan):
                    self._resolve(queued)
            # A step that runs alone waits until nothing else can run, so that it never holds others up.
            for queued in sorted(self._ready, key=lambda queued: queued.alone):
                with _stop_plan_on_error(queued.plan):
                    self._start(queued)
            for future in wait(self._running, timeout=1, return_when=FIRST_COMPLETED).done:
                queued = self._running.pop(future)
                with _stop_plan_on_error(queued.plan):
                    self._advance(queued, queued.plan.collect(queued.step, future.result()))
            self._cancel_abandoned()
            self._waiting = [queued for queued in self._waiting if not queued.plan.problems]
            self._ready = [queued for queued in self._ready if not queued.plan.problems]

    def _has_duplicate(self, queued: _QueuedStep) -> bool:
        others = (*self._ready, *self._running.values())
        return queued.identity is not None and any(other.identity == queued.identity for other in others)

    def _resolve(self, queued: _QueuedStep) -> None:
        """Finish or queue a step whose inputs exist. If an identical one is under way, it waits and uses the cache."""
        if queued.plan.problems or not queued.plan.unblocked(queued.step) or self._has_duplicate(queued):
            return
        result = queued.plan.result_without_running(queued.step)
        if result is None:
            queued.identity = queued.plan.identity(queued.step)
            if self._has_duplicate(queued):
                return
        self._waiting.remove(queued)
        self._advance(queued, result)

    def _has_room(self, queued: _QueuedStep) -> bool:
        """Return whether the step may start now. On a cluster, its demand for CPUs is what keeps a step alone."""
        here = [other for other in self._running.values() if other.local]
        if not queued.local or not here:
            return True
        return len(here) < self._executor.jobs and not any(other.alone for other in (*here, queued))

    def _start(self, queued: _QueuedStep) -> None:
        if queued.plan.problems:
            return
        if result := queued.plan.abandoned(queued.step):
            self._ready.remove(queued)
            self._advance(queued, result)
        elif self._has_room(queued):
            queued.plan.check_before(queued.step)
            if not queued.plan.problems:
                self._submit(queued)

    def _submit(self, queued: _QueuedStep) -> None:
        self._ready.remove(queued)
        first = queued.job is None
        queued.job = queued.plan.job(queued.step)
        if first:
            self._listener(queued.step, None)
        self._running[self._executor.submit(queued.job)] = queued

    def _advance(self, queued: _QueuedStep, result: Result | None) -> None:
        """End the step with `result`, or queue it if it has work left."""
        if result and queued.plan.finish(queued.step, result):
            self._listener(queued.step, result)
        else:
            self._ready.append(queued)

    def _cancel_abandoned(self) -> None:
        for future, queued in self._running.items():
            if queued.job and not future.done() and queued.plan.abandoned(queued.step):
                self._executor.cancel(queued.job)
