"""Sentences or sentence pairs from a table, through the model's tokenizer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from optimizer.data import tables
from optimizer.data.base import GROUPS, NAMES, DataSet
from optimizer.data.preparation import Batch
from optimizer.data.tokenizing import Tokenizing
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase, InputPath, Names
from optimizer.system.lazy import np
from optimizer.tensors.signature import Signature, Tensor

_LINE = "text"


class Text(DataSet, Tokenizing):
    text: InputPath
    """A CSV, TSV or JSON Lines file, or without `column`, plain lines."""
    column: Names = Field((), max_length=2)
    """The column that holds the text, or two for sentence pairs."""
    pairs: Annotated[Literal["joined", "separate"], AnyCase] = "joined"
    """`joined` makes one input of a pair. `separate` makes two samples, as `spearman` needs of an embedding model."""
    label: str | None = None
    """The column that holds the labels: class numbers, class names or scores."""
    classes: Names = ()
    """The class names, from label 0. The default is those in the model's config."""
    group: str | None = None
    """The column that `slices: group` divides the samples by."""

    raw: ClassVar[bool] = True
    adapts: ClassVar[bool] = True

    @model_validator(mode="after")
    def _consistent(self) -> Text:
        if not self.column and (self.label or self.group or self.text.suffix.lower() in (".csv", ".tsv", ".jsonl")):
            raise ValueError("name the column that holds the text, with `column`.")
        if self.pairs == "separate" and len(self.column) != 2:
            raise ValueError("`pairs: separate` needs two columns.")
        return self

    @property
    def labelled(self) -> bool:
        return self.label is not None

    def warnings(self) -> list[str]:
        if self.classes and not self.label:
            return ["`classes` labels nothing. Name the column of labels with `label`"]
        return []

    def completed(self, model: Companions) -> Self:
        classes = self.classes or (model.classes() if self.label else ())
        return super().completed(model).model_copy(update={"classes": classes})

    def class_names(self) -> list[str]:
        return list(self.classes)

    def outline(self) -> list[dict[str, Any]]:
        return [Tensor(name, "int64", ("batch", "sequence")).to_json() for name in ("input_ids", "attention_mask")]

    def read(self, inputs: Signature) -> Iterator[Batch]:
        groups = [self.group] if self.group else []
        wanted = [*self.column, *filter(None, [self.label]), *groups]
        table = tables.read(self.text, wanted, nested=groups) if self.column else tables.read_lines(self.text, _LINE)
        texts = [table.columns[name] for name in self.column or [_LINE]]
        for line, *cells in zip(table.lines, *texts, strict=True):
            if not "".join(cells).strip():
                raise self.error(f"{self.text}:{line}: this row has no text. Remove it, as well as any row of totals.")
        labels = table.labels(self.label, {name: n for n, name in enumerate(self.classes)}) if self.label else None
        chosen = self.chosen(len(table.lines), labels)
        samples: list[Any] = [texts[0][row] if len(texts) == 1 else (texts[0][row], texts[1][row]) for row in chosen]
        if self.pairs == "separate":
            chosen = chosen.repeat(2)
            samples = [text for pair in samples for text in pair]
        size = self.size_for(inputs)
        for start in range(0, len(samples), size):
            rows = chosen[start : start + size]
            (batch,) = self.prepare(samples[start : start + size], inputs)
            extras = {NAMES: np.array([f"{self.title(self.text)}:{table.lines[row]}" for row in rows])}
            if self.group:
                extras[GROUPS] = np.array([table.columns[self.group][row].strip() for row in rows])
            yield Batch(batch.feed, None if labels is None else labels[rows], batch.extras | extras)
