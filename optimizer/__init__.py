"""Turns a trained model into a validated serving engine.

`run` runs a recipe, and `verify` and `load` open what it published. Passes are written against `optimizer.api`.
"""

from __future__ import annotations

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from optimizer.runtime.errors import EngineError, GateError, InputError, OptimizeError, SetupError, StepError

if TYPE_CHECKING:
    from optimizer.deployed import verify
    from optimizer.runs import run, run_all
    from optimizer.runtime.loading import LoadedEngine

__all__ = ["load", "run", "run_all", "verify"]
__all__ += ["EngineError", "GateError", "InputError", "OptimizeError", "SetupError", "StepError"]

_COMPILER = {"run": "optimizer.runs", "run_all": "optimizer.runs", "verify": "optimizer.deployed"}


def __getattr__(name: str) -> Any:
    if name not in _COMPILER:
        raise AttributeError(f"module 'optimizer' has no attribute {name!r}")
    return getattr(import_module(_COMPILER[name]), name)


def load(
    folder: str | PathLike[str],
    engine: str | None = None,
    *,
    allow_unvalidated: bool = False,
    key: str | PathLike[str] | None = None,
    public_key: str | PathLike[str] | None = None,
    trust_code: bool = False,
) -> LoadedEngine:
    """Open an engine of a release, after checking its files against their digests. `key` is a file that decrypts it.

    With the file `public_key`, the release must be signed by that key. That, or `trust_code`, lets `predict` run
    a `decode` function that the release carries.
    A release on this host needs only its `requirements.txt`. One at a URL is first fetched into the compiler's cache.
    """
    from optimizer.runtime import loading, packages

    if "://" in str(folder):
        packages.require(["fsspec", "filelock"], "a release at a URL")
        from optimizer.core.storage import remote

        folder = remote.local_path(folder)
    return loading.load(
        folder, engine, allow_unvalidated=allow_unvalidated, key=key, public_key=public_key, trust_code=trust_code
    )
