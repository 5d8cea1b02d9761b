"""reranking: a passage's relevance to a query, by which the query's passages are put in order."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple, Self

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.activations import sigmoid
from optimizer.runtime.preprocess import GROUPS
from optimizer.runtime.preprocess.text import TEXTS
from optimizer.runtime.recognition import Certainty, ModelInfo, heads
from optimizer.runtime.tasks import Count, Measure, Metric, NanMean, Sample, SampleStats, Task, Thresholds, Tolerance

# Two scores that differ by less than this share of all the scores' deviation are a tie.
_TIE = 0.05
_RELEVANT = "a query with several passages, one of them relevant. Check `column`, `group` and `label`"


class Relevance(NamedTuple):
    score: float
    # A checksum of the query, or of its group. None if the data tells neither.
    query: int | None


def _with_query(task: Task, result: Relevance, expected: Relevance | float) -> tuple[float, ...] | None:
    wanted = expected.score if isinstance(expected, Relevance) else expected
    return None if result.query is None else (result.query, result.score, wanted)


def _queries(stats: SampleStats) -> list[Array]:
    """Return each query that has several passages, as their scores and what is expected of each."""
    grouped = defaultdict(list)
    for query, *passage in stats.values:
        grouped[query].append(passage)
    return [np.array(passages).T for passages in grouped.values() if len(passages) > 1]


def _ndcg(labels: Array, top_k: int) -> float:
    gains = labels.clip(0)
    discounts = 1 / np.log2(np.arange(len(gains))[:top_k] + 2)
    best = np.sort(gains)[::-1][:top_k] @ discounts
    return float(gains[:top_k] @ discounts / best) if best else np.nan


def _reciprocal_rank(labels: Array, top_k: int) -> float:
    relevant = np.flatnonzero(labels > 0)
    return float((relevant[0] < top_k) / (relevant[0] + 1)) if len(relevant) else np.nan


def _by_query(score: Callable[[Array, int], float], stats: SampleStats) -> Measure | None:
    """Return each query's score. In a tie the worse passage comes first, so the file's order earns nothing."""
    ranked = (labels[np.lexsort((labels, -scores))] for scores, labels in _queries(stats))
    values = np.array([score(labels, stats.task.top_k) for labels in ranked])
    return None if np.isnan(values).all() else NanMean(values)


def _order_agreement(stats: SampleStats) -> Measure | None:
    """Return each query's share of pairs that keep their order. One whose passages all tie is left out."""
    tie, shares = _TIE * stats.columns[2].std(), []
    for scores, reference in _queries(stats):
        ahead = reference[:, None] - reference > tie
        shares.append((scores[:, None] > scores)[ahead].mean() if ahead.any() else np.nan)
    return None if np.isnan(shares).all() else NanMean(np.array(shares))


def _drop_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    """Return a limit that lets two passages trade first place in one query."""
    answered = _by_query(_reciprocal_rank, stats)
    return {"max_drop": max(allowed.drop, 0.5 / len(answered.rows))} if answered else None


def _order_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    ordered = _order_agreement(stats)
    return {"min": min(allowed.decisions, 1 - 0.5 / len(ordered.rows))} if ordered else None


def _against_labels(name: str, description: str, score: Callable[[Array, int], float]) -> Metric:
    reduce = partial(_by_query, score)
    return Metric(name, description, _with_query, reduce, _drop_limit, against="labels", needs=_RELEVANT)


class Reranking(Task):
    name = "reranking"
    annotations = ()
    text_counts = (2,)
    metrics = (
        _against_labels("ndcg", "Each query's NDCG at `top_k`, with labels as gains.", _ndcg),
        _against_labels("mrr", "One over the rank of the first relevant passage.", _reciprocal_rank),
        Metric(
            "order_agreement",
            "The share of each query's pairs of passages that are in the reference's order, near ties aside.",
            _with_query,
            _order_agreement,
            _order_limit,
            needs="a query with several passages to put in order. Check `column` and `group`",
        ),
    )

    output: str | None = None
    """The output that holds the score. Of two scores, the second less the first is taken."""
    activation: Literal["sigmoid", "tanh", "none"] | None = None
    """What `predict` applies to the score. The default is a Sentence Transformers model's own, and else `none`."""
    top_k: Count = 10
    """How many of a query's passages `ndcg` and `mrr` look at."""

    @classmethod
    def recognise(cls, model: ModelInfo) -> Certainty:
        if (output := heads.head(model)) is None or heads.rows(model)[output] != 1:
            return Certainty.NO
        if heads.may_rerank(model):
            return Certainty.SURE
        return Certainty.POSSIBLE if model.paired and model.labels is None else Certainty.NO

    def resolve_defaults(self, model: ModelInfo) -> Self:
        output, width = heads.choose_output(model, self.output)
        if width > 2:
            raise InputError(f"`{output}` has {width} scores for each pair, and not one.")
        if model.raw and not model.paired:
            raise InputError("a reranker reads a query with a passage. Name both, as in `column: [query, passage]`.")
        return replace(self, output=output, activation=self.activation or "none")

    def decode(self, sample: Sample) -> Relevance:
        scores, query = np.ravel(sample.output(self.output or "")).astype(float), None
        if GROUPS in sample.extras or TEXTS in sample.extras:
            text = sample.extra(GROUPS) if GROUPS in sample.extras else sample.extra(TEXTS)[0]
            query = zlib.crc32(str(text).encode())
        return Relevance(float(scores[0] if len(scores) == 1 else scores[1] - scores[0]), query)

    def format_result(self, result: Relevance) -> float:
        if self.activation == "tanh":
            return float(np.tanh(result.score))
        return float(sigmoid(result.score)) if self.activation == "sigmoid" else result.score

    def read_label(self, sample: Sample) -> float | None:
        return None if sample.label is None or np.size(sample.label) != 1 else float(sample.label.item())

    def distance(self, result: Relevance, reference: Relevance) -> float:
        return abs(result.score - reference.score)
