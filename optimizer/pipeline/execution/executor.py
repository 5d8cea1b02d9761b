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
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from optimizer.api import Context
from optimizer.errors import OptimizeError, StepError
from optimizer.options import Options
from optimizer.pipeline.planning.steps import Demand, Step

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
    demand: Demand | None = None


@dataclass(frozen=True)
class Outcome:
    context: Context[Any]
    seconds: float
    error: OptimizeError | None = None
    # The worker holds too much memory, or too uncertain a state, to be given another job.
    spent: bool = False


class Executor(Protocol):
    # How many steps may run on this host at once.
    jobs: int

    def place(self, recipe: Recipe) -> dict[str, Step]:
        """The recipe's steps, each with where it is to run."""

    def submit(self, job: Job) -> Future[Outcome]: ...

    def close(self) -> None:
        """End all work at once."""


class LocalExecutor:
    """Workers are kept between jobs where that is safe, since importing the runtimes takes longer than most steps."""

    def __init__(self, jobs: int) -> None:
        self.jobs, self._threads = jobs, ThreadPoolExecutor(jobs)
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._alive: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def place(self, recipe: Recipe) -> dict[str, Step]:
        from optimizer.pipeline.planning.dag import plan_steps

        return plan_steps(recipe)

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self._run, job)

    def _worker(self, job: Job) -> subprocess.Popen[bytes]:
        with self._lock, job.log.open("ab") as log:
            if self._closed:
                raise StepError("the run was stopped.")
            if self._idle and not job.isolated:
                return self._idle.pop()
            # -P keeps the current folder, which may hold a `calibration` or `passes` of its own, off the module path.
            command = [sys.executable, "-P", "-X", "faulthandler", "-m", "optimizer.pipeline.execution.worker"]
            environment = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )
            self._alive.add(worker)
            return worker

    def _run(self, job: Job) -> Outcome:
        worker, start = self._worker(job), time.perf_counter()
        assert worker.stdin is not None and worker.stdout is not None
        alarm = threading.Timer(job.timeout or 0, kill_tree, [worker.pid])
        if job.timeout:
            alarm.start()
        try:
            worker.stdin.write(pickle.dumps(pickle.dumps(job)))
            worker.stdin.flush()
            outcome: Outcome = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            seconds, cause = time.perf_counter() - start, _death(worker.wait())
            if job.timeout and seconds >= job.timeout:
                cause = f"it passed its `timeout` of {job.timeout:g} s. Raise that, or give it less to do."
            outcome = Outcome(job.context, seconds, StepError(cause), spent=True)
        finally:
            alarm.cancel()
        if outcome.spent or job.isolated or job.timeout:
            self._end(worker)
        else:
            with self._lock:
                self._idle.append(worker)
        return outcome

    def _end(self, worker: subprocess.Popen[bytes]) -> None:
        if worker.poll() is None:
            kill_tree(worker.pid)
        worker.wait()
        for pipe in filter(None, (worker.stdin, worker.stdout)):
            with suppress(OSError):
                pipe.close()
        with self._lock:
            self._alive.discard(worker)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._alive:
                if worker.poll() is None:
                    kill_tree(worker.pid)
        self._threads.shutdown(cancel_futures=True)
        for worker in list(self._alive):
            self._end(worker)


def kill_tree(pid: int) -> None:
    """A worker, and whatever it has started."""
    import psutil

    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.Error):
                process.kill()


def _death(code: int) -> str:
    if code >= 0:
        return f"its process crashed with exit code {code}."
    name = signal.Signals(-code).name
    hint = (
        " The system does that when memory runs out: try `--jobs 1` or a smaller `batch_size`."
        if name == "SIGKILL"
        else ""
    )
    return f"its process crashed with {name}.{hint}"
