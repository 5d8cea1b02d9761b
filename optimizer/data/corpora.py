"""Texts with annotations: entities in CoNLL columns or JSON Lines, and answers in SQuAD's JSON or JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from optimizer.data.tables import fold_case, json_records
from optimizer.runtime import InputError, suggest
from optimizer.runtime.entities import TAG, entity_runs
from optimizer.runtime.files import read_text

CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_SNIFFED_LINES = 200


@dataclass(frozen=True)
class AnnotatedText:
    # Its line, or its id.
    place: str
    # A text, or a question and its context.
    item: str | tuple[str, str]
    # `{"entities": [[start, end, label], ...]}` or `{"answers": [text, ...]}`. None if it has no annotations.
    annotations: dict[str, Any] | None


def _join_tagged_words(place: str, words: Sequence[str], tags: Sequence[str] | None) -> AnnotatedText:
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    entities = [[starts[run.first], starts[run.last + 1] - 1, run.label] for run in entity_runs(tags or ())]
    return AnnotatedText(place, " ".join(words), None if tags is None else {"entities": entities})


def _conll_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and cells. The cells are empty between sentences."""
    for number, line in enumerate(text.split("\n"), 1):
        cells = [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()
        comment = line.startswith("#") and not any(map(TAG.fullmatch, cells[1:]))
        if not comment:
            yield number, [] if line.startswith("-DOCSTART-") else cells


def _find_tag_column(rows: Sequence[list[str]]) -> int | None:
    """Return the last column that holds only tags. CoNLL-2003 has the chunks' tags before the entities'."""
    columns = range(1, min(map(len, rows), default=0))
    return max((column for column in columns if all(TAG.fullmatch(row[column]) for row in rows)), default=None)


def is_conll(path: Path) -> bool:
    if path.suffix.lower() in CONLL_SUFFIXES:
        return True
    top = "\n".join(read_text(path).split("\n", _SNIFFED_LINES)[:_SNIFFED_LINES])
    rows = [cells for _, cells in _conll_rows(top) if cells]
    return 2 * sum(any(map(TAG.fullmatch, row[1:])) and len(row) < 12 for row in rows) > len(rows)


def read_conll(path: Path) -> list[AnnotatedText]:
    rows = list(_conll_rows(read_text(path)))
    filled = [cells for _, cells in rows if cells]
    column = _find_tag_column(filled)
    usual = _find_tag_column(filled[:1])
    if filled and (column is None or (usual is not None and column < usual)):
        line = next(n for n, row in rows if row and not TAG.fullmatch("".join(row[usual or 1 :][:1])))
        raise InputError(
            f"{path}:{line}: this line has no tag such as `O` or `B-PER` after its word. "
            "Give each word a line, with a blank line between sentences."
        )
    # Some files number each sentence's words in a first column.
    word = int(column is not None and column > 1 and all(row[0].isdecimal() for row in filled))
    sentences = (list(group) for has_cells, group in groupby(rows, lambda row: bool(row[1])) if has_cells)
    split = ((str(lines[0][0]), [row for _, row in lines]) for lines in sentences)
    return [_join_tagged_words(at, [r[word] for r in rows], [r[column or 0] for r in rows]) for at, rows in split]


def _parse_answers(given: Any) -> dict[str, Any]:
    """Return the distinct answers, from SQuAD's list of records or from Hugging Face's record of lists."""
    texts = given["text"] if isinstance(given, dict) else given
    texts = [texts] if isinstance(texts, str) else texts
    return {"answers": list(dict.fromkeys(each if isinstance(each, str) else each["text"] for each in texts))}


def read_squad(path: Path) -> list[AnnotatedText]:
    try:
        paragraphs = (part for article in json.loads(read_text(path))["data"] for part in article["paragraphs"])
        asked = [(each, paragraph["context"]) for paragraph in paragraphs for each in paragraph["qas"]]
        return [
            AnnotatedText(
                str(each.get("id", number)),
                (each["question"].strip(), context + ""),
                _parse_answers(each["answers"]) if "answers" in each else None,
            )
            for number, (each, context) in enumerate(asked, 1)
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not SQuAD's JSON, with `data`, `paragraphs`, `context` and `qas` ({error!r}). "
            "Correct it, or write one object on each line and name its `column`s."
        ) from error


def is_nested(path: Path, columns: Iterable[str]) -> bool:
    """Whether it is JSON Lines whose first record has words, tags, spans or answers in one of these columns."""
    if path.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        return False
    _, first = next(json_records(path), (0, {}))
    return any(isinstance(first.get(fold_case(name)), list | dict) for name in columns)


def _parse_span(given: Any, text: str) -> list[Any]:
    if isinstance(given, dict):
        given = given["start"], given["end"], next(given[key] for key in ("label", "type", "entity") if key in given)
    start, end, label = given
    if not 0 <= start < end <= len(text):
        raise ValueError(f"the span {start} to {end} is outside the text")
    return [start, end, str(label)]


def _parse_record(place: str, texts: Sequence[Any], given: Any, classes: Sequence[str]) -> AnnotatedText:
    if len(texts) == 2:
        return AnnotatedText(place, (texts[0].strip(), texts[1] + ""), None if given is None else _parse_answers(given))
    if isinstance(text := texts[0], str):
        return AnnotatedText(place, text, {"entities": [_parse_span(each, text) for each in given]})
    if given is not None and len(given) != len(text):
        raise ValueError(f"it has {len(text)} words and {len(given)} tags")
    if any(isinstance(tag, int) and tag not in range(len(classes)) for tag in given or ()):
        raise ValueError("a tag is a number that `classes` does not name")
    return _join_tagged_words(place, text, given and [classes[tag] if isinstance(tag, int) else tag for tag in given])


def read_nested(path: Path, columns: Sequence[str], label: str | None, classes: Sequence[str]) -> list[AnnotatedText]:
    entries = []
    for number, record in json_records(path):
        if missing := [name for name in filter(None, (*columns, label)) if fold_case(name) not in record]:
            raise InputError(f"{path}:{number}: there is no `{missing[0]}`. {suggest(missing[0], record)}")
        texts = [record[fold_case(name)] for name in columns]
        try:
            entries.append(_parse_record(str(number), texts, label and record[fold_case(label)], classes))
        except (ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
            raise InputError(
                f"{path}:{number}: this is not words with their tags, a text with its spans, or a question and a "
                f"context with their answers ({error}). Correct it, or give one text or number in each column."
            ) from error
    return entries
