"""Everything known of one engine on one data set: its outputs, the reference's, and what the data says of samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from optimizer.errors import InputError
from optimizer.options.usercode import Function
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array, Feed
from optimizer.tensors.comparison import Comparison

# A batch's outputs. After post-processing, a value may be a list with an array of its own size for each sample.
Outputs = Mapping[str, Any]


@dataclass(frozen=True)
class Evaluation:
    reference: Sequence[Outputs]
    engine: Sequence[Outputs]
    sizes: Sequence[int]
    labels: Sequence[Array] | None = None
    # `Batch.extras`, over all samples.
    extras: Feed = field(default_factory=dict)

    @property
    def count(self) -> int:
        return sum(self.sizes)

    @cached_property
    def odd(self) -> list[str]:
        """The outputs that cannot be compared value by value."""
        pairs = list(zip(self.reference, self.engine, strict=True))
        shapes = ((n, getattr(a[n], "shape", 0), getattr(b.get(n), "shape", 1)) for a, b in pairs for n in a)
        return list(dict.fromkeys(name for name, wanted, got in shapes if wanted != got))

    @cached_property
    def comparisons(self) -> dict[str, Comparison]:
        return {
            name: Comparison([a[name] for a in self.reference], [b[name] for b in self.engine], self.sizes, self.labels)
            for name in self.reference[0]
            if name not in self.odd
        }

    @cached_property
    def non_finite(self) -> dict[str, int]:
        found = {name: comparison.non_finite for name, comparison in self.comparisons.items()}
        for name in self.odd:
            arrays = (batch[name] for batch in self.engine if isinstance(batch.get(name), np.ndarray))
            found[name] = sum(int((~np.isfinite(array)).sum()) for array in arrays)
        return {name: count for name, count in found.items() if count}

    @cached_property
    def class_output(self) -> str:
        """The first output that the labels fit, or else the first."""
        fitting = (name for name, found in self.comparisons.items() if found.fits_labels())
        return next(fitting, next(iter(self.reference[0])))

    @cached_property
    def of_reference(self) -> Evaluation:
        """As if the engine were the reference, for the score that a drop is measured from."""
        return replace(self, engine=self.reference)

    def samples(self) -> dict[str, list[Array]]:
        """The engine's outputs, with an array for each sample. Those with no batch axis are left out."""
        pairs = list(zip(self.engine, self.sizes, strict=True))
        batched = [n for n in self.engine[0] if all(_length(batch[n]) == size for batch, size in pairs)]
        return {name: [np.asarray(row) for batch in self.engine for row in batch[name]] for name in batched}

    def label_rows(self) -> list[Array] | None:
        return None if self.labels is None else [row for batch in self.labels for row in batch]

    def processed(self, function: Function | None) -> Evaluation:
        if function is None:
            return self
        call = function.load()

        def apply(batch: Outputs) -> Outputs:
            result = call({name: array.copy() for name, array in batch.items()})
            if not (isinstance(result, Mapping) and result):
                raise InputError(f"{function} returned a {type(result).__name__}. Return a name-to-array dict.")
            return {str(name): _arrays(value) for name, value in result.items()}

        reference, engine = (list(map(apply, side)) for side in (self.reference, self.engine))
        return replace(self, reference=reference, engine=engine)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list) or value.ndim else None


def _arrays(value: Any) -> Any:
    return stacked(list(map(np.asarray, value))) if isinstance(value, list | tuple) else np.asarray(value)


def stacked(rows: Sequence[Array]) -> Any:
    """One array where the samples have one shape, and else the list."""
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else list(rows)


def joined(batches: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
