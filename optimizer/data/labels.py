"""Labels from text: the cells of a table's column, and a file of class names."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Literal

from optimizer.core.options import Options
from optimizer.data.records import described_classes, fold_case
from optimizer.data.tables import Table
from optimizer.runtime import Array, InputError, np, suggest
from optimizer.runtime.files import read_text

Classes = Mapping[str, int] | Sequence[str]
Reading = Literal["names", "numbers"]
_NUMERAL = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?")
_FLAGS = {"false": 0, "true": 1}
# Labels that mean "none", and so may stand among names.
_IGNORED = {"-1": -1, "-100": -100}


class LabelColumn(Options):
    """Of a data set whose labels may be a table's column."""

    labels_are: Reading | None = None
    """For a column of labels such as `1` and `2` that are both the classes' names and other classes' numbers."""


def unique_names(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Return each name's number, but for the names that have several."""
    distinct = dict.fromkeys(pairs)
    counts = Counter(name for name, _ in distinct)
    return {name: number for name, number in distinct if counts[name] == 1}


def match_names(names: Iterable[str], classes: Classes) -> dict[str, int]:
    """Return the number of each name that is a class's. Case counts only where classes differ by nothing else."""
    pairs = list(classes.items() if isinstance(classes, Mapping) else ((name, n) for n, name in enumerate(classes)))
    exact = unique_names((unicodedata.normalize("NFC", name).strip(), number) for name, number in pairs)
    folded = unique_names((fold_case(unicodedata.normalize("NFC", name)), number) for name, number in pairs)
    plain = {name: unicodedata.normalize("NFC", name).strip() for name in set(names)}
    found = {name: exact.get(own, folded.get(fold_case(own))) for name, own in plain.items()}
    return {name: number for name, number in found.items() if number is not None}


def _count(classes: Classes) -> int:
    return max(classes.values(), default=-1) + 1 if isinstance(classes, Mapping) else len(classes)


def _numeral(cell: str) -> str | None:
    text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
    return text if _NUMERAL.fullmatch(text) else None


def _whole(cell: str) -> str:
    """Return a whole number plainly, however it was saved, and any other cell as it is."""
    found = re.fullmatch(r"0*(\d{1,18})(\.0*)?", cell.strip())
    return found[1] if found else cell.strip()


def _match_cells(cells: Sequence[str], classes: Classes) -> dict[str, int]:
    plain = {cell: _whole(cell) for cell in set(cells)}
    found = match_names(plain.values(), classes)
    return {cell: found[name] for cell, name in plain.items() if name in found} | match_names(plain, classes)


def parse_labels(table: Table, column: str, classes: Classes, reading: Reading | None = None) -> Array:
    """Return a column's class numbers or scores. All of it holds names, or true and false, or numbers, or lists."""
    cells = table.columns[column]
    if table.separator is None and cells and all(cell.startswith("[") and cell.endswith("]") for cell in cells):
        return _parse_lists(table, column, classes, reading)
    described = described_classes(table.path, column)
    reading = reading or ("numbers" if described else None)
    named = {} if reading == "numbers" else _match_cells(cells, classes)
    others = {line: cell for line, cell in table.cells(column) if cell not in named and cell.strip() not in _IGNORED}
    if named and not others:
        labels = np.array([named[cell] if cell in named else _IGNORED[cell.strip()] for cell in cells])
        return labels if reading else _check_one_reading(table, column, labels, classes)
    if reading != "names" and all(fold_case(cell) in _FLAGS for cell in cells):
        return np.array([_FLAGS[fold_case(cell)] for cell in cells], np.int64)
    if reading != "names" and all(map(_numeral, cells)):
        return _in_classes_order(_parse_numbers(table, column), described, classes, table.path)
    line = next((line for line, cell in others.items() if not _numeral(cell)), None)
    line = line or next(iter(others), table.lines[0])
    text = cells[table.lines.index(line)].strip()[:80]
    if _numeral(text):
        raise InputError(f"{table.path}:{line}: the label `{text}` is a number, in a column of names. Write its name.")
    way_out = suggest(text, classes) if classes else "List the class names with `classes`."
    raise InputError(f"{table.path}:{line}: the label `{text}` is not a number or one known class. {way_out}")


def _check_one_reading(table: Table, column: str, labels: Array, classes: Classes) -> Array:
    """Return the labels of a column of names, unless it would also do as numbers, of other classes."""
    cells, count = list(map(_whole, table.columns[column])), _count(classes)
    if all(cell in _IGNORED or (cell.isdecimal() and int(cell) < count) for cell in cells):
        for line, cell, number in zip(table.lines, cells, labels, strict=True):
            if int(cell) != number:
                raise InputError(
                    f"{table.path}:{line}: the label `{cell}` is the name of class {number}, and the number of "
                    "another. Say which with `labels_are: names` or `labels_are: numbers`."
                )
    return labels


def _parse_numbers(table: Table, column: str) -> Array:
    numerals = [_numeral(cell) or "" for cell in table.columns[column]]
    labels = np.array([float(text.replace(",", ".")) for text in numerals], np.float64)
    if len(huge := np.flatnonzero(np.abs(labels) > 2**53)):
        line, text = table.lines[huge[0]], numerals[huge[0]]
        raise InputError(f"{table.path}:{line}: the label `{text[:80]}` is too large. Correct it.")
    _check_thousands(table, dict(zip(table.lines, numerals, strict=True)))
    _check_total(table, labels)
    return labels.astype(np.int64) if (labels == np.rint(labels)).all() else labels


def _in_classes_order(labels: Array, described: Sequence[str], classes: Classes, path: Path) -> Array:
    """Return class numbers as `classes` has them, where the file at `path` says what its own numbers stand for."""
    numbers = match_names(classes, classes) if described else {}
    # As `neg` stands for `NEGATIVE`.
    starts = (
        (name, n) for name in described for own, n in numbers.items() if fold_case(own).startswith(fold_case(name))
    )
    known = unique_names(starts) | match_names(described, classes)
    if all(known.get(name, number) == number for number, name in enumerate(described)):
        return labels
    if unknown := [name for name in described if name not in known]:
        raise InputError(
            f"{path} numbers its classes otherwise than the model, which has no `{unknown[0]}`. "
            "List the file's names in the model's order, with `classes`."
        )
    moved = {number: known[name] for number, name in enumerate(described)}
    return np.array([moved.get(label, label) for label in labels.tolist()])


def _parse_lists(table: Table, column: str, classes: Classes, reading: Reading | None) -> Array:
    """Return a class for each row that lists one. Where they list more or fewer, a 0 or a 1 for each class."""
    try:
        lists = [list(map(str, json.loads(cell))) for cell in table.columns[column]]
    except ValueError as error:
        raise InputError(f"{table.path}: `{column}` holds texts in brackets. Remove those.") from error
    lengths = np.array(list(map(len, lists)))
    flat = replace(table, lines=np.repeat(table.lines, lengths).tolist(), columns={column: list(chain(*lists))})
    labels = parse_labels(flat, column, classes, reading)
    if (lengths == 1).all():
        return labels
    count, flags = _count(classes), set(map(_whole, flat.columns[column])) <= {"0", "1", "True", "False"}
    if len(set(lengths)) == 1 and (labels.dtype.kind == "f" or not count or (flags and lengths[0] == count)):
        return labels.reshape(len(lists), -1)
    if not np.isin(labels, range(count)).all():
        raise InputError(f"{table.path}: `{column}` lists several classes a row. Name them all, with `classes`.")
    rows = np.zeros((len(lists), count), np.int64)
    rows[np.repeat(np.arange(len(lists)), lengths), labels] = 1
    return rows


def _check_thousands(table: Table, numerals: Mapping[int, str]) -> None:
    """Refuse `1,200` among whole numbers, unless another cell shows that its mark is a decimal one."""
    if all("," in text or "." in text for text in numerals.values()):
        return
    # Semicolons come from the locales that group thousands with points.
    for mark in ",." if table.separator == ";" else ",":
        marked = {line: text for line, text in numerals.items() if mark in text}
        if marked and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text) for text in marked.values()):
            line, text = next(iter(marked.items()))
            raise InputError(
                f"{table.path}:{line}: the label `{text}` can be read in two ways. "
                f"Write {text.replace(mark, '')}, or {text.replace(mark, '.')}0 for the fraction."
            )


def _check_total(table: Table, labels: Array) -> None:
    """Refuse a spreadsheet's last row of totals, which would be read as a sample."""
    if len(labels) < 3 or not np.isclose(labels[-1], labels[:-1].sum()):
        return
    if any(re.fullmatch(r"(grand )?(totals?|sum):?", fold_case(cells[-1])) for cells in table.columns.values()):
        raise InputError(f"{table.path}:{table.lines[-1]}: this row is the total of those above it. Remove it.")


def read_class_names(path: Path) -> list[str]:
    """Return a class name for each line, from label 0. A blank line would shift the later labels, so it is refused."""
    lines = [line.strip() for line in read_text(path).strip().split("\n")]
    if "" in lines:
        raise InputError(f"{path}: a blank line follows `{lines[lines.index('') - 1]}`. Remove it, or name that class.")
    return lines
