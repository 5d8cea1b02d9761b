"""Sentences or sentence pairs from a table or an annotated corpus, through the model's tokenizer."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import ConfigDict, Field, model_validator

from optimizer.core.options import AnyCase, InputPath, Names
from optimizer.data import conll, corpora, records, tables
from optimizer.data.corpora import AnnotatedText
from optimizer.data.labels import LabelColumn, parse_labels
from optimizer.data.preprocessing import TextOptions
from optimizer.data.raw import Listing, RawDataSet
from optimizer.data.sampling import find_queries
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import Array, InputError, Signature, Tensor, generation, np
from optimizer.runtime.preprocess import ANNOTATIONS, Batch, Preprocessor
from optimizer.runtime.preprocess.text import TextPreprocessor

_LINE_COLUMN = "text"


class Text(LabelColumn, RawDataSet):
    text: InputPath
    """A CSV, TSV, Parquet, JSON or JSON Lines file. Without `column`: plain lines, CoNLL columns, SQuAD's JSON, or
    records that have a chat under `messages`."""
    column: Names = Field((), max_length=2)
    """The column that holds the text, its words or a chat, or two for sentence pairs."""
    pairs: Annotated[Literal["joined", "separate"], AnyCase] = "joined"
    """`joined` makes one input of a pair. `separate` makes two samples, as `spearman` needs of an embedding model."""
    label: str | None = None
    """The column that holds the labels: class numbers, class names or scores. In JSON or Parquet, also a list of
    classes, tags, spans or answers. In CoNLL columns, a name or a number from 1."""
    target: str | None = None
    """The column that holds the text that a model should generate."""
    classes: Names = ()
    """The class names, from label 0. The default is those in the model's config."""
    group: str | None = None
    """The column that `slices: group` divides the samples by. For reranking, the query's id."""

    preprocessing: TextOptions

    model_config = ConfigDict(coerce_numbers_to_str=True)
    adapts: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        table = self.text.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet")
        if self._format == "conll":
            if self.group or self.target or len(self.column) > 1:
                raise ValueError("CoNLL columns have one `column` of words and one `label`. Remove the other keys.")
        elif self._format == "chat":
            if self.label or self.target or self.group:
                raise ValueError("a chat holds its own answers. Remove `label`, `target` and `group`.")
        elif not self.column and (self.label or self.group or self.target or table):
            raise ValueError("name the column that holds the text, with `column`.")
        if self.pairs == "separate" and len(self.column) != 2:
            raise ValueError("`pairs: separate` needs two columns.")
        if self.label and self.target:
            raise ValueError("give only one of `label` and `target`.")
        return self

    @property
    def _format(self) -> Literal["table", "nested", "squad", "conll", "chat", "lines"]:
        try:
            if corpora.chat_column(self.text, self.column):
                return "chat"
            if self.text.suffix.lower() not in records.SUFFIXES and conll.is_conll(self.text, self.column):
                return "conll"
            if self.column:
                return "nested" if corpora.is_nested(self.text, self.column, self.label) else "table"
            return "squad" if self.text.suffix.lower() == ".json" else "lines"
        except InputError:
            # Reading it reports the fault.
            return "table" if self.column else "lines"

    @property
    def labelled(self) -> bool:
        return self.label is not None and self._format == "table"

    @property
    def annotated(self) -> bool:
        return bool(self.target or (self.label and self._format == "nested") or self._format in ("squad", "conll"))

    @property
    def paired(self) -> bool:
        return (len(self.column) == 2 and self.pairs == "joined") or self._format == "squad"

    def warnings(self) -> list[str]:
        if self.classes and not self.label:
            return ["`classes` labels nothing. Name the column of labels with `label`"]
        return []

    def with_model_defaults(self, model: ModelFiles) -> Self:
        # Data sets number their tags otherwise than models do, so those are never guessed.
        classes = self.classes or (model.classes() if self.labelled else ())
        return super().with_model_defaults(model).model_copy(update={"classes": classes})

    def outline(self) -> list[dict[str, Any]]:
        return [Tensor(name, "int64", ("batch", "sequence")).to_json() for name in ("input_ids", "attention_mask")]

    def _list_by_table(self) -> Listing:
        if self.column:
            named = self.label, self.target, self.group
            table = tables.read(self.text, self.column, *named, nested=[self.label, self.group])
        else:
            table = tables.read_lines(self.text, _LINE_COLUMN)
        texts = [table.columns[name] for name in self.column or [_LINE_COLUMN]]
        entries = []
        for row, (line, *cells) in enumerate(zip(table.lines, *texts, strict=True)):
            if not "".join(cells).strip() and table.separator is None and len(table.columns) == len(texts):
                # As between the paragraphs of a corpus.
                continue
            if not "".join(cells).strip() and table.separator:
                raise self.error(f"{self.text}:{line}: this row has no text. Remove it, as well as any row of totals.")
            if self.target and not table.columns[self.target][row].strip() and table.separator is None:
                raise self.error(f"{self.text}:{line}: this row has no `{self.target}`. Complete or remove it.")
            truth = {"text": table.columns[self.target][row]} if self.target else None
            entries.append(AnnotatedText(str(line), cells[0] if len(cells) == 1 else (cells[0], cells[1]), truth))
        labels = parse_labels(table, self.label, self.classes, self.labels_are) if self.label else None
        return self._make_listing(entries, labels, table.groups(self.group))

    def _make_listing(
        self, texts: Sequence[AnnotatedText], labels: Array | None = None, groups: list[str] | None = None
    ) -> Listing:
        names = [f"{self.title(self.text)}:{text.place}" for text in texts]
        annotated = all(text.annotations is not None for text in texts)
        annotations = (lambda row: texts[row].annotations) if annotated else None
        return Listing([text.item for text in texts], names, labels, groups, annotations)

    def listing(self) -> Listing:
        match self._format:
            case "squad":
                return self._make_listing(corpora.read_squad(self.text))
            case "chat":
                return self._make_listing(corpora.read_chats(self.text, next(iter(self.column), corpora.MESSAGES)))
            case "conll":
                return self._make_listing(conll.read_conll(self.text, next(iter(self.column), None), self.label))
            case "nested":
                entries = corpora.read_nested(self.text, self.column, self.label, self.classes)
                groups = tables.read(self.text, [self.group], nested=[self.group]) if self.group else None
                return self._make_listing(entries, groups=groups.groups(self.group) if groups else None)
        return self._list_by_table()

    def _queries(self, listing: Listing) -> Array | None:
        return find_queries(listing.items) if listing.items and isinstance(listing.items[0], tuple) else None

    def _choose_samples(self, listing: Listing) -> tuple[Array, Sequence[Any]]:
        rows, items = super()._choose_samples(listing)
        if self.pairs == "separate":
            return rows.repeat(2), [text for pair in items for text in pair]
        return rows, items

    def _make_batches(
        self, preprocessor: Preprocessor, listing: Listing, rows: Array, items: Sequence[Any], inputs: Signature
    ) -> Iterator[Batch]:
        """Yield the batches. A decoder also gets the targets, after a place for the token that it starts with."""
        for batch in super()._make_batches(preprocessor, listing, rows, items, inputs):
            if self.target and generation.cache_inputs(inputs):
                tokenizer = cast("TextPreprocessor", preprocessor).tokenizer
                targets = tokenizer.encode_batch([json.loads(each)["text"] for each in batch.extras[ANNOTATIONS]])
                ids = np.array([[0, *target.ids] for target in targets])
                batch.feed[generation.DECODER_IDS] = ids[:, : tokenizer.truncation["max_length"]]
            yield batch
