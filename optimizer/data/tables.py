"""Tables as people save them: CSV with any usual separator, TSV, JSON Lines, Parquet, or one value a line."""

from __future__ import annotations

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optimizer.core.system import tools
from optimizer.runtime.errors import InputError, suggest
from optimizer.runtime.files import read_text
from optimizer.runtime.lazy import np
from optimizer.runtime.tensors import Array

_SEPARATORS = "\t,;|"
# Titles and notes above the header are passed over, up to this many rows.
_HEADER_WITHIN = 20
# The file is in memory already, so the csv module's limit of 131,072 characters a cell would protect nothing.
_LARGEST_CELL = 2**31 - 1


@dataclass(frozen=True)
class Table:
    path: Path
    # The line on which each row starts.
    lines: list[int]
    columns: dict[str, list[str]]
    separator: str | None = None

    def groups(self, name: str | None) -> list[str] | None:
        return [cell.strip() for cell in self.columns[name]] if name else None

    def labels(self, name: str, classes: Mapping[str, int] | Sequence[str]) -> Array:
        """Class numbers or scores, with a decimal point or comma. A name is looked up in `classes`."""
        numbered = classes.items() if isinstance(classes, Mapping) else zip(classes, range(len(classes)), strict=True)
        numbers = {_key(label): number for label, number in numbered}
        values: list[float] = []
        numerals = {}
        for line, cell in zip(self.lines, self.columns[name], strict=True):
            text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
            if _key(cell) in numbers:
                values.append(numbers[_key(cell)])
            elif re.fullmatch(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", text):
                numerals[line] = text
                values.append(float(text.replace(",", ".")))
                if abs(values[-1]) > 2**53:
                    raise InputError(f"{self.path}:{line}: the label `{text[:80]}` is too large. Correct it.")
            else:
                text = cell.strip()[:80]
                way_out = suggest(text, classes) if classes else "List the class names with `classes`."
                raise InputError(f"{self.path}:{line}: the label `{text}` is not a number or a known class. {way_out}")
        self._check_thousands(numerals)
        array = np.array(values, np.float64)
        self._check_total(array)
        return array.astype(np.int64) if (array == np.rint(array)).all() else array

    def _check_thousands(self, numerals: Mapping[int, str]) -> None:
        """Refuse `1,200` among whole numbers, unless another cell shows that its mark is a decimal one."""
        if all("," in text or "." in text for text in numerals.values()):
            return
        # Semicolons come from the locales that group thousands with points.
        for mark in ",." if self.separator == ";" else ",":
            marked = {line: text for line, text in numerals.items() if mark in text}
            if marked and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text) for text in marked.values()):
                line, text = next(iter(marked.items()))
                raise InputError(
                    f"{self.path}:{line}: the label `{text}` can be read in two ways. "
                    f"Write {text.replace(mark, '')}, or {text.replace(mark, '.')}0 for the fraction."
                )

    def _check_total(self, labels: Array) -> None:
        """Refuse a spreadsheet's last row of totals, which would be read as a sample."""
        if len(labels) < 3 or not np.isclose(labels[-1], labels[:-1].sum()):
            return
        if any(re.fullmatch(r"(grand )?(totals?|sum):?", _key(cells[-1])) for cells in self.columns.values()):
            raise InputError(f"{self.path}:{self.lines[-1]}: this row is the total of those above it. Remove it.")


def _key(name: str) -> str:
    return name.strip().casefold()


def class_names(path: Path) -> list[str]:
    """One a line, from label 0. A blank line within the list would shift every later label, so it is refused."""
    lines = [line.strip() for line in read_text(path).strip().split("\n")]
    if "" in lines:
        raise InputError(
            f"{path}: there is a blank line after `{lines[lines.index('') - 1]}`. Remove it, or name that class."
        )
    return lines


def read(path: Path, wanted: Sequence[str], *, nested: Sequence[str] = ()) -> Table:
    """The `wanted` columns, found by their headers in any case. The `nested` ones may hold JSON lists and objects."""
    csv.field_size_limit(_LARGEST_CELL)
    separator = None
    if path.suffix.lower() == ".parquet":
        rows = _record_rows(path, enumerate(read_parquet(path).to_pylist(), 1), wanted, nested)
    elif (text := read_text(path)).lstrip().startswith("{"):
        rows = _record_rows(path, json_records(path), wanted, nested)
    else:
        separator, rows = _delimited_rows(path, text, wanted)
    columns = {name: [row[i] for _, row in rows] for i, name in enumerate(wanted)}
    return Table(path, [line for line, _ in rows], columns, separator)


def header(path: Path) -> list[str]:
    """The column names: the first row with several cells, or in a table of one column, the first row."""
    if path.suffix.lower() == ".parquet":
        return list(read_parquet(path).column_names)
    csv.field_size_limit(_LARGEST_CELL)
    lines = [line for line in read_text(path).split("\n", 1000)[:1000] if line.strip()][:_HEADER_WITHIN]
    try:
        if lines[0].lstrip().startswith("{"):
            return list(json.loads(lines[0]))
        separator = "\t" if "\t" in "".join(lines) else max(_SEPARATORS, key=lambda s: sum(s in x for x in lines))
        rows = [[cell.strip() for cell in next(csv.reader([x], delimiter=separator)) if cell.strip()] for x in lines]
    except (ValueError, IndexError, RecursionError, csv.Error) as error:
        raise InputError(f"{path} is empty, or is not a table with a header.") from error
    return next((row for row in rows if len(row) > 1 and len(rows[-1]) > 1), rows[0])


def read_lines(path: Path, name: str) -> Table:
    rows = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    return Table(path, [number for number, _ in rows], {name: [line for _, line in rows]})


def read_parquet(path: Path) -> Any:
    tools.require(["pyarrow"], "Parquet")
    import pyarrow
    import pyarrow.parquet

    try:
        return pyarrow.parquet.read_table(path, memory_map=True)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Write or copy it again.") from error


def json_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Of JSON Lines, each with its line, and with its keys in lower case."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                yield number, {_key(key): value for key, value in json.loads(line).items()}
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"{path}:{number}: this is not a JSON object on one line ({error}).") from error


def _record_rows(
    path: Path, records: Iterable[tuple[int, dict[str, Any]]], wanted: Sequence[str], nested: Sequence[str]
) -> list[tuple[int, list[str]]]:
    rows = []
    for number, given in records:
        record = {_key(key): value for key, value in given.items()}
        if missing := [name for name in wanted if record.get(_key(name)) is None]:
            raise InputError(f"{path}:{number}: there is no `{missing[0]}`. {suggest(missing[0], record)}")
        record |= {_key(name): str(record[_key(name)]) for name in nested}
        rows.append((number, [_json_cell(record[_key(name)], f"{path}:{number}: `{name}`") for name in wanted]))
    return rows


def _json_cell(value: Any, place: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{place} holds several values. Give one text or number.")
    if re.search(r"[\ud800-\udfff]", str(value)):
        raise InputError(f"{place} holds half of a surrogate pair, which is no character. Complete or remove it.")
    return str(value)


def _split(text: str, separator: str, *, quoted: bool) -> list[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=quoted)
    rows = []
    line = 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows.append((line, row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"{line}: {error}") from error
    return rows


def _header(path: Path, text: str, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its names."""
    top = [(number, line) for number, line in enumerate(text.split("\n", 1000)[:1000], 1) if line.strip()]
    seen: list[str] = []
    for number, line in top[:_HEADER_WITHIN]:
        preferred = "\t" if path.suffix.lower() == ".tsv" else ","
        for separator in sorted(_SEPARATORS, key=lambda s: (-line.count(s), s != preferred)):
            names = [_key(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if set(map(_key, wanted)) <= set(names):
                return number, separator, names
            seen = seen or names
    missing = next((name for name in wanted if _key(name) not in seen), wanted[0])
    raise InputError(f"{path}: there is no column `{missing}`. {suggest(missing, [name[:40] for name in seen])}")


def _delimited_rows(path: Path, text: str, wanted: Sequence[str]) -> tuple[str, list[tuple[int, list[str]]]]:
    """The separator, and each row's line with its `wanted` cells."""
    start, separator, names = _header(path, text, wanted)
    if repeated := [name for name in wanted if names.count(_key(name)) > 1]:
        raise InputError(f"{path}:{start}: two columns are named `{repeated[0]}`. Rename one.")
    body = "\n" * start + "".join(text.split("\n", start)[start:])
    try:
        rows = _split(body, separator, quoted=True)
    except csv.Error as error:
        # Tab-separated text is usually written with no quoting, so that a quote is just a character.
        if separator != "\t":
            raise InputError(f"{path}:{error}. Close the quote, or double one that is part of the text.") from error
        rows = _split(body, separator, quoted=False)
    if separator == "\t" and any("\t" in cell for _, row in rows for cell in row):
        rows = _split(body, separator, quoted=False)
    places = [names.index(_key(name)) for name in wanted]
    for line, row in rows:
        if len(row) <= max(places) or any(cell.strip() for cell in row[len(names) :]):
            raise InputError(
                f"{path}:{line}: this row has {len(row)} fields, and the header has {len(names)}. "
                "Complete or remove it, or quote a text that holds the separator."
            )
    # Files that were joined repeat their header.
    return separator, [(line, [row[i] for i in places]) for line, row in rows if list(map(_key, row)) != names]
