"""Calls the functions that a recipe names, and notes which files they read so that the cache can watch those too."""

from __future__ import annotations

import ast
import importlib.machinery
import importlib.util
import inspect
import os
import site
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr, ValidationInfo, model_validator

from optimizer.errors import InputError, OptimizeError, SetupError, suggest
from optimizer.options import InputPath, Options
from optimizer.storage.files import read_text


def split(reference: str, default: str) -> tuple[str, str]:
    """`file.py:function` as its two parts. A Windows drive letter is no separator."""
    path, _, function = reference.rpartition(":")
    return (path, function) if path.endswith(".py") else (reference, default)


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(read_text(path), str(path))
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno}: this is not valid Python: {error.msg}.") from error


def check(path: Path, function: str) -> None:
    """Find a misspelt function without running the file."""
    nodes = list(ast.walk(_parse(path)))
    names = {n.name for n in nodes if isinstance(n, ast.FunctionDef | ast.ClassDef)}
    others = {n.id for n in nodes if isinstance(n, ast.Name)} | {
        n.asname or n.name for n in nodes if isinstance(n, ast.alias)
    }
    if function not in names | others and "*" not in others:
        raise InputError(f"{path} has no function `{function}`. {suggest(function, names)}")


def _named_files(path: Path, folder: Path, arguments: Mapping[str, Any]) -> set[Path]:
    """Files named in the code or its arguments: native libraries open them without Python noticing."""
    texts = [n.value for n in ast.walk(_parse(path)) if isinstance(n, ast.Constant)] + list(arguments.values())
    names = [t for t in texts if isinstance(t, str) and len(t) < 260 and t.isprintable()]
    return {Path(os.path.normpath(b / n)) for n in names for b in (folder, path.parent) if os.path.isfile(b / n)}  # noqa: PTH113


def _library_folders() -> tuple[str, ...]:
    ours = [str(Path(__file__).parents[2] / package) for package in ("optimizer", "calibration", "passes")]
    system = ["/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", site.getusersitepackages()]
    return tuple(folder + os.sep for folder in (sys.prefix, sys.base_prefix, *ours, *system))


class Reads:
    """Paths that user code opened or listed. Those that it also wrote are its own scratch, not inputs."""

    def __init__(self) -> None:
        self.active = True
        self._read: set[str] = set()
        self._written: set[str] = set()
        self._listed: set[str] = set()
        self.named: set[Path] = set()
        sys.addaudithook(self._hear)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self.active or event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))  # noqa: PTH100
        if event != "open":
            # The import system and package metadata list every folder on the module path.
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
                self._listed.add(path)
        elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._written.add(path)
        else:
            self._read.add(path)

    def paths(self) -> set[Path]:
        modules = {
            file for module in list(sys.modules.values()) if isinstance(file := vars(module).get("__file__"), str)
        }
        libraries = _library_folders()
        files = (self._read | modules | set(map(str, self.named))) - self._written
        found = {Path(f) for f in files if not f.startswith(libraries) and not f.endswith(".pyc")}
        found = {
            p for p in found if p.is_absolute() and p.is_file() and not p.parent.name.endswith(("-info", "-packages"))
        }
        for folder in (Path(f) for f in self._listed if not (f + os.sep).startswith(libraries) and Path(f).is_dir()):
            found.add(folder)
            # Where Python itself opened none of a listed folder's files, a native library may have.
            if not any(Path(f).parent == folder for f in self._read):
                found.update(p for p in folder.iterdir() if p.is_file() and str(p) not in self._written)
        return found


@contextmanager
def _guarded(path: Path, function: str, folder: Path) -> Iterator[None]:
    """Runs in the recipe's folder, prints to standard error, and names the user's own line in any error."""
    try:
        with chdir(folder), redirect_stdout(sys.stderr):
            yield
    except (OptimizeError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).is_relative_to(path.parent)]
        if isinstance(error, OSError) and not frames:
            raise
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else f"{path}:{function}"
        if isinstance(error, ModuleNotFoundError):
            raise SetupError(f"{place}: imports `{error.name}`, which is not installed. Install it.") from error
        raise InputError(f"{place}: {type(error).__name__}: {error}") from error


@contextmanager
def calling(path: Path, function: str, folder: Path, arguments: Mapping[str, Any]) -> Iterator[tuple[Any, Reads]]:
    """The function's result. The block is guarded too, since a generator's work happens there."""
    reads = Reads()
    reads.named = _named_files(path, folder, arguments)
    try:
        with _guarded(path, function, folder):
            yield _function(path, function)(**arguments), reads
    finally:
        reads.active = False


class Function(Options):
    """`file.py:function`"""

    path: InputPath
    name: str
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @model_validator(mode="before")
    @classmethod
    def _spelt_out(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        path, name = split(value, "")
        if not name:
            raise ValueError(f"`{value}` names no function. Write it like `scoring.py:score`.")
        return {"path": path, "name": name}

    @model_validator(mode="after")
    def _defined(self, info: ValidationInfo) -> Function:
        try:
            check(self.path, self.name)
        except InputError as error:
            raise ValueError(str(error)) from error
        self._folder = (info.context or {}).get("folder", self._folder)
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return {"type": "string", "pattern": r"\.py:\w+$"}

    def __str__(self) -> str:
        return f"{self.path.name}:{self.name}"

    def may_take(self, parameter: str) -> bool:
        """False only if the file shows, without being run, that the function has no such parameter."""
        definitions = [node for node in _parse(self.path).body if getattr(node, "name", None) == self.name]
        match definitions:
            case [ast.FunctionDef(decorator_list=[], args=arguments)]:
                return parameter in [argument.arg for argument in (*arguments.args[1:], *arguments.kwonlyargs)]
        return True

    def load(self) -> Callable[..., Any]:
        """The function, guarded. Of the keyword arguments that it is called with, it gets those that it names."""
        with _guarded(self.path, self.name, self._folder):
            function = _function(self.path, self.name)
            parameters = list(inspect.signature(function).parameters)

        def call(*arguments: Any, **offered: Any) -> Any:
            asked = {name: value for name, value in offered.items() if name in parameters[len(arguments) :]}
            with _guarded(self.path, self.name, self._folder):
                return function(*arguments, **asked)

        return call


def named_in(value: Any) -> bool:
    """Whether these options name a function, whose result may depend on anything that it imports or reads."""
    if isinstance(value, Options):
        return isinstance(value, Function) or any(map(named_in, vars(value).values()))
    return isinstance(value, tuple) and any(map(named_in, value))


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Never uses a .pyc, which goes stale unnoticed when its source keeps its size and time."""

    def get_code(self, fullname: str) -> Any:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _function(path: Path, function: str) -> Callable[..., Any]:
    name, home = f"recipe_code_{path.stem}", str(path.parent)
    if home not in sys.path:
        sys.path.append(home)
    sys.path_importer_cache[home] = importlib.machinery.FileFinder(home, (_SourceLoader, [".py"]))
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found: Callable[..., Any] = getattr(module, function)
    return found
