"""What this machine is, as far as results depend on it."""

import os
import platform
import re
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from optimizer.runtime.cpu import cores
from optimizer.runtime.engines import cuda

_INSTRUCTIONS = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


def cache_folder() -> Path:
    """Return the cache on this host's own disk. OPTIMIZE_CACHE_DIR names it, unless that is a URL."""
    if "://" not in (chosen := os.environ.get("OPTIMIZE_CACHE_DIR", "")) and chosen:
        return Path(chosen).absolute()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "optimize"


@cache
def cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text().partition("\n\n")[0] if info.exists() else ""
    name = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    words = set(text.split())
    details = [f"{cores()} cores", *(flag for flag in _INSTRUCTIONS if flag in words)]
    return f"{name[1] if name else platform.processor() or platform.machine()} ({', '.join(details)})"


def _output(*command: str) -> str | None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.strip().partition("\n")[0] or None


def driver_version() -> str | None:
    return _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")


def git_commit(folder: Path) -> str | None:
    return _output("git", "-C", str(folder), "rev-parse", "--verify", "HEAD")


def nvtx_range(name: str) -> AbstractContextManager[Any]:
    """Return an NVTX range, which Nsight Systems shows over the kernels that run within it."""
    if not cuda.gpus():
        return nullcontext()
    import nvtx

    marker: AbstractContextManager[Any] = nvtx.annotate(name, domain="optimize")
    return marker
