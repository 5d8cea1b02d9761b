"""Sentences or sentence pairs from a table or an annotated corpus, through the model's tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from optimizer.data import corpora, tables
from optimizer.data.base import GROUPS, NAMES, TRUTH, DataSet
from optimizer.data.corpora import Entry
from optimizer.data.preparation import ITEMS, Batch
from optimizer.data.tokenizing import Tokenizing
from optimizer.errors import InputError
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase, InputPath, Names
from optimizer.system.lazy import np
from optimizer.tensors import generation
from optimizer.tensors.arrays import Array
from optimizer.tensors.signature import Signature, Tensor

_LINE = "text"


@dataclass(frozen=True)
class _Listing:
    entries: list[Entry]
    labels: Array | None = None
    groups: list[str] | None = None


class Text(DataSet, Tokenizing):
    text: InputPath
    """A CSV, TSV, Parquet or JSON Lines file. Without `column`: plain lines, CoNLL columns, or SQuAD's JSON."""
    column: Names = Field((), max_length=2)
    """The column that holds the text or its words, or two for sentence pairs."""
    pairs: Annotated[Literal["joined", "separate"], AnyCase] = "joined"
    """`joined` makes one input of a pair. `separate` makes two samples, as `spearman` needs of an embedding model."""
    label: str | None = None
    """The column that holds the labels: class numbers, class names or scores. In JSON Lines, also a list of tags, of
    spans or of answers."""
    target: str | None = None
    """The column that holds the text that a model should generate."""
    classes: Names = ()
    """The class names, from label 0. The default is those in the model's config."""
    group: str | None = None
    """The column that `slices: group` divides the samples by. For reranking, the query's id."""

    raw: ClassVar[bool] = True
    adapts: ClassVar[bool] = True

    @model_validator(mode="after")
    def _consistent(self) -> Text:
        table = self.text.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet")
        if not self.column and (self.label or self.group or self.target or (table and self._form != "conll")):
            raise ValueError("name the column that holds the text, with `column`.")
        if self.pairs == "separate" and len(self.column) != 2:
            raise ValueError("`pairs: separate` needs two columns.")
        if self.label and self.target:
            raise ValueError("give only one of `label` and `target`.")
        return self

    @property
    def _form(self) -> Literal["table", "nested", "squad", "conll", "lines"]:
        try:
            if self.column:
                return "nested" if corpora.is_nested(self.text, [*self.column, self.label or ""]) else "table"
            if self.text.suffix.lower() == ".json":
                return "squad"
            return "conll" if corpora.is_conll(self.text) else "lines"
        except InputError:
            # Reading it reports the fault.
            return "table" if self.column else "lines"

    @property
    def labelled(self) -> bool:
        return self.label is not None and self._form == "table"

    @property
    def annotated(self) -> bool:
        return bool(self.target or (self.label and self._form == "nested") or self._form in ("squad", "conll"))

    @property
    def paired(self) -> bool:
        return (len(self.column) == 2 and self.pairs == "joined") or self._form == "squad"

    def warnings(self) -> list[str]:
        if self.classes and not self.label:
            return ["`classes` labels nothing. Name the column of labels with `label`"]
        return []

    def completed(self, model: Companions) -> Self:
        # Data sets number their tags otherwise than models do, so those are never guessed.
        classes = self.classes or (model.classes() if self.labelled else ())
        return super().completed(model).model_copy(update={"classes": classes})

    def class_names(self) -> list[str]:
        return list(self.classes)

    def outline(self) -> list[dict[str, Any]]:
        return [Tensor(name, "int64", ("batch", "sequence")).to_json() for name in ("input_ids", "attention_mask")]

    def _by_table(self) -> _Listing:
        groups = [self.group] if self.group else []
        wanted = [*self.column, *filter(None, [self.label, self.target]), *groups]
        table = tables.read(self.text, wanted, nested=groups) if self.column else tables.read_lines(self.text, _LINE)
        texts = [table.columns[name] for name in self.column or [_LINE]]
        entries = []
        for row, (line, *cells) in enumerate(zip(table.lines, *texts, strict=True)):
            if not "".join(cells).strip():
                raise self.error(f"{self.text}:{line}: this row has no text. Remove it, as well as any row of totals.")
            truth = {"text": table.columns[self.target][row]} if self.target else None
            entries.append(Entry(str(line), cells[0] if len(cells) == 1 else (cells[0], cells[1]), truth))
        labels = table.labels(self.label, {name: n for n, name in enumerate(self.classes)}) if self.label else None
        return _Listing(entries, labels, [cell.strip() for cell in table.columns[self.group]] if self.group else None)

    def _listing(self) -> _Listing:
        match self._form:
            case "squad":
                return _Listing(corpora.read_squad(self.text))
            case "conll":
                return _Listing(corpora.read_conll(self.text))
            case "nested":
                entries = corpora.read_nested(self.text, self.column, self.label, self.classes)
                groups = tables.read(self.text, [self.group], nested=[self.group]) if self.group else None
                return _Listing(entries, groups=groups.columns[self.group or ""] if groups else None)
        return self._by_table()

    def some_labels(self, inputs: Signature) -> Array | None:
        return self._listing().labels if self.labelled else None

    def _described(self, batch: Batch, listing: _Listing, rows: Array) -> Batch:
        rows = rows[batch.extras[ITEMS]] if ITEMS in batch.extras else rows
        entries = [listing.entries[row] for row in rows]
        extras = {NAMES: np.array([f"{self.title(self.text)}:{entry.place}" for entry in entries])}
        if listing.groups is not None:
            extras[GROUPS] = np.array([listing.groups[row] for row in rows])
        if all(entry.truth is not None for entry in listing.entries):
            extras[TRUTH] = np.array([json.dumps(entry.truth) for entry in entries])
        return Batch(batch.feed, None if listing.labels is None else listing.labels[rows], batch.extras | extras)

    def _decoder_ids(self, entries: list[Entry]) -> Array:
        """The targets, after a place for the token that the decoder starts with."""
        encodings = self.tokenizer_for().encode_batch([(entry.truth or {})["text"] for entry in entries])
        return np.array([[0, *encoding.ids] for encoding in encodings])[
            :, : self.tokenizer_for().truncation["max_length"]
        ]

    def read(self, inputs: Signature) -> Iterator[Batch]:
        listing = self._listing()
        chosen = self.chosen(len(listing.entries), listing.labels)
        samples: list[Any] = [listing.entries[row].item for row in chosen]
        if self.pairs == "separate":
            chosen = chosen.repeat(2)
            samples = [text for pair in samples for text in pair]
        size = self.size_for(inputs)
        for start in range(0, len(samples), size):
            (batch,) = self.prepare(samples[start : start + size], inputs)
            rows = chosen[start : start + size]
            if self.target and generation.cache(inputs):
                batch.feed[generation.DECODER_IDS] = self._decoder_ids([listing.entries[row] for row in rows])
            yield self._described(batch, listing, rows)
