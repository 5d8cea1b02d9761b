"""Validates one block of a recipe, and words pydantic's complaints with a line and a suggestion."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from pydantic import ValidationError

from optimizer.core.options import Options
from optimizer.recipe.document import Document, Place
from optimizer.runtime import InputError, suggest

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

M = TypeVar("M", bound=Options)


def validate(model: type[M], value: Any, document: Document, place: Place, also: Iterable[str] = ()) -> M:
    """Return the block at `place` as a `model`. `also` names keys that are valid here and were taken out before."""
    try:
        options = model.model_validate(value, context={"folder": document.path.absolute().parent})
    except ValidationError as error:
        # A misspelt key is usually also a missing one, and only the first is worth saying.
        details = [d for d in error.errors() if d["type"] == "extra_forbidden"] or error.errors()
        problems: dict[Place, str] = {}
        for detail in details:
            where = _error_place(value, detail)
            problems.setdefault(where, str(document.error((*place, *where), _describe_error(detail, model, also))))
        raise InputError("\n".join(problems.values())) from None
    document.secrets.remember(place, options, document.written_at(place))
    return options


def _error_place(value: Any, detail: ErrorDetails) -> Place:
    """Return the error's location, less the parts that pydantic adds for unions and for shorthand spelt out."""
    place: list[str | int] = []
    for part in detail["loc"]:
        children = dict(enumerate(value)) if isinstance(value, list) else value
        if isinstance(children, dict) and part in children:
            value = children[part]
            place.append(part)
    return (*place, detail["loc"][-1]) if detail["type"] == "missing" else tuple(place)


def _models(annotation: Any) -> Iterator[type[Options]]:
    if isinstance(annotation, type) and issubclass(annotation, Options):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)


def _describe_error(detail: ErrorDetails, model: type[Options], also: Iterable[str]) -> str:
    given = detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            for part in detail["loc"][:-1]:
                if isinstance(part, str) and part in (known := model.option_fields()):
                    model, also = next(_models(known[part].annotation), model), ()
            return f" is not an option. {suggest(detail['loc'][-1], [*model.option_fields(), *also])}"
        case "missing":
            return " is required."
        case "literal_error":
            choices = re.findall(r"[\w-]+", detail["ctx"]["expected"].replace(" or ", " "))
            if given in choices:
                return f" is the number {given}, and not text. Remove its quotes."
            return f": `{given}` is not valid. {suggest(given, choices)}"
        case "value_error":
            return f": {detail['ctx']['error']}"
        case "model_type" | "dict_type":
            return f" must be a mapping of keys to values, not `{given}`."
        case _:
            return f" {detail['msg'].removeprefix('Input ')}, not `{given}`."
