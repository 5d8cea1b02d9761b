"""Parquet tables of numbers: a column for each of the model's inputs, or for each feature of its one input."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import groupby
from typing import Any

from optimizer.core.options import InputPath, Names
from optimizer.data import tables
from optimizer.data.base import DataSet
from optimizer.data.labels import LabelColumn, parse_labels
from optimizer.data.records import read_parquet
from optimizer.runtime import Array, Feed, Signature, Tensor, np, suggest
from optimizer.runtime.preprocess import GROUPS, NAMES, Batch, missing_input


class Parquet(LabelColumn, DataSet):
    parquet: InputPath
    """A file, or a folder of its parts. A column that is named like an input feeds it, and may hold lists."""
    columns: Names = ()
    """The features of the model's one input, in order. The default is every column but `label` and `group`."""
    label: str | None = None
    """The column that holds the labels: numbers, or lists of them, or class names."""
    classes: Names = ()
    """The class names, from label 0."""
    group: str | None = None
    """The column that `slices: group` divides the samples by."""

    @property
    def packages(self) -> tuple[str, ...]:
        return ("pyarrow",)

    def _input_columns(self, schema: Any, inputs: Signature) -> dict[str, list[str]]:
        """Return the columns that feed each input."""
        names: list[str] = schema.names
        if missing := [name for name in (*self.columns, self.label, self.group) if name and name not in names]:
            raise self.error(f"{self.parquet.name} has no column `{missing[0]}`. {suggest(missing[0], names)}")
        if not self.columns and all(tensor.name in names for tensor in inputs):
            return {tensor.name: [tensor.name] for tensor in inputs}
        if len(inputs) > 1:
            if self.columns:
                raise self.error("`columns` is for a model of one input. Name each column like the input it feeds.")
            raise self.error(str(missing_input(next(t for t in inputs if t.name not in names), names)))
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        rest = [
            name for name in names if name not in (self.label, self.group, *index) and not name.startswith("__index")
        ]
        return {inputs[0].name: list(self.columns or rest)}

    def _read_input(self, record: Mapping[str, Any], columns: list[str], tensor: Tensor, row: int) -> Array:
        parts = []
        for name in columns:
            try:
                parts.append(np.array(record[name]))
            except ValueError:
                parts.append(np.array(None))
            if parts[-1].dtype == object and all(isinstance(value, Decimal) for value in parts[-1].flat):
                parts[-1] = parts[-1].astype(float)
            if parts[-1].dtype.kind not in "fiub":
                raise self.error(
                    f"row {row} of {self.parquet.name} has {str(record[name])[:40]!r} in `{name}`, and not numbers. "
                    "Fill it in, or list the features with `columns`."
                )
        values = parts[0] if len(parts) == 1 else np.concatenate(list(map(np.ravel, parts)))
        fixed = [size for size in (tensor.shape or ())[1:] if isinstance(size, int)]
        flattened = len(fixed) + 1 == len(tensor.shape or ()) and values.ndim <= 1 and values.size == np.prod(fixed)
        return values.reshape(fixed) if flattened else values

    def _read_labels(self, cells: list[Any], column: str) -> Array:
        with suppress(ValueError):
            # Scores, or a row or a map of numbers for each sample.
            if (numbers := np.array(cells)).dtype.kind in ("fiub" if numbers.ndim > 1 else "f"):
                return numbers
        texts = [json.dumps(cell, default=str) if isinstance(cell, list) else str(cell) for cell in cells]
        table = tables.Table(self.parquet, list(range(1, len(cells) + 1)), {column: texts})
        return parse_labels(table, column, self.classes, self.labels_are)

    def read(self, inputs: Signature) -> Iterator[Batch]:
        table = read_parquet(self.parquet)
        sources = self._input_columns(table.schema, inputs)
        labels = self._read_labels(table[self.label].to_pylist(), self.label) if self.label else None
        groups = list(map(str, table[self.group].to_pylist())) if self.group else None

        def sample(row: int) -> tuple[int, Feed]:
            (record,) = table.slice(row, 1).to_pylist()
            return row, {t.name: self._read_input(record, sources[t.name], t, row + 1) for t in inputs}

        chosen, size = self.choose_rows(len(table), labels, groups), self.batch_size_for(inputs)
        for start in range(0, len(chosen), size):
            samples = map(sample, chosen[start : start + size].tolist())
            for _, group in groupby(samples, lambda each: [array.shape for array in each[1].values()]):
                rows, feeds = map(list, zip(*group, strict=True))
                extras = {NAMES: np.array([f"{self.title(self.parquet)}:{row + 1}" for row in rows])}
                if groups:
                    extras[GROUPS] = np.array([groups[row] for row in rows])
                feed = {name: np.stack([each[name] for each in feeds]) for name in sources}
                yield Batch(feed, None if labels is None else labels[rows], extras)
