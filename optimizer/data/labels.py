"""Labels from text: the cells of a table's column, and a file of class names."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from optimizer.data.tables import Table, fold_case
from optimizer.runtime import Array, InputError, np, suggest
from optimizer.runtime.files import read_text


def parse_labels(table: Table, column: str, classes: Mapping[str, int] | Sequence[str]) -> Array:
    """Return a column's class numbers or scores, with a decimal point or comma. A name is looked up in `classes`."""
    numbered = classes if isinstance(classes, Mapping) else {name: number for number, name in enumerate(classes)}
    numbers = {fold_case(name): number for name, number in numbered.items()}
    values: list[float] = []
    numerals = {}
    for line, cell in table.cells(column):
        text = unicodedata.normalize("NFKC", cell).strip().replace("\N{MINUS SIGN}", "-")
        if fold_case(cell) in numbers:
            values.append(numbers[fold_case(cell)])
        elif re.fullmatch(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", text):
            numerals[line] = text
            values.append(float(text.replace(",", ".")))
            if abs(values[-1]) > 2**53:
                raise InputError(f"{table.path}:{line}: the label `{text[:80]}` is too large. Correct it.")
        else:
            text = cell.strip()[:80]
            way_out = suggest(text, classes) if classes else "List the class names with `classes`."
            raise InputError(f"{table.path}:{line}: the label `{text}` is not a number or a known class. {way_out}")
    _check_thousands(table, numerals)
    labels = np.array(values, np.float64)
    _check_total(table, labels)
    return labels.astype(np.int64) if (labels == np.rint(labels)).all() else labels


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
