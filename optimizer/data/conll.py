"""Words and their tags in CoNLL's columns. What each column holds is decided once, for the whole file."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from optimizer.data.corpora import AnnotatedText, join_tagged_words
from optimizer.runtime import InputError, suggest
from optimizer.runtime.entities import TAG
from optimizer.runtime.files import read_text

SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_SNIFFED_LINES = 200
_WORD_COLUMNS = ("word", "words", "token", "tokens", "form", "text")
_TAG_COLUMNS = ("tag", "tags", "label", "ner", "entity")
_BARE_TAG = re.compile(r"[^\W\d][\w./-]*")
# Each line's number and cells. The cells are empty between sentences.
Rows = list[tuple[int, list[str]]]


def _split_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("# global.columns =")
        cells = [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()
        tagged = any(map(TAG.fullmatch, cells[1:])) or (len(cells) > 1 and cells[0] != "#" and cells[-1].isupper())
        if tagged or not line.startswith("#"):
            yield number, [] if line.startswith("-DOCSTART-") else cells


def _header_and_rows(text: str) -> tuple[list[str], Rows]:
    rows = list(_split_lines(text))
    line, first = next(((line, cells) for line, cells in rows if cells), (0, []))
    names = [cell.casefold() for cell in first]
    others = [row for row in rows if row[0] != line]
    tagged = any(map(TAG.fullmatch, first)) or any(cells[-1:] == first[-1:] for _, cells in others)
    named = len(names) > 1 and not set(names).isdisjoint(_WORD_COLUMNS + _TAG_COLUMNS)
    return (names, others) if named and not tagged else ([], rows)


def _cell(cells: Sequence[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _tag_columns(rows: Sequence[list[str]]) -> list[int]:
    """Return the columns that are mostly tags. Among tags with no `B-` or `I-`, the `O`s show it."""
    columns = range(1, max(map(len, rows), default=0))
    return [at for at in columns if 3 * sum(bool(TAG.fullmatch(_cell(row, at))) for row in rows) > len(rows)]


def is_conll(path: Path, columns: Sequence[str] = ()) -> bool:
    """Whether it has a word on each line. Where the recipe names `columns`, an ordinary table is likelier."""
    if path.suffix.lower() in SUFFIXES:
        return True
    header, lines = _header_and_rows("\n".join(read_text(path).split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES]).strip())
    rows = [cells for _, cells in lines if cells]
    # A table has a header, and no blank line between sentences.
    if (columns and not header) or (header and len(rows) == len(lines)):
        return False
    words = 4 * sum(" " in row[0] or len(row) > 11 for row in rows) < len(rows)
    return words and any(_cell(row, at) == "O" for at in _tag_columns(rows) for row in rows)


def _entity_column(path: Path, rows: Sequence[list[str]]) -> int:
    """Return the column of the outermost entities. CoNLL-2003 has one of chunks, and GermEval one of nested ones."""
    found = _tag_columns(rows) or sorted({at for row in rows for at in range(1, len(row)) if row[at] == "O"}) or [1]
    found = [at for at in found if not any(_cell(row, at)[1:] == "-NP" for row in rows)] or found
    tagged = {at: {n for n, row in enumerate(rows) if _cell(row, at) != "O"} for at in found}
    outer = [at for at in found if not any(tagged[at] < other for other in tagged.values())]
    if len({tuple(_cell(row, at) for row in rows) for at in outer}) > 1:
        raise InputError(
            f"{path}: columns {' and '.join(str(at + 1) for at in outer)} all hold tags. "
            f"Name the one of the model's entities, as in `label: {outer[0] + 1}`."
        )
    return outer[0]


def _named_column(path: Path, name: str, header: Sequence[str]) -> int:
    if name.casefold() in header:
        return header.index(name.casefold())
    if not name.isdecimal() or not int(name):
        raise InputError(
            f"{path} has no column `{name}`. Give its number, from 1, or its name. {suggest(name, header)}"
        )
    return int(name) - 1


def _check_tags(path: Path, rows: Rows, column: int) -> None:
    tags = [_cell(cells, column) for _, cells in rows]
    bare = "O" in tags and not any(tag != "O" and TAG.fullmatch(tag) for tag in tags)
    for (line, cells), tag in zip(rows, tags, strict=True):
        # Nothing but its place tells a bare tag from a word.
        if not (TAG.fullmatch(tag) or (bare and _BARE_TAG.fullmatch(tag) and len(cells) == len(rows[0][1]))):
            raise InputError(
                f"{path}:{line}: this line has no tag such as `O` or `B-PER` after its word. "
                "Give each word a line, with a blank line between sentences."
            )


def read_conll(path: Path, words: str | None = None, tags: str | None = None) -> list[AnnotatedText]:
    """Return its sentences. `words` and `tags` name those columns, by the header or by their numbers."""
    header, rows = _header_and_rows(read_text(path))
    filled = [cells for _, cells in rows if cells]
    column = _named_column(path, tags, header) if tags else _entity_column(path, filled)
    _check_tags(path, [row for row in rows if row[1]], column)
    if named := words or next((name for name in header if name in _WORD_COLUMNS), None):
        word = _named_column(path, named, header)
    else:
        # Some files number each sentence's words in a first column.
        word = int(column > 1 and all(row[0].isdecimal() for row in filled))
    sentences = (list(group) for has_cells, group in groupby(rows, lambda row: bool(row[1])) if has_cells)
    split = ((str(lines[0][0]), [row for _, row in lines]) for lines in sentences)
    return [join_tagged_words(at, [_cell(r, word) for r in own], [r[column] for r in own]) for at, own in split]
