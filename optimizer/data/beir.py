"""Queries, documents and their judgements, in BEIR's layout. A document is read only when it is needed."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

from pydantic import PrivateAttr, model_validator

from optimizer.core.options import InputPath
from optimizer.data import sampling
from optimizer.data.preprocessing import TextOptions
from optimizer.data.raw import Listing, RawDataSet
from optimizer.runtime import InputError, Signature, Tensor, np
from optimizer.runtime.files import numbered_lines, read_text
from optimizer.runtime.metrics.retrieval import DOCUMENT, PROMPTS, QUERY, ROLE
from optimizer.runtime.preprocess import Batch
from optimizer.runtime.preprocess.text import TextPreprocessor

CORPUS, QUERIES, JUDGEMENTS = "corpus.jsonl", "queries.jsonl", "qrels"
# Under a `limit`, one sample in so many is a query.
_SAMPLES_A_QUERY = 8


class _Record(NamedTuple):
    """Where a line of a JSON Lines file is."""

    id: str
    line: int
    start: int
    size: int


def _parse(content: bytes, place: str) -> tuple[str, str]:
    """Return a record's id, and its text after its title."""
    try:
        record = json.loads(content)
        parts = record.get("title") or "", record["text"] or ""
        return str(record["_id"]), " ".join(parts).strip()
    except UnicodeDecodeError as error:
        raise InputError(f"{place}: this is not UTF-8 text. Save the file as UTF-8.") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f'{place}: this is no record like {{"_id": "1", "text": "..."}} ({error!r}). Correct it, in UTF-8.'
        ) from error


def _index(path: Path) -> list[_Record]:
    found: dict[str, _Record] = {}
    start = 0
    with path.open("rb") as file:
        for line, content in enumerate(file, 1):
            if content.strip():
                name = _parse(content, f"{path}:{line}")[0]
                if (first := found.setdefault(name, _Record(name, line, start, len(content)))).line != line:
                    raise InputError(f"{path}:{line}: the id `{name}` is on line {first.line} too. Remove one.")
            start += len(content)
    if not found:
        raise InputError(f"{path} is empty. Give it a record on each line.")
    return list(found.values())


@dataclass(frozen=True)
class _Texts:
    path: Path
    records: Sequence[_Record]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, rows: slice) -> list[str]:
        texts = []
        with self.path.open("rb") as file:
            for record in self.records[rows]:
                file.seek(record.start)
                texts.append(_parse(file.read(record.size), f"{self.path}:{record.line}")[1])
        return texts


def _read_judgements(path: Path, queries: set[str]) -> dict[str, list[str]]:
    """Return the documents that are relevant to each query that has any."""
    found = defaultdict(list)
    for place, (line, text) in enumerate(numbered_lines(read_text(path))):
        # TREC's own form has a column of zeros second.
        cells = [cell.strip() for cell in (text.split("\t") if "\t" in text else text.split())]
        try:
            (query, *_, document, _), score = cells, float(cells[-1])
        except ValueError as error:
            if place:
                raise InputError(
                    f"{path}:{line}: this is not a query's id, a document's and a score. Correct it."
                ) from error
            continue
        if query not in queries:
            raise InputError(f"{path}:{line}: {QUERIES} has no query `{query}`. Correct or remove that line.")
        if score > 0:
            found[query].append(document)
    if not found:
        raise InputError(f"{path} finds no document relevant. Give it a score above 0, or remove it.")
    return found


class Beir(RawDataSet):
    beir: InputPath
    """A folder with `corpus.jsonl`, `queries.jsonl` and perhaps `qrels/`. `part` divides its queries, and `limit`
    keeps some of those with their relevant documents and others."""
    split: str | None = None
    """The judgements in `qrels/`, whose queries are the ones to use. The default is `test`, if there are any."""

    preprocessing: TextOptions

    adapts: ClassVar[bool] = True
    _prompts: Mapping[str, str] = PrivateAttr({})

    @model_validator(mode="after")
    def _check_files(self) -> Self:
        if missing := [path for path in self.files_read(self.beir) if not path.is_file()]:
            raise ValueError(f"{missing[0]} does not exist. Name a folder in BEIR's layout, or another `split`.")
        return self

    @property
    def _judgements(self) -> Path | None:
        folder = self.beir / JUDGEMENTS
        return folder / f"{self.split or 'test'}.tsv" if self.split or any(folder.glob("*.tsv")) else None

    def files_read(self, folder: Path) -> list[Path]:
        return [folder / CORPUS, folder / QUERIES, *filter(None, [self._judgements])]

    @property
    def annotated(self) -> bool:
        return True

    def annotation_keys(self) -> set[str]:
        return {ROLE}

    def outline(self) -> list[dict[str, Any]]:
        return [Tensor(name, "int64", ("batch", "sequence")).to_json() for name in ("input_ids", "attention_mask")]

    def with_prompts(self, prompts: Mapping[str, str]) -> Self:
        copy = self.model_copy()
        copy._prompts = prompts
        return copy

    def _choose(self) -> tuple[list[_Record], list[_Record], Mapping[str, list[str]]]:
        """Return the queries and the documents to use, and what is relevant to each query."""
        queries, documents = _index(self.beir / QUERIES), _index(self.beir / CORPUS)
        relevant: Mapping[str, list[str]] = {}
        if self._judgements:
            relevant = _read_judgements(self._judgements, {query.id for query in queries})
            queries = [query for query in queries if query.id in relevant]
            if {name for names in relevant.values() for name in names}.isdisjoint(each.id for each in documents):
                raise InputError(f"{self._judgements} names no document of {CORPUS}. Its second column is their `_id`.")
        most = self.limit and max(self.limit // _SAMPLES_A_QUERY, 1)
        whole = not self.limit or self.limit >= len(queries) + len(documents)
        rows = sampling.choose_rows(len(queries), self.part, None if whole else most, self.seed, None, None, None)
        queries = [queries[row] for row in rows]
        if self.limit and not whole:
            wanted = {name for query in queries for name in relevant.get(query.id, ())}
            shuffled = (documents[row] for row in np.random.default_rng(self.seed).permutation(len(documents)))
            documents = sorted(shuffled, key=lambda each: each.id not in wanted)[: max(self.limit - len(queries), 1)]
            kept = {each.id for each in documents}
            relevant = {query: [name for name in names if name in kept] for query, names in relevant.items()}
        return queries, documents, relevant

    def some_items(self, count: int) -> list[Any]:
        """Return documents, which are most of an embedder's work."""
        with self._prefix_errors():
            return _Texts(self.beir / CORPUS, self._choose()[1])[:count]

    def _read_role(
        self, role: str, texts: _Texts, relevant: Mapping[str, list[str]], inputs: Signature
    ) -> Iterator[Batch]:
        records, preprocessor = texts.records, cast("TextPreprocessor", self.build_preprocessor())
        prompt = next((self._prompts[name] for name in PROMPTS[role] if name in self._prompts), preprocessor.prefix)

        def annotations(row: int) -> dict[str, Any]:
            return {ROLE: role, "id": records[row].id, "relevant": relevant.get(records[row].id, [])}

        title = self.title(texts.path)
        listing = Listing((), [f"{title}:{each.line}" for each in records], annotations=annotations)
        return self._read_rows(preprocessor.with_prefix(prompt), listing, np.arange(len(records)), texts, inputs)

    def read(self, inputs: Signature) -> Iterator[Batch]:
        """Yield the queries, and then the documents from the shortest, so that little is padding."""
        with self._prefix_errors():
            queries, documents, relevant = self._choose()
        yield from self._read_role(QUERY, _Texts(self.beir / QUERIES, queries), relevant, inputs)
        documents.sort(key=lambda each: each.size)
        yield from self._read_role(DOCUMENT, _Texts(self.beir / CORPUS, documents), {}, inputs)
