"""Keeps the values that a recipe takes from the environment out of what is written and printed."""

import html
import json
import os
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from optimizer.core.options import Options
from optimizer.core.storage import remote
from optimizer.runtime import OptimizeError

_REFERENCE = re.compile(r"\$\{env:([^{}]*)\}")
_DIGEST = re.compile("[0-9a-f]{64}")
# Shorter texts, and numbers of fewer significant digits, turn up by chance.
_MIN_LENGTH = 4
_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: repr(text)[1:-1],
    # As within a longer text that holds both kinds of quote.
    lambda text: repr(text + '"')[1:-2],
    lambda text: ascii(text)[1:-1],
    lambda text: repr(os.fsencode(text))[2:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: quote(os.fsencode(text)),
    lambda text: quote(os.fsencode(text), safe=""),
    lambda text: quote_plus(os.fsencode(text)),
    html.escape,
)


def reference(name: str) -> str:
    return f"${{env:{name}}}"


@dataclass(frozen=True)
class _SecretOption:
    """An option that came from the environment: its block, its key, its value once validated, and how it is written."""

    block: Hashable
    key: str
    value: Any
    written: Any


@dataclass
class Secrets:
    """Text is searched for every spelling of a secret. An option is known by its place, whatever it was turned into."""

    # Both map to the `${env:NAME}` that is shown instead. Values are replaced whole, and spellings within any text.
    _values: dict[str | float, str] = field(default_factory=dict, repr=False)
    _spellings: dict[str, str] = field(default_factory=dict, repr=False)
    _options: list[_SecretOption] = field(default_factory=list, repr=False)

    def take(self, name: str) -> str:
        """Return the value of an environment variable, which is a secret from now on."""
        value = os.environ[name]
        if value and value not in self._values:
            self._values[value] = reference(name)
            parts = _split_secret(value)
            if (number := _as_number(value)) is not None:
                self._values[number] = reference(name)
                parts |= {str(number), f"{number:,}"}
            spellings = {case for part in parts for case in (part, part.lower(), part.upper())}
            # Twice, since a message that quotes a value is often quoted in turn. They are listed, since a pattern
            # with a choice of escapes for each character takes exponential time on a run of backslashes.
            for _ in range(2):
                spellings = {escape(spelling) for spelling in spellings for escape in _ESCAPES}
            self._spellings |= dict.fromkeys(spellings, reference(name))
        return value

    def restore(self, options: Any) -> Any:
        """Return redacted options with their secrets put back. A reference to a variable that is not set stays."""

        def fill(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            return _REFERENCE.sub(lambda found: self.take(found[1]) if found[1] in os.environ else found[0], value)

        return _map_json(options, fill, keys=fill)

    def remember(self, block: Hashable, options: Options, written: Any) -> None:
        """Note which of the validated `options` came from the environment. `written` is their block with references."""
        if not isinstance(written, dict) or not variables_in(written):
            return
        dumped = options.model_dump()
        for name, definition in options.option_fields().items():
            for key in {name, definition.alias or name}:
                self._remember(block, key, dumped.get(name), written.get(definition.alias or name))

    def _remember(self, block: Hashable, key: str, value: Any, written: Any) -> None:
        if not variables_in(written):
            return
        if isinstance(written, dict) and isinstance(value, list | tuple) and len(value) == 1:
            written = [written]
        if isinstance(value, dict) and isinstance(written, dict) and written.keys() <= value.keys():
            for name in written:
                self._remember(block, name, value[name], written[name])
        elif _are_mappings(value) and _are_mappings(written) and len(value) == len(written):
            for item, written_item in zip(value, written, strict=True):
                self._remember(block, key, item, written_item)
        else:
            shown = _map_json(written, _without_credentials)
            # A file is shown by its name or by its path.
            for path in (str, os.path.basename):
                self._options.append(_SecretOption(block, key, _as_json(value, path), shown))

    def redact(self, value: Any) -> Any:
        """Return text or JSON with each secret replaced by its reference. A very short one is only replaced whole."""
        return _map_json(value, self._redact_value, keys=self._redact_text)

    def _redact_value(self, value: Any) -> Any:
        is_secret = isinstance(value, str | int | float) and value in self._values
        return self._values[value] if is_secret else self._redact_text(value)

    def found_in(self, value: Any) -> bool:
        """Return whether `redact` would change this JSON."""
        return bool(self._values) and json.dumps(self.redact(value)) != json.dumps(value)

    def redact_options(self, options: Any, block: Hashable = None) -> Any:
        """Return the JSON of the options at `block` without secrets. With no `block`, they may be copies of any."""
        known = [option for option in self._options if block in (None, option.block)]

        def shown(key: str | None, value: Any) -> Any:
            for option in known:
                if option.key == key and option.value == _as_json(value, str):
                    return option.written
            if isinstance(value, dict):
                return {self._redact_text(name): shown(name, item) for name, item in value.items()}
            if isinstance(value, list | tuple):
                return [shown(key, item) for item in value]
            return self.redact(value) if block is None else self._redact_text(value)

        return shown(None, options)

    def _redact_text(self, text: Any) -> Any:
        if not isinstance(text, str) or (_DIGEST.fullmatch(text) and text not in self._spellings):
            return text
        found = sorted((spelling for spelling in self._spellings if spelling in text), key=len, reverse=True)
        if not found:
            return text
        # References match first, so that redacting twice changes nothing.
        pattern = "|".join([*map(re.escape, self._values.values()), *map(_pattern, found)])
        return re.sub(pattern, lambda match: self._spellings.get(match[0], match[0]), text)

    @contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """Redact the message of an `OptimizeError` that leaves the block."""
        try:
            yield
        except OptimizeError as error:
            if (message := self.redact(str(error))) == str(error):
                raise
            error.args = (message,)
            raise error from None


def variables_in(written: Any) -> list[str]:
    """Return the environment variables that a part of a recipe refers to."""
    return sorted(set(_REFERENCE.findall(str(written))))


def _are_mappings(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)


def _as_json(value: Any, path: Callable[[Path], str]) -> Any:
    def text(item: Any) -> str:
        return path(item) if isinstance(item, Path) else str(item)

    return json.loads(json.dumps(value, default=text, skipkeys=True))


def _map_json(value: Any, convert: Callable[[Any], Any], keys: Callable[[Any], Any] = str) -> Any:
    """Return a copy of `value` with `convert` applied to each scalar, and `keys` to each key."""
    if isinstance(value, dict):
        return {keys(key): _map_json(item, convert, keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_json(item, convert, keys) for item in value]
    return convert(value)


def _without_credentials(value: Any) -> Any:
    return remote.without_credentials(value) if isinstance(value, str) else _as_json(value, str)


def _split_secret(secret: str) -> set[str]:
    """Return a secret and the parts that a program may show alone: lines, list items, fields and a file's name."""
    parts = {secret, remote.without_credentials(secret), *secret.splitlines(), *re.split("[,;\n]", secret)}
    fields = [part for part in re.split(r"""[\s,;:@?&="'\[\]{}]""", secret) if len(part) >= 2 * _MIN_LENGTH]
    parts.update(fields, map(unquote, fields))
    # A message may cut a long token short.
    parts.update(chunk for part in fields if len(part) > 100 for chunk in re.findall(".{16}", part))
    if re.search(r"[/\\]", secret):
        path = os.path.normpath(remote.without_credentials(secret).replace("\\", "/"))
        parts.add(path.lstrip("./~"))
        # A folder's name alone is often a common word, such as `validation`.
        if Path(path).suffix:
            parts.add(Path(path).name)
    parts |= {part.strip() for part in parts}
    return {part for part in parts if len(part) >= _MIN_LENGTH and (part == secret or len(part.strip()) >= _MIN_LENGTH)}


def _as_number(secret: str) -> float | None:
    """Return the number that a secret becomes as an option, if it has enough digits to be told from others."""
    text = secret.strip().replace("_", "")
    found = re.fullmatch(r"[+-]?(\d{1,100}\.?\d*|\.\d+)([eE][+-]?\d+)?(%?)", text)
    if not found or len(found[1].replace(".", "").strip("0")) < _MIN_LENGTH:
        return None
    if found[3]:
        return float(text[:-1]) / 100
    return int(text) if re.fullmatch(r"[+-]?\d{1,100}", text) else float(text)


def _pattern(spelling: str) -> str:
    """Return a regular expression for a spelling. A few digits within a longer number or a digest do not match."""
    if re.fullmatch(r"[\d.]{1,6}", spelling):
        return rf"(?<![\da-f])(?<!\d\.){re.escape(spelling)}(?![\da-f])"
    return re.escape(spelling)
