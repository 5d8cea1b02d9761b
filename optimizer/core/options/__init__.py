"""The base of every block of options in a recipe, and the kinds of value that they share."""

import ast
import inspect
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo
from pydantic.fields import FieldInfo

from optimizer.core.storage import remote
from optimizer.runtime import InputError
from optimizer.runtime.settings import Settings


class Options(BaseModel):
    """Unknown keys are errors, and a field's docstring is its description in the schema."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)
    # The runtime's class that its keys come from, if `options_for` made it.
    settings_type: ClassVar[type[Settings]] = Settings

    @classmethod
    def option_fields(cls) -> dict[str, FieldInfo]:
        """Return its keys as a recipe writes them."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        """Pydantic's `use_attribute_docstrings` would parse the source on every import, and not only for a schema."""
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        bases = [b for b in (*cls.settings_type.__mro__, *cls.__mro__)[::-1] if issubclass(b, Options | Settings)]
        described = {name: text for base in bases for name, text in _docs(base)}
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
    """Return the files and folders that a block of options names, at any depth, but for its keys `without`."""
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


def _fetch(value: Any, info: ValidationInfo) -> Any:
    if (info.context or {}).get("inert"):
        raise ValueError("options that come from a release may name no file, since that could be code.")
    try:
        return remote.localize(value) if remote.is_url(value) else value
    except InputError as error:
        raise ValueError(str(error)) from error


def _require_existing(path: Path, info: ValidationInfo) -> Path:
    return locate(path, (info.context or {}).get("folder", Path.cwd()))


def _read_percent(value: Any) -> Any:
    if isinstance(value, str) and value.strip().endswith("%"):
        try:
            return float(value.strip()[:-1]) / 100
        except ValueError:
            return value
    return value


def one_or_more(item: Any) -> BeforeValidator:
    """Return a validator that lets one `item` stand for a list of one."""
    either = item | list[item]
    return BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v], json_schema_input_type=either)


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


percent = BeforeValidator(_read_percent, json_schema_input_type=float | str)
# A file or folder, relative to the recipe or at a URL. Its content, and not its name, is part of the step's key.
InputPath = Annotated[Path, BeforeValidator(_fetch), AfterValidator(_require_existing)]
# `1%` is 0.01.
Number = Annotated[float, percent]
Share = Annotated[float, Field(ge=0, le=1), percent]
Names = Annotated[tuple[str, ...], one_or_more(str)]
Paths = Annotated[tuple[InputPath, ...], one_or_more(str)]
AnyCase = BeforeValidator(_lower_case)
