"""Works out which of a table's columns hold its texts or files, its labels and its queries."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from optimizer.data import conll, records, tables
from optimizer.data.file_names import FileFinder
from optimizer.runtime import InputError, suggest
from optimizer.runtime.preprocess import image_files

Spec = dict[str, Any]
LABELS = ("label", "labels", "class", "target", "y", "score", "relevance", "answers", "ner_tags", "tags", "entities")
_CLASS_COLUMNS = ("category", "class_id", "class_name", "category_id", "label_id", "label_name", "sentiment", "emotion")
# What a table may say of an image besides its label.
_IMAGE_FACTS = re.compile(
    r"(?i)(width|height|size|depth|channels|split|fold|url|path|date|licen[sc]e|caption)$|^([wh]|[xy](_?min|_?max|\d)?)$"
)
_IDS = re.compile(r"(?:^|[_\s-])(?i:id|idx)$|^(?i:(row_)?index)$|[a-z]I[Dd]$|^[qpd]id$")
_PROBED_ROWS = 50
_QUERIES = "query|question"
_PASSAGES = "passage|context|sentence|document|text|answer|content"
_TEXT_COLUMNS = f"{_QUERIES}|text|sentence|premise|hypothesis|review|tokens|words|source|input|article|prompt"
_TARGETS = "^(target|summary|highlights|translation|output|completion)"


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(pattern, name.lower())]


def _ask_for_label(path: Path, choices: Sequence[str]) -> InputError:
    return InputError(f"{path}: the labels may be in `{'` or in `'.join(choices)}`. Name their column with --label.")


def label_column(path: Path, names: Sequence[str], given: str | None) -> str | None:
    """Return the column that the user names, or else the one that is named like labels."""
    if given and given not in names:
        raise InputError(f"--label: {path} has no column `{given}`. {suggest(given, names)}")
    usual = [name for name in names if name.lower() in (*LABELS, *_CLASS_COLUMNS)]
    found = [given] if given else [name for name in usual if name.lower() in ("label", "labels")] or usual
    if len(found) > 1:
        raise _ask_for_label(path, found)
    return next(iter(found), None)


def image_table_spec(path: Path, folder: Path, given: str | None) -> Spec:
    """Return the options that name a table of the folder's labels. They are empty if it has none."""
    names, finder = tables.header(path), FileFinder(folder, image_files.EXTENSIONS)
    cells = tables.read(path, names, nested=names).columns if len(names) > 1 else {}
    # A column of numbers may match by chance, where the files are named by numbers.
    listed = {name: len({*chain(*map(finder.matches, own[:_PROBED_ROWS]))}) for name, own in cells.items()}
    if not any(listed.values()):
        return {}
    column = max(listed, key=lambda name: (listed[name], "." in cells[name][0]))
    if finder.matches(column):
        raise InputError(f"{path} has no header. Add a first line such as `file,label`.")
    others = [name for name in names if name != column]
    facts = [name for name in others if _IMAGE_FACTS.search(name) and name != given and len(others) > 1]
    if (label := label_column(path, [name for name in others if name not in facts], given)) is None:
        choices = [name for name in others if not _IMAGE_FACTS.search(name) and not _IDS.search(name)]
        if len(choices) > 1:
            raise _ask_for_label(path, choices)
        label = next(iter(choices), None)
    return {"labels": path, "column": column, "label": label} if label else {}


def text_spec(path: Path, given: str | None) -> Spec:
    if path.suffix.lower() == ".txt" or (path.suffix.lower() not in records.SUFFIXES and conll.is_conll(path)):
        return {"text": path} | ({"label": given} if given else {})
    names = tables.header(path)
    cells = tables.read(path, names, nested=names).columns
    lengths = {name: sum(map(len, cells[name])) / max(len(cells[name]), 1) for name in names}
    target = next((name for name in _matching(_TARGETS, names) if len(set(cells[name])) > len(cells[name]) / 2), None)
    target = target if target and any(" " in cell.strip() for cell in cells[target]) else None
    label = label_column(path, [name for name in names if name != target or name == given], given)
    texts = [name for name in names if name not in (label, target) and not _IDS.search(name)] or names
    queries = _matching(_QUERIES, texts)
    spec: Spec = {"text": path}
    if len(queries) == 1 and (passages := [name for name in _matching(_PASSAGES, texts) if name not in queries]):
        spec["column"] = [queries[0], max(passages, key=lambda name: lengths[name])]
        ids = [name for name in _matching(f"{_QUERIES}|qid", names) if _IDS.search(name)]
        spec |= {"group": ids[0]} if ids and len(set(cells[ids[0]])) < len(cells[ids[0]]) else {}
    else:
        likely = _matching(_TEXT_COLUMNS, texts) or [max(texts, key=lambda name: lengths[name])]
        # A column of few values says where a text is from, whatever its name.
        variety = {name: len(set(cells[name])) for name in likely}
        likely = [name for name in likely if 10 * variety[name] >= max(variety.values())]
        spec["column"] = likely[0] if len(likely) == 1 or likely[0].lower() in ("tokens", "words") else likely[:2]
    return spec | ({"label": label} if label else {"target": target} if target else {})


def parquet_spec(path: Path, given: str | None) -> Spec:
    schema = records.read_parquet(path).schema
    label = label_column(path, schema.names, given)
    if any("string" in str(field.type) for field in schema if field.name != label and not _IDS.search(field.name)):
        return text_spec(path, given)
    spec: Spec = {"parquet": path} | ({"label": label} if label else {})
    features = [name for name in schema.names if name != label and not _IDS.search(name)]
    return spec | ({"columns": features} if any(map(_IDS.search, schema.names)) else {})
