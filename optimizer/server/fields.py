"""A request's parameters. Each is taken and obeyed, or it is refused."""

import json
import reprlib
from typing import Any, NoReturn

import orjson

from optimizer.runtime import suggest
from optimizer.server.errors import HttpError

_KINDS = {
    str: "a text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def refuse(name: str, problem: str) -> NoReturn:
    raise HttpError(400, f"`{name}` {problem}", parameter=name)


def parse_json(content: bytes | memoryview) -> Any:
    try:
        return orjson.loads(content[3:] if content[:3] == "\ufeff".encode() else content)
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"the body is not JSON in UTF-8 ({error}). Correct it.") from error


class Fields:
    """The keys of a JSON object. One that is null counts as absent."""

    def __init__(self, given: Any, place: str = "") -> None:
        if not isinstance(given, dict):
            raise HttpError(400, f"{f'`{place}`' if place else 'the body'} must be a JSON object.")
        self._left = {name: value for name, value in given.items() if value is not None}
        self._prefix, self._known = f"{place}." if place else "", list[str]()

    def take(self, name: str, *kinds: type, required: bool = False, within: tuple[float, float] | None = None) -> Any:
        """Return its value, or None. It must be of one of `kinds`, if there are any. A float may be a whole number."""
        self._known.append(name)
        if (value := self._left.pop(name, None)) is None:
            return refuse(self._prefix + name, "is missing. Add it.") if required else None
        if kinds and type(value) not in kinds and not (type(value) is int and float in kinds):
            refuse(self._prefix + name, f"is {reprlib.repr(value)}. Give {' or '.join(_KINDS[k] for k in kinds)}.")
        if within and not within[0] <= value <= within[1]:
            refuse(self._prefix + name, f"is {value}. Give a number from {within[0]:,} to {within[1]:,}.")
        return value

    def choose(self, name: str, *choices: Any) -> Any:
        """Return its value, which must be one of `choices`. The first is the default."""
        if (value := self.take(name)) is not None and value not in choices:
            allowed = " or ".join(map(json.dumps, choices))
            refuse(self._prefix + name, f"cannot be {reprlib.repr(value)} here. Give {allowed}, or leave it out.")
        return choices[0] if value is None else value

    def allow_only(self, neutral: dict[str, Any]) -> None:
        """Take those that can be obeyed only at these values."""
        for name, value in neutral.items():
            self.choose(name, value)

    def finish(self) -> None:
        """Refuse any that has not been taken."""
        for name in self._left:
            refuse(self._prefix + name[:80], f"is not supported. Remove it. {suggest(name[:80], self._known)}")
