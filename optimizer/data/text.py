"""Sentences or sentence pairs from a table, through the model's tokenizer."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from optimizer.data import tables
from optimizer.data.base import GROUPS, NAMES, Batch, DataSet
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase, InputPath, Names, Paths
from optimizer.storage import remote
from optimizer.system import tools
from optimizer.system.lazy import np
from optimizer.tensors.signature import Signature, Tensor

# Each tokenizer is one of these sets of files. The first needs no more than the `tokenizers` package.
_FORMS = (("tokenizer.json",), ("vocab.txt",), ("vocab.json", "merges.txt"), ("spiece.model",))
_SETTINGS = "tokenizer_config.json"
_LONGEST = 512
_FIELDS = {"mask": "attention_mask", "type": "type_ids", "segment": "type_ids", "position": "positions", "ids": "ids"}
_LINE = "text"


class Text(DataSet):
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
    tokenizer: str | None = None
    """`hf://org/name`, a folder or a `tokenizer.json`. The default is the model's own."""
    max_length: int | None = Field(None, ge=2)
    """Longer texts are cut to this many tokens. The default is the tokenizer's limit, up to 512."""
    pad: Annotated[Literal["longest", "max_length"], AnyCase] = "longest"
    """Pad each batch to its own longest text, or all to `max_length`. A fixed input's own length overrides both."""
    vocabulary: Paths = ()
    """The tokenizer's files, which `tokenizer` fills in."""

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

    @property
    def packages(self) -> tuple[str, ...]:
        return ("tokenizers",)

    def warnings(self) -> list[str]:
        if self.classes and not self.label:
            return ["`classes` labels nothing. Name the column of labels with `label`"]
        return []

    def completed(self, model: Companions) -> Self:
        home = Companions(_fetched(self.tokenizer), model.folder) if self.tokenizer else model
        forms = ([home.file(name) for name in form] for form in _FORMS)
        files = self.vocabulary or next((tuple(filter(None, form)) for form in forms if all(form)), ())
        if not files:
            raise self.error(
                f"{home.reference} comes with no tokenizer. Name one: `tokenizer: hf://org/name`, or a folder."
            )
        vocabulary = tuple(path for path in (*files, home.file(_SETTINGS)) if path)
        classes = self.classes or (model.classes() if self.label else ())
        # A local tokenizer counts by its files' content, and not by where they lie.
        named = self.tokenizer if home.repository else None
        return self.model_copy(update={"vocabulary": vocabulary, "classes": classes, "tokenizer": named})

    def outline(self) -> list[dict[str, Any]]:
        return [Tensor(name, "int64", ("batch", "sequence")).to_json() for name in ("input_ids", "attention_mask")]

    def _tokenizer(self, fixed: int | None) -> Any:
        tools.require(self.packages, "text data")
        first = self.vocabulary[0]
        try:
            settings: Any = next((json.loads(p.read_bytes()) for p in self.vocabulary if p.name == _SETTINGS), {})
            tokenizer = _load(first, settings)
        except Exception as error:
            raise self.error(f"the tokenizer in {first.parent} does not load: {error}") from error
        length = fixed or self.max_length or int(min(settings.get("model_max_length") or _LONGEST, _LONGEST))
        padding = (tokenizer.token_to_id(str(token)) for token in (settings.get("pad_token"), "[PAD]", "<pad>"))
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(
            pad_id=next((number for number in padding if number is not None), 0),
            length=length if fixed or self.pad == "max_length" else None,
        )
        return tokenizer

    def _field(self, tensor: Tensor) -> str:
        found = next((field for word, field in _FIELDS.items() if word in tensor.name.lower()), None)
        if found is None or (tensor.shape and len(tensor.shape) != 2):
            raise self.error(f"text gives token ids, a mask and token types, and not {tensor}. Use `npz` or `loader`.")
        return found

    def read(self, inputs: Signature) -> Iterator[Batch]:
        fields = {tensor.name: self._field(tensor) for tensor in inputs}
        tokenizer = self._tokenizer(next((t.shape[1] for t in inputs if t.shape and isinstance(t.shape[1], int)), None))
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
            encodings = tokenizer.encode_batch(samples[start : start + size])
            feed = {
                name: np.array([range(len(e)) if field == "positions" else getattr(e, field) for e in encodings])
                for name, field in fields.items()
            }
            extras = {NAMES: np.array([f"{self.title(self.text)}:{table.lines[row]}" for row in rows])}
            if self.group:
                extras[GROUPS] = np.array([table.columns[self.group][row].strip() for row in rows])
            yield Batch(feed, None if labels is None else labels[rows], extras)


def _fetched(reference: str) -> str:
    return str(remote.localize(reference)) if remote.is_url(reference) else reference


def _load(first: Path, settings: dict[str, Any]) -> Any:
    import tokenizers

    if first.name == "vocab.txt":
        return tokenizers.BertWordPieceTokenizer(str(first), lowercase=settings.get("do_lower_case", True))
    if first.suffix == ".json" and first.name != "vocab.json":
        return tokenizers.Tokenizer.from_file(str(first))
    import transformers

    return transformers.AutoTokenizer.from_pretrained(first.parent).backend_tokenizer
