"""A function of the user's that a release carries as source."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from inspect import signature
from types import ModuleType
from typing import Any

from optimizer.runtime import InputError, SetupError


@contextmanager
def _blaming(file: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f"{file}, line {lines[-1]}" if lines else file
        if isinstance(error, ModuleNotFoundError):
            raise SetupError(f"{place}: imports `{error.name}`, which is not installed. Install it.") from error
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error


@lru_cache(16)
def load_function(file_name: str, source: bytes) -> Callable[..., Any]:
    """Run a Python file, and return the function that it is named for.

    Of the keyword arguments in a call, that gets those that it names.
    """
    name = file_name.removesuffix(".py")
    module, file = ModuleType(__name__), f"the file of `{name}`"
    with _blaming(file):
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        parameters = list(signature(function := getattr(module, name)).parameters)

    def call(*arguments: Any, **offered: Any) -> Any:
        with _blaming(file):
            return function(*arguments, **{key: offered[key] for key in parameters[len(arguments) :] if key in offered})

    return call
