"""Kills the workers, and all that they started, when their parent ends, however it ends.

A worker cannot see to that itself while native code holds its interpreter, so this is a process of its own. It reads
`+PID` and `-PID` lines, and acts when the pipe closes. It is run as a file, and imports nothing of ours.
"""

import os
import signal
import sys
from contextlib import suppress


def kill_tree(pid: int) -> None:
    """Kill a worker and its descendants. Those whose own parent has gone are found by the worker's process group."""
    import psutil

    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for process in (*worker.children(recursive=True), worker):
            with suppress(psutil.Error):
                process.kill()
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    workers = set()
    for number in map(int, sys.stdin):
        if number > 0:
            workers.add(number)
        else:
            workers.discard(-number)
    for pid in workers:
        kill_tree(pid)


if __name__ == "__main__":
    main()
