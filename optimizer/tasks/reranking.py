"""reranking: a passage's relevance to a query, by which the query's passages are put in order."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal, Self

from pydantic import PositiveInt

from optimizer.data.base import GROUPS
from optimizer.data.tokenizing import TEXTS
from optimizer.errors import InputError
from optimizer.options import AnyCase
from optimizer.system.lazy import np
from optimizer.tasks import Certainty, Clues, Counted, Floor, Limit, Sample, Score, Tally, Task, Tolerance, View, heads
from optimizer.tensors.arrays import Array

# Two scores that differ by less than this share of all the scores' deviation are a tie.
_TIE = 0.05

Query = Mapping[str, "Array"]


def _queries(tallies: Sequence[Tally]) -> list[Query]:
    """Those that have several passages, each with its passages' tallies as columns."""
    grouped = defaultdict(list)
    for tally in tallies:
        if "query" in tally:
            grouped[int(tally["query"])].append(tally)
    return [{key: np.array([t[key] for t in rows]) for key in rows[0]} for rows in grouped.values() if len(rows) > 1]


def _ranked_labels(query: Query) -> Array:
    """Of equal scores the worse passage comes first, so that the order of the file earns nothing."""
    labels = query.get("label", np.zeros(len(query["score"])))
    return np.asarray(labels[np.lexsort((labels, -query["score"]))])


def _ndcg(task: Reranking, query: Query) -> float:
    gains = _ranked_labels(query).clip(0)
    discounts = 1 / np.log2(np.arange(len(gains))[: task.top_k] + 2)
    best = np.sort(gains)[::-1][: task.top_k] @ discounts
    return float(gains[: task.top_k] @ discounts / best) if best else np.nan


def _mrr(task: Reranking, query: Query) -> float:
    relevant = np.flatnonzero(_ranked_labels(query) > 0)
    return float((relevant[0] < task.top_k) / (relevant[0] + 1)) if len(relevant) else np.nan


def _by_query(
    score: Callable[[Reranking, Query], float], task: Reranking, tallies: Sequence[Tally], limit: Limit
) -> Counted:
    values = np.array([score(task, query) for query in _queries(tallies)])
    if np.isnan(values).all():
        raise InputError("no query has several passages, one of them relevant. Check `column`, `group` and `label`.")
    return Counted(values)


def _kept_orders(tallies: Sequence[Tally]) -> Array:
    """For each query, the share of its pairs of passages that keep their order. NaN if all are ties."""
    tie = _TIE * np.std([tally["reference"] for tally in tallies])
    shares = []
    for query in _queries(tallies):
        ahead = query["reference"][:, None] - query["reference"] > tie
        shares.append((query["score"][:, None] > query["score"])[ahead].mean() if ahead.any() else np.nan)
    return np.array(shares)


def _order_agreement(task: Reranking, tallies: Sequence[Tally], limit: Limit) -> Counted:
    if np.isnan(shares := _kept_orders(tallies)).all():
        raise InputError("no query has several passages to put in order. Check `column` and `group`.")
    return Counted(shares)


class Reranking(Task):
    name: ClassVar[str] = "reranking"
    has_classes: ClassVar[bool] = False
    scores: ClassVar[Mapping[str, Score]] = {
        "ndcg": Score("Each query's NDCG at `top_k`, with labels as gains.", partial(_by_query, _ndcg), labelled=True),
        "mrr": Score("One over the rank of the first relevant passage.", partial(_by_query, _mrr), labelled=True),
        "order_agreement": Score(
            "The share of each query's pairs of passages that are in the reference's order, near ties aside.",
            _order_agreement,
        ),
    }

    output: str | None = None
    """The output that holds the score. Of two scores, the second less the first is taken."""
    activation: Annotated[Literal["sigmoid", "none"], AnyCase] | None = None
    """What `predict` applies to the score. The default is `none`, unless a Sentence Transformers config says."""
    top_k: PositiveInt = 10
    """How many of a query's passages `ndcg` and `mrr` look at."""

    @classmethod
    def recognise(cls, model: Clues) -> Certainty:
        if (output := heads.head(model)) is None or heads.rows(model)[output] != 1:
            return Certainty.NO
        if heads.may_rerank(model):
            return Certainty.SURE
        return Certainty.POSSIBLE if model.paired and model.labels is None else Certainty.NO

    def fitted(self, model: Clues) -> Self:
        output, width = heads.chosen(model, self.output)
        if width > 2:
            raise InputError(f"`{output}` has {width} scores for each pair, and not one.")
        if model.raw and not model.paired:
            raise InputError("a reranker reads a query with a passage. Name both, as in `column: [query, passage]`.")
        stated = model.config.get("sbert_ce_default_activation_function") or model.config.get("sentence_transformers")
        usual = "sigmoid" if "Sigmoid" in str(stated) else "none"
        return self.model_copy(update={"output": output, "activation": self.activation or usual})

    def decode(self, sample: Sample) -> float:
        scores = np.ravel(sample.output(self.output or "")).astype(float)
        return float(scores[0] if len(scores) == 1 else scores[1] - scores[0])

    def predicted(self, result: float) -> float:
        return float(np.exp(-np.logaddexp(0, -result))) if self.activation == "sigmoid" else result

    def tally(self, result: float, reference: float, sample: Sample) -> Tally:
        tally = {"score": result, "reference": reference}
        if GROUPS in sample.extras or TEXTS in sample.extras:
            query = sample.extra(GROUPS) if GROUPS in sample.extras else sample.extra(TEXTS)[0]
            tally["query"] = zlib.crc32(str(query).encode())
        return tally if np.size(sample.label) != 1 or sample.label is None else tally | {"label": sample.label.item()}

    def limits(self, tallies: Sequence[Tally], allowed: Tolerance, *, labelled: bool) -> dict[str, Limit]:
        limits: dict[str, Limit] = {}
        if answered := sum(bool((_ranked_labels(query) > 0).any()) for query in _queries(tallies)):
            # Two passages that trade first place in one query are let pass.
            limits["ndcg"] = limits["mrr"] = Floor(max_drop=max(allowed.drop, 0.5 / answered))
        if ordered := int(np.isfinite(_kept_orders(tallies)).sum()):
            limits["order_agreement"] = Floor(min=min(allowed.decisions, 1 - 0.5 / ordered))
        return limits

    def change(self, tally: Tally) -> float:
        return float(abs(tally["score"] - tally["reference"]))

    def show(self, result: float, sample: Sample) -> View:
        pair = " | ".join(sample.extra(TEXTS)) if TEXTS in sample.extras else ""
        return View(prompt=pair, text=f"{self.predicted(result):.4g}")
