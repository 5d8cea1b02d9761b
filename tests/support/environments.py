"""Clean virtual environments, in which the product is installed as a user installs it."""

import os
import subprocess
import sys

from tests.support.project import ROOT


def new_shell(home, name="venv"):
    """Return a function that runs a command in `home`, in a new environment. It gives the output, or the errors."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / name], check=True)
    pip = home / name / "bin" / "pip"
    pip.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m pip --python "{home / name}" "$@"\n')
    pip.chmod(0o755)
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "OPTIMIZE_DEBUG")}
    environment |= {"PATH": f"{pip.parent}:{os.environ['PATH']}", "OPTIMIZE_CACHE_DIR": str(home / "cache")}
    environment |= {"PIP_CONSTRAINT": str(ROOT / "constraints.txt")}

    def run(command, code=0):
        done = subprocess.run(command, shell=True, cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stderr if code else done.stdout

    return run
