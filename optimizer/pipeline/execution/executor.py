"""Where steps run: worker processes on this machine, so that a crash in a native library fails only its step."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from optimizer.api import Context
from optimizer.core.options import Options
from optimizer.evaluation.verdicts import Verdict
from optimizer.pipeline.execution import watchdog
from optimizer.pipeline.execution.watchdog import kill_tree
from optimizer.pipeline.planning.steps import NodeDemand, Step
from optimizer.runtime import OptimizeError, StepError

if TYPE_CHECKING:
    from optimizer.recipe.parse import Recipe


@dataclass(frozen=True)
class Job:
    name: str
    options: Options
    context: Context[Any]
    log: Path
    # It needs a process that no other job has used or will.
    isolated: bool
    timeout: float | None = None
    demand: NodeDemand | None = None
    # Call the pass's `judge` on the context's inputs, and not its `run`.
    judging: bool = False


@dataclass(frozen=True)
class Outcome:
    context: Context[Any]
    seconds: float
    error: OptimizeError | None = None
    # The worker holds too much memory, or too uncertain a state, to be given another job.
    spent: bool = False
    # Of a job that was judging.
    verdict: Verdict | None = None
    # The job ended because it was cancelled.
    cancelled: bool = False


class Executor(Protocol):
    # How many steps may run on this host at once.
    jobs: int

    def place(self, recipe: Recipe) -> dict[str, Step]:
        """Return the recipe's steps, each with where it is to run."""

    def submit(self, job: Job) -> Future[Outcome]: ...

    def cancel(self, job: Job) -> None:
        """End this job at once. Its future still gives an outcome."""

    def close(self) -> None:
        """End all work at once."""


class LocalExecutor:
    """Workers are kept between jobs where that is safe, since importing the runtimes takes longer than most steps."""

    def __init__(self, jobs: int) -> None:
        self.jobs, self._threads = jobs, ThreadPoolExecutor(jobs)
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._alive: set[subprocess.Popen[bytes]] = set()
        # A job is known by its log.
        self._busy: dict[Path, subprocess.Popen[bytes]] = {}
        self._cancelled: set[Path] = set()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._closed = False

    def place(self, recipe: Recipe) -> dict[str, Step]:
        from optimizer.pipeline.planning.dag import plan_steps

        return plan_steps(recipe)

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self._run, job)

    def cancel(self, job: Job) -> None:
        with self._lock:
            self._cancelled.add(job.log)
            if worker := self._busy.get(job.log):
                kill_tree(worker.pid)

    def _tell_watchdog(self, line: str) -> None:
        """Call with the lock. The watchdog has its own session, so that it outlives a signal to our group."""
        if self._watchdog is None:
            command = [sys.executable, "-P", watchdog.__file__]
            self._watchdog = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        assert self._watchdog.stdin is not None
        with suppress(OSError):
            self._watchdog.stdin.write(f"{line}\n".encode())

    def _spawn(self, job: Job) -> subprocess.Popen[bytes]:
        """Call with the lock."""
        # -P keeps the current folder, which may hold a `calibration` or `passes` of its own, off the module path.
        command = [sys.executable, "-P", "-X", "faulthandler", "-m", "optimizer.pipeline.execution.worker"]
        # PyTorch's threads spin while they wait, which makes it many times slower beside another step.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
        with job.log.open("ab") as log:
            worker = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self._alive.add(worker)
        self._tell_watchdog(f"+{worker.pid}")
        return worker

    def _run(self, job: Job) -> Outcome:
        with self._lock:
            if self._closed or job.log in self._cancelled:
                return Outcome(job.context, 0, StepError("the run was stopped."), cancelled=True)
            worker = self._idle.pop() if self._idle and not job.isolated else self._spawn(job)
            self._busy[job.log] = worker
        outcome = _send_and_wait(worker, job)
        with self._lock:
            del self._busy[job.log]
            cancelled = job.log in self._cancelled
            if not (cancelled or outcome.spent or job.isolated or job.timeout):
                self._idle.append(worker)
                return outcome
        self._end(worker)
        return replace(outcome, cancelled=cancelled and outcome.error is not None)

    def _end(self, worker: subprocess.Popen[bytes]) -> None:
        kill_tree(worker.pid)
        with self._lock:
            self._alive.discard(worker)
            self._tell_watchdog(f"-{worker.pid}")
        worker.wait()
        for pipe in filter(None, (worker.stdin, worker.stdout)):
            with suppress(OSError):
                pipe.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._alive:
                kill_tree(worker.pid)
        self._threads.shutdown(cancel_futures=True)
        for worker in list(self._alive):
            self._end(worker)
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.communicate()
            self._watchdog = None


def _send_and_wait(worker: subprocess.Popen[bytes], job: Job) -> Outcome:
    """Send `job` to `worker`, and wait for its outcome, its death or the job's timeout."""
    assert worker.stdin is not None and worker.stdout is not None
    start = time.perf_counter()
    alarm = threading.Timer(job.timeout or 0, kill_tree, [worker.pid])
    if job.timeout:
        alarm.start()
    try:
        worker.stdin.write(pickle.dumps(pickle.dumps(job)))
        worker.stdin.flush()
        outcome: Outcome = pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        seconds, cause = time.perf_counter() - start, _describe_crash(worker.wait())
        if job.timeout and seconds >= job.timeout:
            cause = f"it passed its `timeout` of {job.timeout:g} s. Raise that, or give it less to do."
        outcome = Outcome(job.context, seconds, StepError(cause), spent=True)
    finally:
        alarm.cancel()
    return outcome


def _describe_crash(code: int) -> str:
    if code >= 0:
        return f"its process crashed with exit code {code}."
    name = signal.Signals(-code).name
    hint = " The system does that when memory runs out: try `--jobs 1` or a smaller `batch_size`."
    return f"its process crashed with {name}.{hint if name == 'SIGKILL' else ''}"
