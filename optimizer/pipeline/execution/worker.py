"""A worker process: takes jobs on standard input and answers on standard output, until its parent goes."""

import errno
import os
import pickle
import signal
import sys
import time
import traceback
from contextlib import nullcontext, suppress

import psutil

from calibration import GraphError
from optimizer.core.system import host
from optimizer.pipeline.execution.executor import Job, Outcome
from optimizer.recipe import registry
from optimizer.runtime import InputError, OptimizeError, SetupError, StepError

_REUSABLE_BYTES = 400 * 2**20


def _translate_error(error: BaseException) -> OptimizeError:
    """Return `error` as one that the parent can unpickle without importing what raised it."""
    if isinstance(error, OptimizeError):
        kind = next(base for base in type(error).__mro__ if base.__module__ == OptimizeError.__module__)
        translated: OptimizeError = kind(str(error))
        return translated
    if isinstance(error, GraphError):
        return InputError(str(error))
    if type(error).__name__ == "DeviceError":
        return SetupError(f"{error}. `optimize doctor` says what is missing.")
    if isinstance(error, MemoryError):
        return StepError("it ran out of memory. Try `--jobs 1` or a smaller `batch_size`.")
    if isinstance(error, OSError) and (error.errno == errno.ENOSPC or str(error).endswith(" written")):
        return SetupError(
            f"the disk is full ({error}). Make room with `optimize cache prune`, or use another `--cache-dir`."
        )
    return StepError(f"{type(error).__name__}: {str(error).strip()[:2000]}")


def perform(job: Job) -> Outcome:
    start = time.perf_counter()
    error = verdict = None
    try:
        definition = registry.get(job.name)
        on_gpu = job.context.target is not None and job.context.target.definition.gpu
        with host.nvtx_range(job.name) if on_gpu and not job.judging else nullcontext():
            if job.judging and definition.judge:
                verdict = definition.judge(job.options, job.context.inputs)
            elif job.context.parts and definition.merge:
                definition.merge(job.options, job.context)
            else:
                definition.run(job.options, job.context)
    except BaseException as raised:
        with suppress(OSError):
            traceback.print_exc()
        error = _translate_error(raised)
    spent = error is not None or psutil.Process().memory_info().rss > _REUSABLE_BYTES
    return Outcome(job.context, time.perf_counter() - start, error, spent=spent, verdict=verdict)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    if sys.platform != "win32":
        # A forked child that kept the pipe open would hide this process's crash from the parent.
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, replies.fileno(), inheritable=False))
    while requests.peek(1):
        job: Job = pickle.loads(pickle.load(requests))
        with job.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        outcome = perform(job)
        with suppress(OSError):
            sys.stdout.flush()
        replies.write(pickle.dumps(outcome))
        replies.flush()


if __name__ == "__main__":
    main()
