"""Works out which of a table's columns hold its texts, its labels and its queries."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from optimizer.data import corpora, tables

Spec = dict[str, Any]
LABELS = ("label", "labels", "class", "target", "y", "score", "relevance", "answers", "ner_tags", "tags", "entities")
_IDS = re.compile(r"(?:^|[_\s-])(?i:id|idx|index)$|[a-z]I[Dd]$|^[qpd]id$")
_QUERIES = "query|question"
_PASSAGES = "passage|context|sentence|document|text|answer|content"
_TEXT_COLUMNS = f"{_QUERIES}|text|sentence|premise|hypothesis|review|tokens|words|source|input|article|prompt"
_TARGETS = "^(target|summary|highlights|translation|output|completion)"


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(pattern, name.lower())]


def text_spec(path: Path) -> Spec:
    if path.suffix.lower() == ".txt" or (path.suffix.lower() not in (".jsonl", ".parquet") and corpora.is_conll(path)):
        return {"text": path}
    names = tables.header(path)
    cells = tables.read(path, names, nested=names).columns
    lengths = {name: sum(map(len, cells[name])) / max(len(cells[name]), 1) for name in names}
    target = next((name for name in _matching(_TARGETS, names) if len(set(cells[name])) > len(cells[name]) / 2), None)
    target = target if target and any(" " in cell.strip() for cell in cells[target]) else None
    label = next((name for name in names if name.lower() in LABELS and name != target), None)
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


def parquet_spec(path: Path) -> Spec:
    schema = tables.read_parquet(path).schema
    label = next((name for name in schema.names if name.lower() in LABELS), None)
    if any("string" in str(field.type) for field in schema if field.name != label and not _IDS.search(field.name)):
        return text_spec(path)
    spec: Spec = {"parquet": path} | ({"label": label} if label else {})
    features = [name for name in schema.names if name != label and not _IDS.search(name)]
    return spec | ({"columns": features} if any(map(_IDS.search, schema.names)) else {})
