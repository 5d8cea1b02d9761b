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
from typing import Protocol

from optimizer.api import Context
from optimizer.errors import OptimizeError, StepError
from optimizer.options import Options


@dataclass(frozen=True)
class Job:
    name: str
    options: Options
    context: Context
    log: Path
    # It needs a process that no other job has used or will.
    isolated: bool


@dataclass(frozen=True)
class Outcome:
    context: Context
    seconds: float
    error: OptimizeError | None = None
    # The worker holds too much memory, or too uncertain a state, to be given another job.
    spent: bool = False


class Executor(Protocol):
    def submit(self, job: Job) -> Future[Outcome]: ...

    def close(self) -> None:
        """End all work at once."""


class LocalExecutor:
    """Workers are kept between jobs where that is safe, since importing the runtimes takes longer than most steps."""

    def __init__(self, jobs: int) -> None:
        self._threads = ThreadPoolExecutor(jobs)
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._alive: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def submit(self, job: Job) -> Future[Outcome]:
        return self._threads.submit(self._run, job)

    def _worker(self, job: Job) -> subprocess.Popen[bytes]:
        with self._lock, job.log.open("ab") as log:
            if self._closed:
                raise StepError("the run was stopped.")
            if self._idle and not job.isolated:
                return self._idle.pop()
            # -P keeps the current folder, which may hold a `calibration` or `passes` of its own, off the module path.
            command = [sys.executable, "-P", "-X", "faulthandler", "-m", "optimizer.pipeline.worker"]
            environment = os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )
            self._alive.add(worker)
            return worker

    def _run(self, job: Job) -> Outcome:
        worker, start = self._worker(job), time.perf_counter()
        assert worker.stdin is not None and worker.stdout is not None
        try:
            worker.stdin.write(pickle.dumps(pickle.dumps(job)))
            worker.stdin.flush()
            outcome: Outcome = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            outcome = Outcome(job.context, time.perf_counter() - start, StepError(_death(worker.wait())), spent=True)
        if outcome.spent or job.isolated:
            self._end(worker)
        else:
            with self._lock:
                self._idle.append(worker)
        return outcome

    def _end(self, worker: subprocess.Popen[bytes]) -> None:
        worker.kill()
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
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in list(self._alive):
            self._end(worker)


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
