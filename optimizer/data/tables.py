"""Tables as people save them: CSV with any usual separator, TSV, records of JSON or Parquet, or one value a line."""

import csv
import io
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from optimizer.data import records
from optimizer.data.records import fold_case
from optimizer.runtime import InputError, suggest
from optimizer.runtime.files import has_surrogate, numbered_lines, read_text

_METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_SEPARATORS = "\t,;|"
# Titles and notes above the header are passed over, up to this many rows.
_HEADER_WITHIN = 20
# The file is in memory already, so the csv module's limit of 131,072 characters a cell would protect nothing.
_LARGEST_CELL = 2**31 - 1
# The cells of each row, by the line on which it starts.
Rows = dict[int, list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    # The line on which each row starts.
    lines: list[int]
    columns: dict[str, list[str]]
    separator: str | None = None

    def cells(self, column: str) -> Iterator[tuple[int, str]]:
        """Yield each row's line and its cell in this column."""
        return zip(self.lines, self.columns[column], strict=True)

    def groups(self, column: str | None) -> list[str] | None:
        return [cell.strip() for cell in self.columns[column]] if column else None


def find_metadata(folder: Path) -> Path | None:
    """Return the table that lists a folder's files, if it holds one."""
    return min((path for path in folder.glob("*") if path.name.lower() in _METADATA_FILES), default=None)


def read(path: Path, wanted: Sequence[str], *optional: str | None, nested: Sequence[str | None] = ()) -> Table:
    """Return the `wanted` columns and each `optional` one that is named, in any case. `nested` ones may hold JSON."""
    names, separator = [*wanted, *filter(None, optional)], None
    if records.holds_records(path):
        rows = _record_rows(path, names, nested)
    else:
        separator, rows = _delimited_rows(path, read_text(path), names)
    return Table(path, list(rows), {name: [row[i] for row in rows.values()] for i, name in enumerate(names)}, separator)


def header(path: Path) -> list[str]:
    """Return the column names: the first row with several cells, or in a table of one column, the first row."""
    try:
        if records.holds_records(path):
            return list(next(records.read_records(path))[1])
        _, top = next(_split_top_lines(read_text(path)))
        rows = [list(filter(None, cells)) for cells in top.values()]
        return next((row for row in rows if len(row) > 1 and len(rows[-1]) > 1), rows[0])
    except (StopIteration, IndexError, csv.Error) as error:
        raise InputError(f"{path} is empty, or is not a table with a header.") from error


def read_lines(path: Path, column: str) -> Table:
    lines = dict(numbered_lines(read_text(path)))
    return Table(path, list(lines), {column: list(lines.values())})


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    # pandas writes a missing value as NaN.
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def _record_rows(path: Path, wanted: Sequence[str], nested: Sequence[str | None]) -> Rows:
    rows: Rows = {}
    for number, values in records.read_values(path, wanted):
        rows[number] = []
        for name, value in zip(wanted, values, strict=True):
            place, several = f"{path}:{number}: `{name}`", isinstance(value, list | dict)
            if several and name not in nested:
                raise InputError(f"{place} holds several values. Give one text or number.")
            cell = json.dumps(value, default=str) if several else _as_text(value)
            if has_surrogate(cell):
                raise InputError(f"{place} holds half of a surrogate pair, which is no character. Mend or remove it.")
            rows[number].append(cell)
    return rows


def _split_top_lines(text: str) -> Iterator[tuple[str, Rows]]:
    """Yield each separator with the first lines as it splits them: a tab if there is one, then the commonest."""
    csv.field_size_limit(_LARGEST_CELL)
    top = dict(islice(numbered_lines(text), _HEADER_WITHIN))
    counts = {separator: sum(separator in line for line in top.values()) for separator in _SEPARATORS}
    for separator in sorted(counts, key=lambda s: (s == "\t" and counts[s] > 0, counts[s]), reverse=True):
        rows = (next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in top.values())
        yield separator, {number: [cell.strip() for cell in row] for number, row in zip(top, rows, strict=True)}


def _find_header(path: Path, text: str, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the line, the separator and the names of the first row that names all the `wanted` columns."""
    first: list[str] = []
    for separator, rows in _split_top_lines(text):
        for line, cells in rows.items():
            names = list(map(fold_case, cells))
            if set(map(fold_case, wanted)) <= set(names):
                # A header of one name shows no separator, so the file's suffix decides.
                by_suffix = "\t" if path.suffix.lower() == ".tsv" else ","
                return line, separator if len(names) > 1 else by_suffix, names
            if line == min(rows):
                first = max(first, names, key=len)
    missing = next((name for name in wanted if fold_case(name) not in first), wanted[0])
    raise InputError(f"{path}: there is no column `{missing}`. {suggest(missing, [name[:40] for name in first])}")


def _split_rows(path: Path, text: str, separator: str, *, quoted: bool = True) -> Rows:
    """Return the rows that are not blank. In tab-separated text, quotes that fail or join rows are just characters."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=quoted)
    rows, line = {}, 1
    try:
        for row in reader:
            if any(cell.strip() for cell in row):
                rows[line] = row
            line = reader.line_num + 1
    except csv.Error as error:
        if separator == "\t" and quoted:
            return _split_rows(path, text, separator, quoted=False)
        raise InputError(f"{path}:{line}: {error}. Close the quote, or double one that is part of the text.") from error
    # In one column, only a doubled quote shows that a program wrote them.
    stray = '""' not in text
    joined = ("\t" in cell or ("\n" in cell and len(row) == 1 and stray) for row in rows.values() for cell in row)
    if separator == "\t" and any(joined):
        return _split_rows(path, text, separator, quoted=False)
    return rows


def _delimited_rows(path: Path, text: str, wanted: Sequence[str]) -> tuple[str, Rows]:
    """Return the separator, and the `wanted` cells of each row."""
    start, separator, names = _find_header(path, text, wanted)
    if repeated := [name for name in wanted if names.count(fold_case(name)) > 1]:
        raise InputError(f"{path}:{start}: two columns are named `{repeated[0]}`. Rename one.")
    rows = _split_rows(path, "\n" * start + "".join(text.split("\n", start)[start:]), separator)
    places = [names.index(fold_case(name)) for name in wanted]
    for line, row in rows.items():
        if len(row) <= max(places) or any(cell.strip() for cell in row[len(names) :]):
            raise InputError(
                f"{path}:{line}: this row has {len(row)} fields, and the header has {len(names)}. "
                "Complete or remove it, or quote a text that holds the separator."
            )
    # Files that were joined repeat their header.
    return separator, {n: [row[i] for i in places] for n, row in rows.items() if list(map(fold_case, row)) != names}
