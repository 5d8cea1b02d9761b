"""The user's own `postprocess` and `custom` functions, called on batches so that memory need not grow with the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from optimizer.core.options.usercode import Function
from optimizer.evaluation.limits import Custom
from optimizer.evaluation.reference import Expected, Outputs
from optimizer.runtime import Array, InputError
from optimizer.runtime.metrics.measures import Mean, Measure, Pooled
from optimizer.runtime.preprocess import GROUPS

# Up to this many bytes of outputs go to a custom function in one call.
_HELD_BYTES = 2**24


class Postprocess:
    def __init__(self, function: Function) -> None:
        self._function, self._call = function, function.load()

    def __call__(self, outputs: Outputs, batch: Expected) -> Outputs:
        given = {name: array.copy() for name, array in outputs.items()}
        inputs = {name: array.copy() for name, array in batch.feed.items()}
        result = self._call(given, inputs=inputs, group=batch.extras.get(GROUPS))
        if not (isinstance(result, Mapping) and result):
            raise InputError(f"{self._function} returned a {type(result).__name__}. Return a name-to-array dict.")
        return {str(name): _arrays(value) for name, value in result.items()}


def _arrays(value: Any) -> Any:
    return _stacked(list(map(np.asarray, value))) if isinstance(value, list | tuple) else np.asarray(value)


def _stacked(rows: Sequence[Array]) -> Any:
    """Return one array where the samples have one shape, and else the list."""
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else list(rows)


def by_sample(outputs: Outputs, size: int) -> list[dict[str, Array]]:
    """Return each sample's outputs. Those with no batch axis are left out."""
    batched = {n: v for n, v in outputs.items() if (isinstance(v, list) or v.ndim) and len(v) == size}
    return [{name: np.asarray(value[row]) for name, value in batched.items()} for row in range(size)]


@dataclass(frozen=True)
class _Sample:
    engine: dict[str, Array]
    reference: dict[str, Array]
    inputs: dict[str, Array]
    label: Array | None
    group: Array | None


def _joined(rows: Sequence[Mapping[str, Array]]) -> dict[str, Any]:
    return {name: _stacked([row[name] for row in rows]) for name in rows[0] if all(name in row for row in rows)}


@dataclass(frozen=True)
class CustomScores:
    engine: Measure
    # The function's value for the reference, where a drop is gated.
    reference: Measure | None


class CustomMetric:
    """Calls the function on all samples at once, or in parts if they are many and it scores each by itself."""

    def __init__(self, limit: Custom) -> None:
        self._function, self._call = limit.function, limit.function.load()
        self._sides = (False, True) if limit.max_drop is not None else (False,)
        self._held: list[_Sample] = []
        self._bytes = 0
        self._scores: list[list[Array]] = []
        self._divisible: bool | None = None

    def _score(self, samples: Sequence[_Sample], of_reference: bool = False) -> Array:
        labels, groups = [s.label for s in samples if s.label is not None], [s.group for s in samples]
        result = np.asarray(
            self._call(
                _joined([sample.reference if of_reference else sample.engine for sample in samples]),
                _joined([sample.reference for sample in samples]),
                _stacked(labels) if labels else None,
                inputs=_joined([sample.inputs for sample in samples]),
                group=None if groups[0] is None else np.array(groups),
            )
        )
        if result.shape not in ((), (len(samples),)) or result.dtype.kind not in "fiub":
            raise InputError(
                f"{self._function} returned {result.dtype} of shape {list(result.shape)}. "
                f"Return one number, or one for each of the {len(samples)} samples."
            )
        return result

    def _scores_each_alone(self) -> bool:
        half = len(self._held) // 2
        try:
            whole, later = self._score(self._held), self._score(self._held[half:])
        except InputError:
            # It may expect the whole data set. If it is simply wrong, the call on that says so.
            return False
        return whole.ndim == later.ndim == 1 and bool(np.allclose(whole[half:], later, equal_nan=True))

    def add(self, batch: Expected, wanted: Outputs, got: Outputs) -> None:
        missing = [None] * batch.size
        arrays = (by_sample(outputs, batch.size) for outputs in (got, wanted, batch.feed))
        labels = missing if batch.labels is None else batch.labels
        for sample in map(_Sample, *arrays, labels, batch.extras.get(GROUPS, missing)):
            self._held.append(sample)
            self._bytes += sum(a.nbytes for part in (sample.engine, sample.inputs) for a in part.values())
        if self._bytes > _HELD_BYTES and len(self._held) > 1:
            if self._divisible is None:
                self._divisible = self._scores_each_alone()
            if self._divisible:
                self._flush()

    def _flush(self) -> None:
        self._scores.append([np.atleast_1d(self._score(self._held, side)) for side in self._sides])
        self._held, self._bytes = [], 0

    def _measure(self, side: int) -> Measure:
        if self._divisible:
            return Mean(np.concatenate([scores[side] for scores in self._scores]), decisions=True)
        held, of_reference = self._held, self._sides[side]
        if (whole := self._score(held, of_reference)).ndim:
            return Mean(whole, decisions=True)
        return Pooled(lambda rows: float(self._score([held[row] for row in rows], of_reference)), len(held))

    def finish(self) -> CustomScores:
        if self._divisible and self._held:
            self._flush()
        return CustomScores(self._measure(0), self._measure(1) if len(self._sides) > 1 else None)
