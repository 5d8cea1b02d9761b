"""What images, audio and text share: a data set lists its items, and the preprocessor that it holds makes batches."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from pydantic import PrivateAttr, model_serializer, model_validator

from optimizer.core.options import Options
from optimizer.data.base import DataSet
from optimizer.data.preprocessing import PreprocessorOptions, TextOptions
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import Array, InputError, Signature, np
from optimizer.runtime.batcher import read_ahead
from optimizer.runtime.batching import batch_size
from optimizer.runtime.cpu import cores
from optimizer.runtime.preprocess import ANNOTATIONS, GROUPS, ITEMS, NAMES, Batch, Preprocessor
from optimizer.runtime.preprocess.text import TOKENIZER

# More threads only wait for Python's lock.
_READERS = 8


@dataclass(frozen=True)
class Listing:
    """A data set's samples, before any is read."""

    # What the preprocessor takes, and a name to show for each.
    items: Sequence[Any]
    names: Sequence[str]
    labels: Array | None = None
    groups: Sequence[str] | None = None
    # Reads a sample's annotations as JSON, given its index.
    annotations: Callable[[int], Any] | None = None

    def describe(self, batch: Batch, rows: Array) -> Batch:
        """Return `batch` with the names, labels, groups and annotations of these samples, one for each of its rows."""
        extras = {NAMES: np.array([self.names[row] for row in rows])}
        if self.groups is not None:
            extras[GROUPS] = np.array([self.groups[row] for row in rows])
        if self.annotations:
            extras[ANNOTATIONS] = np.array([json.dumps(self.annotations(row)) for row in rows])
        return Batch(batch.feed, None if self.labels is None else self.labels[rows], batch.extras | extras)


class RawDataSet(DataSet):
    """A recipe writes the keys of `preprocessing` among the data set's own."""

    preprocessing: PreprocessorOptions

    raw: ClassVar[bool] = True
    _replacement: Preprocessor | None = PrivateAttr(None)
    # What to ask of the user, if nothing says how the items are prepared.
    _question: str | None = PrivateAttr(None)
    # Whether the task takes whole pages of any size.
    _pages: bool = PrivateAttr(False)

    @classmethod
    def _preprocessing_fields(cls) -> dict[str, Any]:
        return cast("type[Options]", cls.model_fields["preprocessing"].annotation).model_fields

    @classmethod
    def option_fields(cls) -> dict[str, Any]:
        return cls._preprocessing_fields() | {n: f for n, f in cls.model_fields.items() if n != "preprocessing"}

    @model_validator(mode="before")
    @classmethod
    def _gather_preprocessing(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "guessed" in given:
            raise ValueError("nothing runs on a guess. Check these settings, and remove `guessed`.")
        theirs = {key: given[key] for key in given if key in (*cls._preprocessing_fields(), "preprocessing")}
        return {key: given[key] for key in given if key not in theirs} | {"preprocessing": theirs}

    @model_serializer(mode="wrap")
    def _spread_preprocessing(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        own = dump(self)
        return dict(own.pop("preprocessing", {}), **own)

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        own = handler.resolve_ref_schema(schema := super().__get_pydantic_json_schema__(core_schema, handler))
        if theirs := own["properties"].pop("preprocessing", None):
            own["properties"] |= handler.resolve_ref_schema(theirs)["properties"]
            own["required"].remove("preprocessing")
        return schema

    @property
    def kind(self) -> str:
        return self.preprocessing.settings_type.kind

    @property
    def packages(self) -> tuple[str, ...]:
        return self.preprocessing.settings_type.packages

    def with_model_defaults(self, model: ModelFiles) -> Self:
        with self._prefix_errors():
            return self.model_copy(update={"preprocessing": self.preprocessing.with_model_defaults(model)})

    def with_defaults(self, options: Mapping[str, Any]) -> Self:
        """Return a copy whose preprocessing has the task's `options` where it had none."""
        return self.model_copy(update={"preprocessing": self.preprocessing.with_defaults(options)})

    def completed(self, meta: Mapping[str, Any], folder: Path) -> Self:
        """Return a copy with what the `task` step found out. These are its artifact "preprocessing"."""
        if meta["items"] != self.kind:
            return self
        options = self.preprocessing.with_defaults(meta["options"])
        if isinstance(options, TextOptions) and meta["vocabulary"] == options.digest:
            options = options.with_tokenizer((folder / TOKENIZER).read_bytes())
        copy = self.model_copy(update={"preprocessing": options})
        copy._question, copy._pages = meta["question"], meta["pages"]
        return copy.with_prompts(meta["prompts"])

    def with_prompts(self, prompts: Mapping[str, str]) -> Self:
        """Return a copy that puts an embedder's prompts before its queries and documents, if it has those."""
        return self

    def batch_size_for(self, inputs: Signature) -> int:
        free = self._pages and not self.batch_size and not any(t.shape and isinstance(t.shape[0], int) for t in inputs)
        return 1 if free else super().batch_size_for(inputs)

    def with_preprocessor(self, preprocessor: Preprocessor) -> Self:
        """Return a copy whose items are prepared by another release's preprocessor."""
        copy = self.model_copy()
        copy._replacement = preprocessor
        return copy

    def build_preprocessor(self) -> Preprocessor:
        with self._prefix_errors():
            return self._replacement or self.preprocessing.build()

    def listing(self) -> Listing:
        raise NotImplementedError

    def some_labels(self, inputs: Signature) -> Array | None:
        return self.listing().labels if self.labelled else None

    def annotation_keys(self) -> set[str]:
        annotations = self.listing().annotations if self.annotated else None
        return set(annotations(0)) if annotations else set()

    def chosen_rows(self) -> tuple[Listing, Array]:
        """Return its listing, and the index there of each sample that it uses."""
        return (listing := self.listing()), self._choose_samples(listing)[0]

    def some_items(self, count: int) -> list[Any]:
        """Return the first so many of the items that it uses."""
        return list(self._choose_samples(self.listing())[1][:count])

    def _queries(self, listing: Listing) -> Array | None:
        return None

    def _choose_samples(self, listing: Listing) -> tuple[Array, Sequence[Any]]:
        """Return the index in `listing` of each sample to use, and its item."""
        rows = self.choose_rows(len(listing.items), listing.labels, listing.groups, self._queries(listing))
        return rows, [listing.items[row] for row in rows]

    def _make_batches(
        self, preprocessor: Preprocessor, listing: Listing, rows: Array, items: Sequence[Any], inputs: Signature
    ) -> Iterator[Batch]:
        """Yield these samples, in as many batches as their shapes need."""
        with self._prefix_errors():
            batches = list(preprocessor.prepare(items, inputs))
        for batch in batches:
            own = batch.extras.get(ITEMS, np.arange(batch_size(batch.feed)))
            yield listing.describe(batch, rows[own])
            rows = rows[own[-1] + 1 :]

    def read(self, inputs: Signature) -> Iterator[Batch]:
        if self._question and not self._replacement:
            raise InputError(self._question)
        listing = self.listing()
        yield from self._read_rows(self.build_preprocessor(), listing, *self._choose_samples(listing), inputs)

    def _read_rows(
        self, preprocessor: Preprocessor, listing: Listing, rows: Array, items: Any, inputs: Signature
    ) -> Iterator[Batch]:
        """Yield the samples at these rows of the listing. Their `items` are taken a slice at a time."""
        size = self.batch_size_for(inputs)

        def read_part(start: int) -> list[Batch]:
            part = slice(start, start + size)
            return list(self._make_batches(preprocessor, listing, rows[part], items[part], inputs))

        for batches in read_ahead(read_part, range(0, len(rows), size), min(cores(), _READERS)):
            yield from batches
