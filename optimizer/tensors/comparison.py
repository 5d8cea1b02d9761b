"""How an engine's outputs compare with the reference's, sample by sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from optimizer.errors import InputError
from optimizer.system.lazy import np
from optimizer.tensors.arrays import Array, Feed

# Runtimes approximate a sigmoid to an absolute error. In a sample where it is off everywhere, that is all there is.
_FAINT, _SIGMOID_ERROR = 1e-3, 2.5e-7


def _rows(array: Array, samples: int) -> Array:
    """One row a sample, or a single row where the first axis is not the batch."""
    rows = samples if array.shape[:1] == (samples,) else 1
    return array.reshape(rows, array.size // max(rows, 1)).astype(np.float64)


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def class_scores(array: Array) -> Array:
    """Scores with the classes last: axis 1 of an NCHW map, and otherwise the last. One score is a binary decision."""
    array = (
        np.moveaxis(array, 1, -1) if array.ndim == 4 else array[:, None] if array.ndim == 1 else np.atleast_2d(array)
    )
    return array.astype(np.float64)


@dataclass(frozen=True)
class Comparison:
    """One output over a data set, batch by batch. The shapes of each pair agree."""

    reference: Sequence[Array]
    engine: Sequence[Array]
    sizes: Sequence[int]
    labels: Sequence[Array] | None = None

    def _each(self, score: Callable[[Array, Array], Array]) -> Array:
        """`score` over the rows of every batch. An infinity that the reference has too is no error."""
        scores = []
        with np.errstate(all="ignore"):
            for wanted, got, size in zip(self.reference, self.engine, self.sizes, strict=True):
                a, b = _rows(wanted, size), _rows(got, size)
                same = np.isinf(a) & (a == b)
                a[same] = b[same] = 0
                faint = ((a >= 0) & (a < _FAINT)).all(axis=1)
                b[faint] = np.where(np.abs(a[faint] - b[faint]) <= _SIGMOID_ERROR, a[faint], b[faint])
                scores.append(score(a, b))
        return np.concatenate(scores)

    @property
    def discrete(self) -> bool:
        return self.reference[0].dtype.kind != "f"

    @cached_property
    def non_finite(self) -> int:
        pairs = zip(self.reference, self.engine, strict=True)
        return sum(int((np.isnan(a) | (~np.isfinite(b) & (a != b))).sum()) for a, b in pairs)

    @cached_property
    def cosines(self) -> Array:
        def cosine(a: Array, b: Array) -> Array:
            norms = np.sqrt(np.einsum("ij,ij->i", a, a) * np.einsum("ij,ij->i", b, b))
            return np.asarray(np.where(norms == 0, (a == b).all(axis=1), np.einsum("ij,ij->i", a, b) / norms))

        return self._each(cosine)

    @cached_property
    def powers(self) -> Array:
        """For each sample, the squared error and the reference's squared norm."""
        return self._each(lambda a, b: np.stack([((a - b) ** 2).sum(axis=1), (a**2).sum(axis=1)], axis=1))

    @property
    def relative_error(self) -> float:
        error, signal = self.powers.sum(axis=0)
        return math.sqrt(error / (signal or self.powers.size))

    @cached_property
    def largest_errors(self) -> Array:
        return self._each(lambda a, b: np.abs(a - b).max(axis=1, initial=0))

    def needed_atol(self, rtol: float) -> Array:
        """For each sample, the least `atol` at which `numpy.allclose` holds."""
        return self._each(lambda a, b: (np.abs(a - b) - rtol * np.abs(a)).max(axis=1, initial=0))

    @cached_property
    def _probabilities(self) -> bool:
        scores = [class_scores(array) for array in self.reference]
        bounded = all(((s >= 0) & (s <= 1)).all() for s in scores)
        return bounded and all(s.shape[-1] == 1 or np.allclose(s.sum(axis=-1), 1, atol=1e-2) for s in scores)

    def scores(self, array: Array) -> Array:
        """Log-probabilities, classes last."""
        scores = class_scores(array)
        if scores.shape[-1] == 1:
            scores = np.concatenate([1 - scores if self._probabilities else np.zeros_like(scores), scores], axis=-1)
        with np.errstate(all="ignore"):
            return _log_softmax(np.log(np.maximum(scores, 1e-12)) if self._probabilities else scores)

    def predictions(self, array: Array) -> Array:
        return array if self.discrete else np.asarray(self.scores(array).argmax(axis=-1))

    def _by_sample(self, values: Sequence[Array]) -> Array:
        rows = [_rows(np.asarray(v), size) for v, size in zip(values, self.sizes, strict=True)]
        return np.concatenate([r.mean(axis=1) if r.size else np.ones(len(r)) for r in rows])

    @cached_property
    def agreements(self) -> Array:
        pairs = zip(self.reference, self.engine, strict=True)
        return self._by_sample([self.predictions(a) == self.predictions(b) for a, b in pairs])

    @cached_property
    def divergences(self) -> Array:
        pairs = zip(map(self.scores, self.reference), map(self.scores, self.engine), strict=True)
        with np.errstate(all="ignore"):
            return self._by_sample([np.where(np.isneginf(p), 0, np.exp(p) * (p - q)).sum(axis=-1) for p, q in pairs])

    def fits_labels(self) -> bool:
        if self.labels is None or self.labels[0].dtype.kind not in "fiub":
            return False
        return all(
            self.predictions(a).size == labels.size and (labels == np.rint(labels.astype(float))).all()
            for a, labels in zip(self.reference, self.labels, strict=True)
        )

    def hits(self, k: int, *, of_reference: bool = False) -> Array:
        """For each sample, whether its label is among the `k` highest scores."""
        if self.labels is None or not self.fits_labels():
            problem = (
                "the data has no labels" if self.labels is None else "the labels are not one class number a prediction"
            )
            raise InputError(
                f"top{k} cannot be measured: {problem}. Give the data set integer labels, or use `agreement`."
            )
        found = []
        for array, labels in zip(self.reference if of_reference else self.engine, self.labels, strict=True):
            best = (
                array[..., None] if self.discrete else np.argsort(-self.scores(array), axis=-1, kind="stable")[..., :k]
            )
            if not self.discrete and not 0 <= labels.min() <= labels.max() < (count := self.scores(array).shape[-1]):
                raise InputError(
                    f"labels run from {labels.min()} to {labels.max()}, and the model has classes 0 to {count - 1}."
                )
            found.append((best == labels.reshape(*best.shape[:-1], 1)).any(axis=-1))
        return self._by_sample(found)


def distance(reference: Feed, outputs: Feed) -> float:
    """The largest relative error of any output. It is infinite where a shape differs or a value is not finite."""
    worst = 0.0
    for name, wanted in reference.items():
        if name not in outputs or outputs[name].shape != wanted.shape:
            return math.inf
        comparison = Comparison([wanted], [outputs[name]], [1])
        worst = math.inf if comparison.non_finite else max(worst, comparison.relative_error)
    return worst
