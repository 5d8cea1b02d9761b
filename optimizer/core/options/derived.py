"""Makes a block of a recipe's options from one of the runtime's `Settings` classes, which know nothing of pydantic."""

import copyreg
import operator
from dataclasses import MISSING, asdict, fields
from functools import cache, reduce
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin

from pydantic import Field, PlainValidator, ValidationInfo, create_model, model_validator

from optimizer.core.options import AnyCase, InputPath, Options, one_or_more, percent
from optimizer.core.options.usercode import Function
from optimizer.runtime.settings import ONE_OR_MORE, PERCENT, Code, Range, Settings, setting_types


def _read_code(value: Any, info: ValidationInfo) -> Code:
    if not isinstance(value, str):
        raise ValueError("it names a function. Write it like `decode.py:decode`.")
    function = Function.model_validate(value, context=info.context)
    return Code(function.path, function.name)


def _annotation(hint: Any) -> Any:
    """Return a setting's type with the validators that a recipe's value goes through."""
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Path:
        return InputPath
    if hint is Code:
        return Annotated[Code, PlainValidator(_read_code, json_schema_input_type=str)]
    if origin is Literal:
        return Annotated[hint, AnyCase]
    if origin is Annotated:
        return Annotated[_annotation(arguments[0]), *(_validator(mark, arguments[0]) for mark in arguments[1:])]
    if origin in (Union, UnionType):
        return reduce(operator.or_, map(_annotation, arguments))
    return origin[tuple(map(_annotation, arguments))] if origin else hint


def _validator(mark: Any, kind: Any) -> Any:
    if isinstance(mark, Range):
        return Field(**{bound: value for bound, value in asdict(mark).items() if value is not None})
    return one_or_more(get_args(kind)[0]) if mark == ONE_OR_MORE else percent if mark == PERCENT else mark


def _default(setting: Any) -> Any:
    if setting.default_factory is not MISSING:
        return Field(default_factory=setting.default_factory)
    return Field(... if setting.default is MISSING else setting.default, alias=setting.metadata.get("key"))


def to_settings(options: Options, **others: Any) -> Any:
    """Return the `Settings` that options of a class from `options_for` stand for."""
    kind = options.settings_type
    return kind(**{name: getattr(options, name) for name in setting_types(kind)}, **others)


def _check_together(options: Options) -> Options:
    to_settings(options)
    return options


def _unpickle(kind: type[Settings], base: type[Options]) -> Options:
    return object.__new__(options_for(kind, base))


_Base = TypeVar("_Base", bound=Options)


def options_for(kind: type[Settings], base: type[_Base]) -> type[_Base]:
    """Return the subclass of `base` that has a key for each of the settings of `kind`."""
    return cast("type[_Base]", _derive(cast("Any", kind), cast("Any", base)))


@cache
def _derive(kind: Any, base: Any) -> Any:
    types = setting_types(kind)
    keys: dict[str, Any] = {f.name: (_annotation(types[f.name]), _default(f)) for f in fields(kind) if f.name in types}
    validators: dict[str, Any] = {"_check_together": model_validator(mode="after")(_check_together)}
    create: Any = create_model
    name = kind.__name__ if base is Options else f"{kind.__name__}{base.__name__}"
    model = create(name, __base__=base, __validators__=validators, **keys)
    model.settings_type = kind
    # A worker process finds a class by its name, and this one has none.
    copyreg.pickle(model, lambda options: (_unpickle, (kind, base), options.__getstate__()))
    return model
