"""Tables of records, whose values keep their types: JSON Lines, a JSON array, and Parquet."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from optimizer.core.system import tools
from optimizer.runtime import InputError, suggest
from optimizer.runtime.files import numbered_lines, read_text

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
# How a JSON array of records starts.
JSON_ARRAY = r"\s*\[\s*\{"
_ROWS_AT_ONCE = 256


def fold_case(name: str) -> str:
    return name.strip().casefold()


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" or path.is_dir()


def holds_records(path: Path) -> bool:
    return is_parquet(path) or bool(re.match(r"\s*(\[\s*)?\{", read_text(path)))


def read_parquet(path: Path) -> Any:
    tools.require(["pyarrow"], "Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path, memory_map=True)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Write or copy it again.") from error


def described_classes(path: Path, column: str) -> list[str]:
    """Return the names of a column's class numbers, where Hugging Face's Datasets has written them into the file."""
    if is_parquet(path):
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            features = json.loads(read_parquet(path).schema.metadata[b"huggingface"])["info"]["features"]
            feature = features[_find_key(features, column)]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return list(map(str, feature["names"]))
    return []


def _parse(text: str, path: Path, line: int = 0) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        place = f"{path}:{line or getattr(error, 'lineno', 1)}"
        raise InputError(f"{place}: this is not a JSON object on one line, or an array of them ({error}).") from error


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each record with its line, or with its place in an array or in Parquet, from 1."""
    found: Iterator[tuple[int, Any]]
    if is_parquet(path):
        found = enumerate((row for part in read_parquet(path).to_batches(_ROWS_AT_ONCE) for row in part.to_pylist()), 1)
    elif re.match(JSON_ARRAY, text := read_text(path)):
        found = enumerate(_parse(text, path), 1)
    else:
        found = ((number, _parse(line, path, number)) for number, line in numbered_lines(text))
    for number, record in found:
        if not isinstance(record, dict):
            raise InputError(f'{path}:{number}: this is not a JSON object. Name its values, as in {{"text": ...}}.')
        yield number, record


def _find_key(record: Mapping[str, Any], name: str) -> str:
    """Return the key that is spelt so, or else the only one that differs by case."""
    alike = [name] if name in record else [key for key in record if fold_case(key) == fold_case(name)]
    if len(alike) != 1:
        raise KeyError(name)
    return alike[0]


def read_values(path: Path, names: Sequence[str]) -> Iterator[tuple[int, list[Any]]]:
    """Yield each record's number, and its values of these names."""
    for number, record in read_records(path):
        try:
            values = [record[_find_key(record, name)] for name in names]
        except KeyError as error:
            name = error.args[0]
            raise InputError(f"{path}:{number}: there is no `{name}`. {suggest(name, record)}") from None
        yield number, values
