"""The metrics of a search by vectors. Documents stream past the queries, and only each query's best few are kept."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from optimizer.runtime import Array, np
from optimizer.runtime.metrics import Collector, Metric, SampleStats, Thresholds, Tolerance
from optimizer.runtime.metrics.measures import Measure, NanMean

# A sample's annotations say which of these it is, with a document's `id` or the ids that are `relevant` to a query.
ROLE, QUERY, DOCUMENT = "role", "query", "document"
# For each role, the names that its prompt may have. They are Sentence Transformers'.
PROMPTS = {QUERY: ("query",), DOCUMENT: ("document", "passage", "corpus")}
# So many documents are scored at once.
_BLOCK = 1024
# Where the data has no queries, so many of its first samples search each other.
_PLAIN_SAMPLES = 512
# Among fewer documents than this for each neighbour, nearly all are neighbours.
_CROWD = 4
# Two scores that are nearer than this share of their size are those of one text, or of copies.
_TIE = 1e-6


def _scores(queries: Array, documents: Array, similarity: str | None) -> Array:
    if similarity in (None, "cosine"):
        queries, documents = (
            side / np.maximum(np.linalg.norm(side, axis=1, keepdims=True), 1e-30) for side in (queries, documents)
        )
    products = queries @ documents.T
    return np.asarray(products - (documents**2).sum(axis=1) / 2 if similarity == "euclidean" else products)


class _Ranking:
    """Each query's best documents so far: rows of their scores, their numbers, and their scores by the reference."""

    def __init__(self, queries: int, size: int) -> None:
        self.best, self._size = np.zeros((3, queries, 0)), size

    def add(self, scores: Array, numbers: Array, by_reference: Array) -> None:
        both = np.concatenate([self.best, np.broadcast_arrays(scores, numbers, by_reference)], axis=2)
        order = np.argsort(-both[0], axis=1, kind="stable")[:, : self._size]
        self.best = np.take_along_axis(both, order[None], axis=2)


class Search(Collector):
    """Takes queries before documents. For each query, it gives nDCG, recall, and the overlap with the reference."""

    def __init__(self, task: Any) -> None:
        self._similarity, self._size = task.similarity, task.neighbours
        # Each is a vector and the reference's.
        self._queries: list[tuple[Array, Array]] = []
        self._waiting: list[tuple[Array, Array]] = []
        self._relevant: list[set[str]] = []
        # The number of each document that is relevant to any query, or -1 until it comes.
        self._numbers: dict[str, int] = {}
        self._count = 0
        self._rankings: list[_Ranking] = []

    def add(self, result: Array, reference: Array, label: Mapping[str, Any] | None) -> None:
        vectors = result.copy(), reference.copy()
        if label is None:
            self._queries += [vectors] * (len(self._queries) < _PLAIN_SAMPLES)
        elif label[ROLE] == QUERY:
            self._queries.append(vectors)
            self._relevant.append(set(label["relevant"]))
            self._numbers |= dict.fromkeys(label["relevant"], -1)
        else:
            if label["id"] in self._numbers:
                self._numbers[label["id"]] = self._count + len(self._waiting)
            self._waiting.append(vectors)
            if len(self._waiting) == _BLOCK:
                self._rank()

    def _rank(self, *, among_themselves: bool = False) -> None:
        queries, documents = (np.array(side, np.float64).swapaxes(0, 1) for side in (self._queries, self._waiting))
        scores = [_scores(own, theirs, self._similarity) for own, theirs in zip(queries, documents, strict=True)]
        self._rankings = self._rankings or [_Ranking(len(self._queries), self._size) for _ in scores]
        for ranking, own in zip(self._rankings, scores, strict=True):
            if among_themselves:
                np.fill_diagonal(own, -np.inf)
            ranking.add(own, self._count + np.arange(own.shape[1]), scores[1])
        self._count, self._waiting = self._count + len(self._waiting), []

    def _on_labels(self, found: Array, relevant: set[str]) -> tuple[float, float]:
        """Return nDCG and recall. As for Sentence Transformers, a document is relevant or it is not."""
        if not relevant:
            return np.nan, np.nan
        hits = np.isin(found, [self._numbers[name] for name in relevant])
        discounts = 1 / np.log2(np.arange(self._size) + 2)
        return hits @ discounts[: len(hits)] / discounts[: len(relevant)].sum(), hits.sum() / len(relevant)

    def finish(self) -> list[Any]:
        if plain := not self._relevant:
            self._waiting, self._size = self._queries, min(self._size, len(self._queries) // _CROWD)
            self._relevant = [set()] * len(self._queries)
        if self._waiting and self._size:
            self._rank(among_themselves=plain)
        if not self._rankings:
            return [None]
        (_, found, by_reference), (wanted, *_) = (ranking.best for ranking in self._rankings)
        overlaps = (by_reference >= wanted[:, -1:] - _TIE * np.abs(wanted[:, -1:])).mean(axis=1)
        labelled = map(self._on_labels, found, self._relevant)
        return [(*scores, overlap, self._count) for scores, overlap in zip(labelled, overlaps, strict=True)]


def _column(number: int, stats: SampleStats) -> Measure | None:
    return None if np.isnan(values := stats.columns[number]).all() else NanMean(values)


def _drop_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds:
    """Return a limit that lets two documents trade places in one query."""
    return {"max_drop": max(allowed.drop, 0.5 / np.isfinite(stats.columns[0]).sum().item())}


def _overlap_limit(stats: SampleStats, allowed: Tolerance) -> Thresholds | None:
    places = len(stats.values) * stats.task.neighbours
    return (
        {"min": min(allowed.recall, 1 - 1 / max(places, 2))}
        if stats.columns[3, 0] >= _CROWD * stats.task.neighbours
        else None
    )


_searched = partial(Metric, per_sample=None, collector=Search)
_labelled = partial(_searched, default=_drop_limit, against="annotations", needs="a `beir` data set with `qrels`")
NDCG = _labelled("ndcg", "Each query's nDCG among its best `neighbours`.", reduce=partial(_column, 0))
RECALL = _labelled(
    "recall", "The share of each query's relevant documents that are among those.", reduce=partial(_column, 1)
)
NEIGHBOUR_RECALL = _searched(
    "neighbour_recall",
    "The share of each query's best `neighbours` that are the reference's too. Where the data has no queries, its "
    f"first {_PLAIN_SAMPLES} samples search each other.",
    reduce=partial(_column, 2),
    default=_overlap_limit,
    needs=f"at least {_CROWD} samples",
)
