"""Texts with a structure: entities, answers or chats in a table of records, and answers in SQuAD's JSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from optimizer.data import records
from optimizer.runtime import InputError
from optimizer.runtime.entities import entity_runs
from optimizer.runtime.files import read_text
from optimizer.runtime.preprocess import chat
from optimizer.runtime.preprocess.text_items import is_chat

MESSAGES = "messages"
# The keys of a span, in each tool's spelling.
_SPAN_KEYS = (("start", "start_offset"), ("end", "end_offset"), ("label", "type", "entity"))


@dataclass(frozen=True)
class AnnotatedText:
    # Its line, or its id.
    place: str
    # A text, a question and its context, or a chat.
    item: str | tuple[str, str] | dict[str, Any]
    # `{"entities": [[start, end, label], ...]}` or `{"answers": [text, ...]}`. None if it has no annotations.
    annotations: dict[str, Any] | None


def join_tagged_words(place: str, words: Sequence[str], tags: Sequence[str] | None) -> AnnotatedText:
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    entities = [[starts[run.first], starts[run.last + 1] - 1, run.label] for run in entity_runs(tags or ())]
    return AnnotatedText(place, " ".join(words), None if tags is None else {"entities": entities})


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
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not SQuAD's JSON, with `data`, `paragraphs`, `context` and `qas` ({error!r}). "
            "Correct it, or if it holds records, name their `column`."
        ) from error


def is_nested(path: Path, columns: Sequence[str], label: str | None) -> bool:
    """Whether its records have words, spans or answers. A list of a text's classes is none of those."""
    if not records.holds_records(path):
        return False
    for _, (text, *others) in records.read_values(path, [*columns, *filter(None, [label])]):
        given = others[-1] if label else None
        if isinstance(text, list) or isinstance(given, dict):
            return True
        if not isinstance(given, list) and (given is not None or label is None):
            return False
        if given:
            # An answer is a part of its context.
            answers = len(columns) == 2 and isinstance(given[0], str) and given[0] in str(others[0])
            return answers or isinstance(given[0], list | dict)
    return label is not None


def _parse_span(given: Any, text: str) -> list[Any]:
    if isinstance(given, dict):
        given = [next(given[key] for key in keys if key in given) for keys in _SPAN_KEYS]
    start, end, label = given
    if not 0 <= start < end <= len(text):
        raise ValueError(f"the span {start} to {end} is outside the text")
    return [start, end, str(label)]


def _parse_record(place: str, texts: Sequence[Any], given: Any, classes: Sequence[str]) -> AnnotatedText:
    if len(texts) == 2:
        return AnnotatedText(place, (texts[0].strip(), texts[1] + ""), None if given is None else _parse_answers(given))
    if isinstance(text := texts[0], str):
        return AnnotatedText(place, text, {"entities": [_parse_span(each, text) for each in given or ()]})
    if not isinstance(text, list) or 2 * sum(" " in word.strip() for word in text) > len(text):
        raise ValueError("it holds a whole column. Write a record for each row, as `orient='records'` does")
    if given is not None and len(given) != len(text):
        raise ValueError(f"it has {len(text)} words and {len(given)} tags")
    if any(isinstance(tag, int) and tag not in range(len(classes)) for tag in given or ()):
        raise ValueError("a tag is a number that `classes` does not name")
    return join_tagged_words(place, text, given and [classes[tag] if isinstance(tag, int) else tag for tag in given])


def read_nested(path: Path, columns: Sequence[str], label: str | None, classes: Sequence[str]) -> list[AnnotatedText]:
    entries, classes = [], (records.described_classes(path, label) if label else ()) or classes
    for number, values in records.read_values(path, [*columns, *filter(None, [label])]):
        try:
            entries.append(_parse_record(str(number), values[: len(columns)], values[-1] if label else None, classes))
        except (ValueError, KeyError, TypeError, AttributeError, StopIteration) as error:
            raise InputError(
                f"{path}:{number}: this is not words with their tags, a text with its spans, or a question and a "
                f"context with their answers ({error}). Correct it, or give one text or number in each column."
            ) from error
    return entries


def chat_column(path: Path, columns: Sequence[str]) -> str | None:
    """Return the column that holds chats, if the first record's does. With none named, that may be `messages`."""
    if len(columns) > 1 or (path.suffix.lower() not in records.SUFFIXES and not path.is_dir()):
        return None
    name = columns[0] if columns else MESSAGES
    with suppress(InputError):
        for _, (value,) in records.read_values(path, [name]):
            return name if isinstance(value, list) and is_chat(value) else None
    return None


def read_chats(path: Path, column: str) -> list[AnnotatedText]:
    found = []
    for number, record in records.read_records(path):
        given = {records.fold_case(key): value for key, value in record.items()}
        item = {MESSAGES: given.get(records.fold_case(column)), "tools": given.get("tools")}
        try:
            chat.messages_of(item)
        except InputError as error:
            raise InputError(f"{path}:{number}: in `{column}`, {error}") from error
        found.append(AnnotatedText(str(number), item, None))
    return found
