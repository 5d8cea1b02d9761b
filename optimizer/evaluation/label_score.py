"""How well a model does on a data set's labels, beside how well it would do by chance.

Chance is the same score with the labels shuffled among the samples, so it holds for any task and any mix of classes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from optimizer.data import DataSet
from optimizer.runtime import Array, Feed, Signature, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.metrics import Metric, SampleStats
from optimizer.runtime.preprocess import token_mask
from optimizer.runtime.tasks import Sample, Task, split_batch, to_plain
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.text_to_text import TextToText

_FEWEST = 8
# Annotations are slow to score, and their score by chance hardly varies.
_SHUFFLES = {"labels": 200, "annotations": 8}
# Labels cannot tell a model from chance where one makes up this share of them, or where chance is this near to perfect.
_DOMINANT, _HEADROOM = 0.8, 0.2
# Among many classes or boxes, one lucky match is many deviations above chance. So a gain must also be this share of
# the way to perfect, and worth so many samples.
_LEAST_GAIN, _LUCKY_SAMPLES = 0.03, 2.5


def _is_best(task: Task, probabilities: Array, label: Array) -> bool | None:
    if np.isnan(probabilities).any():
        # `parity` reports it.
        return None
    number = np.argmax(label) if np.size(label) == len(probabilities) > 1 else np.ravel(label)[0]
    return bool(probabilities.argmax() == number) if np.size(label) in (1, len(probabilities)) and number >= 0 else None


_TOP1 = Metric("top1", "", _is_best, against="labels")


def _metric(task: Task) -> Metric | None:
    if isinstance(task, Classification) and not task.multi_label:
        return _TOP1
    # A text may be worded in many right ways, so a good one may share few words with its target.
    labelled = (metric for metric in task.metrics if metric.against != "reference" and metric.per_sample)
    return None if isinstance(task, TextToText) else next(labelled, None)


@dataclass(frozen=True)
class LabelScore:
    metric: str
    count: int
    value: float
    # The mean and the deviation of the value with shuffled labels, and a perfect model's value.
    chance: float
    deviation: float
    perfect: float
    least_gain: float = 0
    # A classifier's mean probability of the true class, which tells two scores apart sooner than top-1.
    confidence: float = 0

    @property
    def gain(self) -> float:
        """How far it is from chance towards perfect, as a share of the way."""
        return (self.value - self.chance) / (self.perfect - self.chance)

    @property
    def _noise(self) -> float:
        return self.deviation / abs(self.perfect - self.chance)

    @property
    def needed_gain(self) -> float:
        return max(3 * self._noise, self.least_gain, 1e-9)

    @property
    def above_chance(self) -> bool:
        return self.gain > self.needed_gain

    @property
    def at_chance(self) -> bool:
        """Whether it is not above chance, on enough samples to show that it is not even halfway to perfect."""
        return not self.above_chance and self.gain + 2 * max(self._noise, 0.5 / self.count**0.5) < 0.5

    @property
    def merit(self) -> float:
        """For comparing two scores on the same samples. Perfect ones are equal."""
        return np.inf if self.value == self.perfect else self.confidence - abs(self.perfect - self.value)


def run_samples(data: DataSet, inputs: Signature, run: Callable[[Feed], Feed], most: int | None) -> Iterator[Sample]:
    """Yield at most so many samples with their outputs, spread over the data."""
    some = data.model_copy(update={"limit": min(most, data.limit or most)}) if most else data
    for batch in some.batches(inputs):
        yield from split_batch(
            run(batch.feed), batch.extras | token_mask(batch.feed), batch.labels, batch_size(batch.feed)
        )


def decode_samples(
    data: DataSet, inputs: Signature, run: Callable[[Feed], Feed], task: Task, most: int | None = None
) -> Iterator[tuple[Any, Any]]:
    """Yield the result and the label of each of those."""
    return ((task.decode(sample), task.read_label(sample)) for sample in run_samples(data, inputs, run, most))


def _score(metric: Metric, task: Task, results: Sequence[Any], labels: Sequence[Any]) -> float:
    assert metric.per_sample is not None
    values = (metric.per_sample(task, result, label) for result, label in zip(results, labels, strict=True))
    scored = [value if isinstance(value, dict) else np.array(value) for value in values if value is not None]
    options = metric.options() if metric.options else None
    measure = metric.reduce(SampleStats(scored, task, True, options)) if len(scored) >= _FEWEST else None
    return measure.value(measure.rows) if measure and len(measure.rows) else np.nan


def can_score(data: DataSet, task: Task) -> bool:
    metric = _metric(task)
    return metric is not None and (data.labelled if metric.against == "labels" else data.annotated)


def score_labels(task: Task, samples: Sequence[tuple[Any, Any]]) -> LabelScore | None:
    """Return the score of `decode_samples`' own. None if those labels cannot tell a good model from chance."""
    labelled = [sample for sample in samples if sample[1] is not None]
    if (metric := _metric(task)) is None or len(labelled) < _FEWEST:
        return None
    results, labels = zip(*labelled, strict=True)
    kinds = Counter(label.tobytes() if isinstance(label, np.ndarray) else str(to_plain(label)) for label in labels)
    random, perfect = np.random.default_rng(0), float(not metric.lower_is_better)
    orders = (random.permutation(len(labels)) for _ in range(_SHUFFLES[metric.against]))
    shuffled = np.array([_score(metric, task, results, [labels[n] for n in order]) for order in orders])
    value, chance = _score(metric, task, results, labels), float(shuffled.mean())
    if max(kinds.values()) >= _DOMINANT * len(labels) or np.isnan(value) or not abs(perfect - chance) > _HEADROOM:
        return None
    confidence = 0.0
    if metric is _TOP1 and np.size(labels[0]) == 1:
        confidence = float(np.mean([result[np.arange(len(result)) == label].sum() for result, label in labelled]))
    counts_matches = metric is _TOP1 or metric.against == "annotations"
    least = max(_LEAST_GAIN, _LUCKY_SAMPLES / len(labels)) * counts_matches
    return LabelScore(metric.name, len(labels), value, chance, float(shuffled.std()), perfect, least, confidence)
