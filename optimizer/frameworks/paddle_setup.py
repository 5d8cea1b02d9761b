"""The interpreter that Paddle runs in. paddle2onnx pins an old onnx, which must not hold back everything else."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from optimizer.runtime import SetupError, digests

# Paddle 3.3 breaks paddle2onnx 2.1, which also needs the last two without saying so.
PACKAGES = ("paddlepaddle==3.2.2", "paddle2onnx==2.1.0", "packaging", "setuptools")
# It converts old `.pdmodel` programs that the current one gets wrong, and lies in a folder of this name.
LEGACY = "paddle2onnx==1.3.1"
LEGACY_FOLDER = "legacy"
# The last Python that these have wheels for.
NEWEST_PYTHON = (3, 12)
VARIABLE = "OPTIMIZE_PADDLE_PYTHON"
_PYTHON = "Scripts/python.exe" if sys.platform == "win32" else "bin/python"


@dataclass(frozen=True)
class PaddleInterpreter:
    python: Path

    @property
    def legacy(self) -> Path:
        return self.python.parent.parent / LEGACY_FOLDER

    def packages(self) -> list[str]:
        """Return Paddle's distributions and versions, for the key, without the seconds that starting it takes."""
        home = self.python.parent.parent
        folders = [*home.glob("[lL]ib/python*/*-packages"), *home.glob("Lib/site-packages"), self.legacy]
        return sorted(path.stem for folder in folders for path in folder.glob("paddle*.dist-info"))

    def run(self, *words: object, legacy: bool = False) -> subprocess.CompletedProcess[str]:
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
        if legacy:
            environment["PYTHONPATH"] = str(self.legacy)
        command = [str(word) for word in (self.python, *words)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        print(done.stdout, done.stderr, sep="\n")
        return done


def find_interpreter(option: str | None, folder: Path) -> PaddleInterpreter | None:
    """Return the interpreter that `export.python` or the environment names, if either does."""
    if not (name := option or os.environ.get(VARIABLE)):
        return None
    # Not resolved: an environment's interpreter is a link to the system's.
    path = folder / Path(name).expanduser()
    if not (found := str(path) if path.is_file() else shutil.which(name)):
        raise SetupError(f"the Paddle interpreter {name} does not exist. Correct `export.python` or {VARIABLE}.")
    return PaddleInterpreter(Path(found).absolute())


def ensure_interpreter(hints: Path) -> tuple[PaddleInterpreter, bool]:
    """Return an interpreter of our own under `hints`, and whether it had to be set up now."""
    by_hand = f"install {' '.join(PACKAGES)} there, and name its interpreter in {VARIABLE} or `export.python`."
    if sys.version_info[:2] > NEWEST_PYTHON:
        newest = ".".join(map(str, NEWEST_PYTHON))
        raise SetupError(
            f"paddle2onnx has no build for this Python. Make an environment with Python {newest}, {by_hand}"
        )
    home = hints / f"paddle-{digests.of_value([PACKAGES, LEGACY, sys.version_info[:2], sys.platform])[:12]}"
    found = PaddleInterpreter(home / _PYTHON)
    hints.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{home}.lock"):
        if (home / "ready").exists() and found.python.exists():
            return found, False
        install = ("-m", "pip", "install", "--disable-pip-version-check")
        for interpreter, words in (
            (PaddleInterpreter(Path(sys.executable)), ("-m", "venv", "--clear", home)),
            (found, (*install, *PACKAGES)),
            (found, (*install, "--no-deps", "--target", found.legacy, LEGACY)),
        ):
            if (done := interpreter.run(*words)).returncode:
                cause = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
                raise SetupError(
                    f"an environment for Paddle could not be set up ({cause}). Without a network, make one, {by_hand}"
                )
        (home / "ready").touch()
    return found, True
