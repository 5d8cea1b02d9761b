"""Runs a graph that a server holds, as Triton configures it."""

from collections.abc import Callable

from optimizer.runtime import Feed, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.triton_layout import ServedGraph

# A batch is sent in parts of up to so many bytes.
_REQUEST_BYTES = 2**26


class ModelError(Exception):
    """What a server said of a request that it refused."""


class ServedRunner(Runner):
    """`call` makes one request."""

    input_errors = (ModelError,)

    def __init__(self, graph: Engine, served: ServedGraph, call: Callable[[Feed], Feed]) -> None:
        self._graph, self._served, self._call = graph, served, call

    def _request(self, feed: Feed) -> Feed:
        # Triton gives a batch of numbers a second axis, and a scalar a first.
        rank, types, outputs = 1 + bool(self._served.max_batch_size), self._served.types, self._graph.outputs
        shaped = {name: array[..., None] if array.ndim < rank else array for name, array in feed.items()}
        found = self._call({name: np.ascontiguousarray(a, types.get(a.dtype.name)) for name, a in shaped.items()})
        shapes = {t.name: found[t.name].shape[: None if t.shape is None else len(t.shape)] for t in outputs}
        return {t.name: found[t.name].astype(t.dtype).reshape(shapes[t.name]) for t in outputs}

    def run(self, feed: Feed) -> Feed:
        if not self._graph.stored.get("batched"):
            return self._request(feed)
        size = batch_size(feed)
        fitting = _REQUEST_BYTES * size // max(sum(array.nbytes for array in feed.values()), 1)
        rows = max(min(self._served.max_batch_size or size, fitting), 1)
        parts = [self._request({name: a[at : at + rows] for name, a in feed.items()}) for at in range(0, size, rows)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def fork(self) -> Runner:
        return self
