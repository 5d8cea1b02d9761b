"""Calls the functions that a recipe names. What they read cannot be known, so by default they run every time."""

import ast
import importlib.machinery
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr, ValidationInfo, model_validator

from optimizer.core.options import InputPath, Options, Paths
from optimizer.runtime import InputError, OptimizeError, SetupError, suggest
from optimizer.runtime.files import read_text


def split(reference: str, default: str) -> tuple[str, str]:
    """Return `file.py:function` as its two parts. A Windows drive letter is no separator."""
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
    others = {n.id for n in nodes if isinstance(n, ast.Name)}
    others |= {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}
    if function not in names | others and "*" not in others:
        raise InputError(f"{path} has no function `{function}`. {suggest(function, names)}")


def imports(path: Path) -> list[str]:
    """Return the top-level modules that a file imports."""
    names = []
    for node in ast.walk(_parse(path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", None) or alias.name for alias in node.names]
    return sorted({name.partition(".")[0] for name in names})


@contextmanager
def _guarded(path: Path, function: str, folder: Path) -> Iterator[None]:
    """Run the block in the recipe's folder, printing to standard error. An error names the user's own line."""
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
def calling(path: Path, function: str, folder: Path, arguments: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the function's result. The block is guarded too, since a generator's work happens there."""
    with _guarded(path, function, folder):
        yield _function(path, function)(**arguments)


class Function(Options):
    """`file.py:function`, or the long form with these keys."""

    path: InputPath
    """The Python file."""
    name: str
    """The function in it."""
    files: Paths = ()
    """More files or folders that its result depends on, the modules that it imports among them."""
    cache: bool = False
    """Promise that `path` and `files` are all that it depends on, so that it need not run every time."""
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
    def _defined(self, info: ValidationInfo) -> Self:
        try:
            check(self.path, self.name)
        except InputError as error:
            raise ValueError(str(error)) from error
        self._folder = (info.context or {}).get("folder", self._folder)
        return self

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        text = {"type": "string"}
        files = {"anyOf": [text, {"type": "array", "items": text}]}
        keys = {"path": text, "name": text, "files": files, "cache": {"type": "boolean"}}
        long_form = {"type": "object", "properties": keys, "required": ["path", "name"], "additionalProperties": False}
        return {"anyOf": [text | {"pattern": r"\.py:\w+$"}, long_form]}

    def __str__(self) -> str:
        return f"{self.path.name}:{self.name}"

    def may_take(self, parameter: str) -> bool:
        """Whether it may have this parameter: False only if the file shows, without being run, that it has not."""
        definitions = [node for node in _parse(self.path).body if getattr(node, "name", None) == self.name]
        match definitions:
            case [ast.FunctionDef(decorator_list=[], args=arguments)]:
                return parameter in [argument.arg for argument in (*arguments.args[1:], *arguments.kwonlyargs)]
        return True

    def load(self) -> Callable[..., Any]:
        """Return the function, guarded. Of the keyword arguments in a call, it gets those that it names."""
        with _guarded(self.path, self.name, self._folder):
            function = _function(self.path, self.name)
            parameters = list(inspect.signature(function).parameters)

        def call(*arguments: Any, **offered: Any) -> Any:
            asked = {name: value for name, value in offered.items() if name in parameters[len(arguments) :]}
            with _guarded(self.path, self.name, self._folder):
                return function(*arguments, **asked)

        return call


def named_in(value: Any) -> list[Function]:
    """Return the functions that a block of options names, at any depth."""
    if isinstance(value, Function):
        return [value]
    if isinstance(value, Options):
        value = dict(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return [function for item in value for function in named_in(item)] if isinstance(value, list | tuple) else []


def uncached(options: Options) -> list[Function]:
    """Return the functions in `options` whose inputs are not all listed, so that their results are not reused."""
    return [function for function in named_in(options) if not function.cache]


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Never uses a .pyc, which goes stale unnoticed when its source keeps its size and time."""

    def get_code(self, fullname: str) -> Any:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def _is_library(folder: Path) -> bool:
    ours = [Path(__file__).parents[3] / package for package in ("optimizer", "calibration", "passes")]
    installed = not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    return installed or any(folder.is_relative_to(home) for home in (*ours, Path(sysconfig.get_path("stdlib"))))


def _source_finder(folder: str) -> importlib.machinery.FileFinder:
    """Return a finder for `sys.path_hooks`, which loads each module that is no installed library's from source."""
    if not Path(folder).is_dir() or _is_library(Path(folder).absolute()):
        raise ImportError(f"{folder} is left to Python's own finders")
    return importlib.machinery.FileFinder(
        folder,
        (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
        (_SourceLoader, importlib.machinery.SOURCE_SUFFIXES),
        (importlib.machinery.SourcelessFileLoader, importlib.machinery.BYTECODE_SUFFIXES),
    )


def _function(path: Path, function: str) -> Callable[..., Any]:
    name, home = f"recipe_code_{path.stem}", str(path.parent)
    if home not in sys.path:
        sys.path.append(home)
    if _source_finder not in sys.path_hooks:
        sys.path_hooks.insert(0, _source_finder)
    sys.path_importer_cache.clear()
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    found: Callable[..., Any] = getattr(module, function)
    return found
