"""Settings as plain frozen dataclasses, to and from the JSON that a release holds.

The compiler derives a recipe's keys from the same classes: a field's type says how it is validated, and its docstring
describes it.
"""

import json
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, dataclass_transform, get_args, get_origin, get_type_hints


@dataclass(frozen=True)
class Range:
    """In `Annotated`: the numbers that a recipe may give."""

    ge: float | None = None
    gt: float | None = None
    le: float | None = None


@dataclass(frozen=True)
class Code:
    """A recipe's `file.py:function`."""

    path: Path
    name: str


# In `Annotated`: a recipe may write `1%` for 0.01, or one value for a list of one.
PERCENT, ONE_OR_MORE = "percent", "one or more"
Share = Annotated[float, Range(ge=0, le=1), PERCENT]
Count = Annotated[int, Range(gt=0)]
Index = Annotated[int, Range(ge=0)]
Names = Annotated[tuple[str, ...], ONE_OR_MORE]
Numbers = Annotated[tuple[float, ...], ONE_OR_MORE]
# The metadata of a field that is neither a key of a recipe nor stored as JSON.
NOT_A_SETTING = {"exclude": True}


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every subclass is a frozen dataclass. Its `__post_init__` may refuse a combination with a ValueError."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, kw_only=True)(cls)

    def to_json(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in setting_types(type(self))}
        stored: dict[str, Any] = json.loads(json.dumps(given, default=asdict))
        return stored

    @classmethod
    def from_json(cls, stored: Any, /, **others: Any) -> Self:
        """Read `to_json`'s, or raise a ValueError that names a field. `others` are fields that are no settings."""
        return cls(**_read_fields(cls, stored, ""), **others)


_type_hints: Callable[[Any], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def setting_types(kind: Any) -> dict[str, Any]:
    """Return the annotation of each of a dataclass's settings, by name."""
    hints = _type_hints(kind)
    return {each.name: hints[each.name] for each in fields(kind) if not each.metadata.get("exclude")}


def _read_fields(kind: Any, stored: Any, place: str) -> dict[str, Any]:
    """Return the arguments for a dataclass. Keys that it lacks are passed over."""
    given, types = _read(dict[str, Any], stored, place), setting_types(kind)
    prefix = f"{place}." if place else ""
    for each in fields(kind):
        if each.name in types.keys() - given.keys() and each.default is each.default_factory is MISSING:
            raise ValueError(f"{prefix}{each.name} is missing")
    return {name: _read(types[name], given[name], prefix + name) for name in types if name in given}


def _read(kind: Any, value: Any, place: str) -> Any:
    """Return a JSON value as the type `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or type(value) is kind or (origin is Literal and value in arguments):
        return value
    if (kind, type(value)) in ((float, int), (Path, str)):
        return kind(value)
    if origin is Annotated:
        return _read(arguments[0], value, place)
    if is_dataclass(kind) and isinstance(kind, type):
        return kind(**_read_fields(kind, value, place))
    if origin in (Union, UnionType):
        for choice in arguments:
            with suppress(ValueError):
                return _read(choice, value, place)
    if origin is dict and isinstance(value, dict):
        return {key: _read(arguments[1], item, f"{place}.{key}") for key, item in value.items()}
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = arguments[:1] * len(value) if origin is list or ... in arguments else arguments
        if len(kinds) == len(value):
            return origin(_read(kinds[number], item, f"{place}[{number}]") for number, item in enumerate(value))
    raise ValueError(f"{place or 'it'} cannot be {reprlib.repr(value)}")
