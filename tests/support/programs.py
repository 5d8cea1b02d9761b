"""Finding and running the real programs that some tests drive."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from optimizer.pipeline.execution import executor


def tool(name, *places):
    """A program that some tests need. `.ci/run` installs them all, and there a missing one fails."""
    folders = [str(Path(sys.prefix, place)) for place in places] + [os.environ["PATH"]]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(found)
    (pytest.fail if os.environ.get("OPTIMIZE_TEST_EVERYTHING") else pytest.skip)(f"{name} is not installed")


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


@contextmanager
def serving(command, log, **options):
    with log.open("ab") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, stdin=subprocess.DEVNULL, **options
        )
    try:
        yield process
    finally:
        executor.kill_tree(process.pid)
        process.wait()
