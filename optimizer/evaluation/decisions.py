"""The decisions in one output: its top classes, how they meet the labels, and the rare values of a discrete one."""

import re
from collections import Counter
from dataclasses import dataclass
from math import log, prod
from typing import Self

import numpy as np

from optimizer.evaluation.intervals import Proportion
from optimizer.evaluation.output_layout import class_axis, class_count
from optimizer.evaluation.variation import NEVER, Variation
from optimizer.runtime import Array
from optimizer.runtime.activations import log_softmax

# Two classes are in a near tie when they are closer than this share of the scores' contrast.
_TIE = 0.25
# Where scores are known to be logits or probabilities, a class that is twice as likely is clear whatever the contrast.
_CLEAR_LEAD = log(2)
# Unnamed scores with more contrast than this are no logits.
_MOST_CONTRAST = 12
_NAMED_SCORES = re.compile("logit|prob|score|class", re.IGNORECASE)
_NAMED_OTHERWISE = re.compile("embed|hidden|feat|pool|box|present|state", re.IGNORECASE)
# A vocabulary has at least a word for each byte. An axis wider than any hidden state is one, even with no name.
_LEAST_VOCABULARY, _WIDEST_STATE = 256, 25_000
_MOST_QUANTITIES = 16
_IGNORED = (-100, 255)
# Of many values, one will look bad by chance, so each is given the benefit of this much doubt.
_RARE_CONFIDENCE = 0.997
_MOST_VALUES = 2**16


def log_probabilities(array: Array, *, probabilities: bool) -> Array:
    """Return log-probabilities, with the classes last. One score is a choice between two classes."""
    axis = class_axis(array.shape)
    scores = (array[:, None] if axis is None else np.moveaxis(array, axis, -1)).astype(np.float64)
    if scores.shape[-1] == 1:
        scores = np.concatenate([1 - scores if probabilities else np.zeros_like(scores), scores], axis=-1)
    if probabilities:
        scores = np.log(np.maximum(scores, NEVER))
    return log_softmax(scores)


def _surely_scores(name: str, variation: Variation) -> bool:
    return variation.softmax or "logit" in name.lower()


def over_vocabulary(name: str, shape: tuple[int, ...], variation: Variation) -> bool:
    """Whether the output scores each word of a vocabulary. Text is sampled from those, so all of their odds count."""
    if len(shape) != 3 or tie_margin(name, shape, variation, labelled=False) is None:
        return False
    return shape[-1] >= (_LEAST_VOCABULARY if _surely_scores(name, variation) else _WIDEST_STATE)


def are_quantities(name: str, shape: tuple[int, ...], variation: Variation) -> bool:
    """Whether a sample is a few numbers that are each a result, as in a regression, so that no error averages out."""
    return prod(shape[1:]) <= _MOST_QUANTITIES and not (variation.probabilities or _NAMED_SCORES.search(name))


def tie_margin(name: str, shape: tuple[int, ...], variation: Variation, *, labelled: bool) -> float | None:
    """Return the lead under which the reference's top class is a near tie. None unless these may be class scores."""
    count = class_count(shape)
    if count < 2:
        return None
    if labelled or _surely_scores(name, variation):
        return min(_TIE * variation.contrast, _CLEAR_LEAD)
    picture = len(shape) == 4 and count <= 3
    if not _NAMED_SCORES.search(name) and (picture or _NAMED_OTHERWISE.search(name)):
        return None
    # Scores that each stand alone, as a detector's do, have no top class where all of them are low.
    return None if variation.mixed or variation.probabilities else _TIE * variation.contrast


def has_odds(name: str, variation: Variation) -> bool:
    """Whether the softmax of some class scores can be read as each class's chance of being right."""
    return _surely_scores(name, variation) or variation.contrast <= _MOST_CONTRAST


def expected_drops(probabilities: Array, chosen: Array) -> Array:
    """Return how much less likely the `chosen` class is than the likeliest: 0 in a tie, and at most 1."""
    return np.asarray(probabilities.max(-1) - np.take_along_axis(probabilities, chosen[..., None], axis=-1)[..., 0])


def leads(wanted: Array, got: Array) -> tuple[Array, Array]:
    """Return how far the reference's top class is ahead of the next, in the reference and in the engine."""
    top = wanted.argmax(axis=-1)[..., None]
    found = []
    for scores in (wanted, got):
        others = scores.copy()
        np.put_along_axis(others, top, -np.inf, axis=-1)
        found.append(np.take_along_axis(scores, top, axis=-1)[..., 0] - others.max(axis=-1))
    return found[0], found[1]


@dataclass(frozen=True)
class ClassLabels:
    """Labels that are one class number for each prediction."""

    numbers: Array
    # False for a label that says "ignore this".
    counted: Array

    @classmethod
    def of(cls, labels: Array | None, predictions: Array, classes: int | None) -> Self | None:
        """Return the labels as classes, or None if they are not. `classes` is None for an output of class numbers."""
        if labels is None or labels.dtype.kind not in "fiub" or labels.size != predictions.size:
            return None
        if predictions.dtype.kind not in "iub" or (labels != np.rint(labels.astype(float))).any():
            return None
        numbers = labels.astype(np.int64).reshape(predictions.shape)
        if classes == 1:
            counted = ~np.isin(numbers, _IGNORED)
            # Beside a single number, any labels but 0 and 1 are the targets of a regression.
            return cls(numbers, counted) if np.isin(numbers[counted], (0, 1)).all() else None
        void = 255 if (classes or int(predictions.max(initial=0)) + 1) <= 255 else -1
        return cls(numbers, ~np.isin(numbers, (-1, -100, void)))

    def ranks(self, scores: Array) -> Array:
        """Return how many classes come before each label. Of equal scores, the lower class comes first."""
        index = np.clip(self.numbers, 0, scores.shape[-1] - 1)[..., None]
        own = np.take_along_axis(scores, index, axis=-1)
        return np.asarray(((scores > own) | ((scores == own) & (np.arange(scores.shape[-1]) < index))).sum(axis=-1))


class RareValues:
    """Counts each value of a discrete output, since agreement on the commonest one hides the loss of all others."""

    def __init__(self) -> None:
        self._wanted, self._got, self._both = Counter[object](), Counter[object](), Counter[object]()

    def add(self, wanted: Array, got: Array) -> None:
        # So many values are indices or measurements, of which none is common.
        if len(self._wanted) < _MOST_VALUES:
            for counter, values in ((self._wanted, wanted), (self._got, got), (self._both, wanted[wanted == got])):
                distinct, counts = np.unique(values, return_counts=True)
                counter.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))

    @property
    def distinct(self) -> int:
        return len(self._wanted)

    def worst(self) -> tuple[float, str]:
        """Return the lowest recall or precision that a value can be shown to have, and what became of it."""
        found = [_shown(repr(v), self._wanted[v], self._got[v], self._both[v]) for v in self._wanted | self._got]
        if len(found) > 2:
            found.append(self._all_but_commonest())
        return min(found, key=lambda pair: pair[0], default=(1.0, "every value"))

    @property
    def foreground(self) -> float:
        """The share of the reference's values that are not its commonest one, or 1 if all are."""
        return 1 - max(self._wanted.values(), default=0) / max(self._wanted.total(), 1) or 1.0

    def _all_but_commonest(self) -> tuple[float, str]:
        ((commonest, _),) = self._wanted.most_common(1)
        rest = (counter.total() - counter[commonest] for counter in (self._wanted, self._got, self._both))
        return _shown(f"anything but {commonest!r}", *rest)


def _shown(value: str, wanted: int, got: int, both: int) -> tuple[float, str]:
    if both == (most := max(wanted, got)):
        return 1.0, "every value"
    share = Proportion(both / most, most).interval(_RARE_CONFIDENCE)[1]
    return share, f"{value}: the reference has {wanted}, the engine {got}, and {both} are shared"
