"""For `regression` of an embedder: whether the new engine's queries still search an index that the baseline built."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from optimizer.api import Gate, Verdict
from optimizer.core.tensors import arrays
from optimizer.evaluation.limits import Floor
from optimizer.evaluation.metrics import Metrics
from optimizer.evaluation.reference import EXTRAS, Expected, Reference
from optimizer.runtime import Array, Feed, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.metrics import Tolerance
from optimizer.runtime.metrics.retrieval import DOCUMENT, NDCG, NEIGHBOUR_RECALL, QUERY, RECALL, ROLE
from optimizer.runtime.preprocess import ANNOTATIONS, token_mask
from optimizer.runtime.tasks import Task, split_batch
from optimizer.runtime.tasks.embedding import Embedding

if TYPE_CHECKING:
    from optimizer.evaluation.evaluation import Evaluation

_Run = Callable[[Feed], Feed]
_VECTORS, _FILE = "vectors", "index.json"
# Where the data has no queries, so many of its samples stand in for them.
_MOST_QUERIES = 256
_WAY_OUT = "If the vectors are meant to change, embed the documents again, and write `regression: {reindex: true}`."


def _keep_vectors(run: _Run, task: Task, write: Callable[[Feed], None], feed: Feed) -> Feed:
    samples = split_batch(outputs := run(feed), token_mask(feed), None, batch_size(feed))
    write({_VECTORS: np.stack(list(map(task.decode, samples)))})
    return outputs


def _rows(path: Path) -> Iterator[Array]:
    return (row for batch in arrays.read(path) for row in batch[_VECTORS])


def _samples(new: Path, old: Path, reference: Reference, *, has_queries: bool) -> Iterator[tuple[Array, Array, str]]:
    """Yield both vectors and the annotations of each query, and then of each document."""
    if has_queries:
        labels = (label for extras in reference.read(EXTRAS) for label in extras[ANNOTATIONS])
        return zip(_rows(new), _rows(old), labels, strict=True)

    def as_role(role: str) -> Iterator[tuple[Array, Array, str]]:
        for number, (ours, theirs) in enumerate(zip(_rows(new), _rows(old), strict=True)):
            yield ours, theirs, json.dumps({ROLE: role, "id": str(number), "relevant": []})

    return chain(islice(as_role(QUERY), _MOST_QUERIES), as_role(DOCUMENT))


def _evaluate(samples: Iterator[tuple[Array, Array, str]], task: Embedding) -> Evaluation:
    """Return how the new queries do among the old documents, with the old queries as the reference."""
    from optimizer.evaluation.evaluation import Evaluation
    from optimizer.evaluation.scoring import Scorer

    scorer, count = Scorer(task, by_convention=True), 0
    for ours, theirs, label in samples:
        batch = Expected({_VECTORS: theirs[None]}, 1, extras={ANNOTATIONS: np.array([label])})
        scorer.add(batch, batch.outputs, {_VECTORS: ours[None]} if json.loads(label)[ROLE] == QUERY else batch.outputs)
        count += 1
    scored = scorer.finish().model_copy(update={"by_convention": False})
    return Evaluation(
        count=count, outputs=[], comparisons={}, non_finite={}, labelled=False, labels=None, extras={}, scored=scored
    )


@contextmanager
def measuring(runs: Sequence[_Run], tasks: Sequence[Task], reference: Reference, folder: Path) -> Iterator[list[_Run]]:
    """Yield the new engine's and the baseline's `runs`, each to get the data once. The outcome goes to `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        with ExitStack() as stack:
            writers = [stack.enter_context(arrays.writing(path)) for path in (new, old)]
            yield [partial(_keep_vectors, *each) for each in zip(runs, tasks, writers, strict=True)]
        task = replace(cast("Embedding", tasks[1]), output=_VECTORS, pooling=None)
        has_queries = any(ROLE in json.loads(label) for label in next(reference.read(EXTRAS)).get(ANNOTATIONS, ()))
        found: dict[str, Any] = {"task": task.to_json(), "has_queries": has_queries, "evaluation": None}
        if next(_rows(new)).shape == next(_rows(old)).shape:
            found["evaluation"] = _evaluate(
                _samples(new, old, reference, has_queries=has_queries), task
            ).model_dump_json()
    (folder / _FILE).write_text(json.dumps(found), encoding="utf-8")


def _gates(evaluation: Evaluation, metrics: Metrics | None, allowed: Tolerance, confidence: float | None) -> list[Gate]:
    """Return the gates on the labels, with the limits of any of these `metrics`, or else the one on the overlap."""
    from optimizer.evaluation import gates

    written = dict(metrics.each() if metrics else ())
    limits = [(metric.name, written.get(metric.name, Floor(max_drop=0.01))) for metric in (NDCG, RECALL)]
    if (stats := evaluation.stats(evaluation.metric(NDCG.name))) is None or NDCG.reduce(stats) is None:
        default = Floor(min=allowed.recall)
        limit = written.get(NEIGHBOUR_RECALL.name, default)
        limits = [(NEIGHBOUR_RECALL.name, limit if limit.thresholds().get("min") else default)]
    return [
        replace(
            gate,
            name=f"index_{gate.name}",
            failure=f"with this engine's queries in an index that the baseline built, {gate.failure} {_WAY_OUT}",
            details=gate.details | {"cause": "index"},
        )
        for gate in gates.judge(Metrics.of(limits), evaluation, confidence, advise=False)
    ]


def judge(folder: Path, metrics: Metrics | None, allowed: Tolerance, confidence: float | None) -> Verdict:
    """Data with no queries does not show that the model is for searching, so there a failure is only a caveat."""
    from optimizer.evaluation.evaluation import Evaluation

    if not (folder / _FILE).exists():
        return Verdict([])
    found = json.loads((folder / _FILE).read_bytes())
    if found["evaluation"]:
        evaluation = Evaluation.model_validate_json(found["evaluation"]).for_task(Embedding.from_json(found["task"]))
        gates = _gates(evaluation, metrics, allowed, confidence)
    else:
        gates = [
            Gate("index_dimensions", 1, "max", 0, f"its vectors have another length than the baseline's. {_WAY_OUT}")
        ]
    if found["has_queries"]:
        return Verdict(gates)
    return Verdict(
        [], {gate.name: gate.value for gate in gates}, [g.failure.removesuffix(".") for g in gates if not g.passed]
    )
