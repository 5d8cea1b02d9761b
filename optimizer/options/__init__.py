"""The base of every block of options in a recipe, and the kinds of value that they share."""

from __future__ import annotations

import ast
import inspect
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from optimizer.errors import InputError
from optimizer.storage import remote


class Options(BaseModel):
    """Unknown keys are errors, and a field's docstring is its description in the schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        """Pydantic's `use_attribute_docstrings` would parse the source on every import, and not only for a schema."""
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        described = {n: text for base in cls.__mro__[::-1] if issubclass(base, Options) for n, text in _docs(base)}
        for name, field in cls.model_fields.items():
            if name in described and (field.alias or name) in properties:
                properties[field.alias or name].setdefault("description", described[name])
        return schema


def _docs(model: type) -> Iterator[tuple[str, str]]:
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(model))).body[0]
    except (OSError, TypeError):
        return
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                yield name, inspect.cleandoc(text)


def paths_in(value: Any, without: Collection[str] = ()) -> list[Path]:
    """The files and folders that a block of options names, at any depth. `without` are keys of it to pass over."""
    if isinstance(value, Options):
        value = {name: item for name, item in value if name not in without}
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [path for item in value for path in paths_in(item)]
    return [value] if isinstance(value, Path) else []


def locate(path: Path | str, folder: Path) -> Path:
    found = Path(os.path.normpath(folder / Path(path).expanduser()))
    if not found.exists() and "\\" in str(path):
        return locate(str(path).replace("\\", "/"), folder)
    if not found.exists():
        raise ValueError(f"{found} does not exist. Paths are relative to the recipe file.")
    return found


def _fetched(value: Any, info: ValidationInfo) -> Any:
    if (info.context or {}).get("inert"):
        raise ValueError("options that come from a release may name no file, since that could be code.")
    try:
        return remote.localize(value) if remote.is_url(value) else value
    except InputError as error:
        raise ValueError(str(error)) from error


def _existing(path: Path, info: ValidationInfo) -> Path:
    return locate(path, (info.context or {}).get("folder", Path.cwd()))


def _percent(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        try:
            return float(value.strip()[:-1]) / 100
        except ValueError:
            return value
    return value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


# A file or folder, relative to the recipe or at a URL. Its content, and not its name, is part of the step's key.
InputPath = Annotated[Path, BeforeValidator(_fetched), AfterValidator(_existing)]
# `1%` is 0.01.
Number = Annotated[float, BeforeValidator(_percent, json_schema_input_type=float | str)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_percent, json_schema_input_type=float | str)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
Paths = Annotated[tuple[InputPath, ...], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_listed, json_schema_input_type=float | list[float])]
AnyCase = BeforeValidator(lowered)
