"""Runs inside Triton's Python backend: `predict`, with the engine behind a call to its own model in that server."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as server

from optimizer.backends import Engine, Runner
from optimizer.errors import InputError
from optimizer.metrics.processor import Processor
from optimizer.release.prediction import Item, Predictor
from optimizer.serving.repository import SERVED, TASK, Served, ServedGraph
from optimizer.serving.triton import ITEM, RESULT
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Array, Feed


class _Remote(Runner):
    def __init__(self, engine: Engine, served: ServedGraph) -> None:
        self._outputs, self._served = engine.description.outputs, served

    def _tensor(self, name: str, array: Array) -> Any:
        return server.Tensor(name, np.ascontiguousarray(array, self._served.types.get(array.dtype.name)))

    def _call(self, feed: Feed) -> Feed:
        response = server.InferenceRequest(
            model_name=self._served.model,
            requested_output_names=[tensor.name for tensor in self._outputs],
            inputs=[self._tensor(name, array) for name, array in feed.items()],
            preferred_memory=server.PreferredMemory(server.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise InputError(response.error().message())
        found = {t.name: server.get_output_tensor_by_name(response, t.name).as_numpy() for t in self._outputs}
        # Triton gives a batch of numbers a second axis, and a scalar a first.
        shapes = {t.name: found[t.name].shape[: None if t.shape is None else len(t.shape)] for t in self._outputs}
        return {t.name: found[t.name].astype(t.dtype).reshape(shapes[t.name]) for t in self._outputs}

    def run(self, feed: Feed) -> Feed:
        if not (limit := self._served.max_batch_size):
            return self._call(feed)
        feed = {name: array[:, None] if array.ndim == 1 else array for name, array in feed.items()}
        starts = range(0, feeds.batch_size(feed), limit)
        parts = [self._call({name: array[start : start + limit] for name, array in feed.items()}) for start in starts]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def close(self) -> None:
        """The server owns the model."""


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        folder = Path(arguments["model_repository"], arguments["model_version"])
        served = Served.model_validate_json((folder / SERVED).read_bytes())
        engine = Engine(folder, served.engine)
        models = {graph.folder: model for graph, model in zip(engine.graphs, served.graphs, strict=True)}
        runner = engine.runner(lambda graph: _Remote(graph, models[graph.folder]))
        self._predictor = Predictor(Processor.restored(folder / TASK), engine, runner)

    def _value(self, parts: Array) -> Any:
        """A client's bytes are a file's content, and never its name."""
        if self._predictor.processor.preparation.kind == "text":
            try:
                texts = [part.decode() for part in parts]
            except UnicodeDecodeError as error:
                raise InputError(f"`{ITEM}` is not UTF-8 text ({error}).") from error
            return texts[0] if len(texts) == 1 else texts
        if len(parts) != 1:
            raise InputError(f"a row of `{ITEM}` holds {len(parts)} files. Give each a row of its own.")
        return io.BytesIO(parts[0])

    def execute(self, requests: list[Any]) -> list[Any]:
        batches = [server.get_input_tensor_by_name(request, ITEM).as_numpy() for request in requests]
        try:
            items = [Item(self._value(row), f"{ITEM}[{n}]") for batch in batches for n, row in enumerate(batch)]
            results = np.array([[json.dumps(result).encode()] for result in self._predictor.results(items)], object)
        except InputError as error:
            if len(requests) > 1:
                # A bad request must not fail those that share its batch.
                return [response for request in requests for response in self.execute([request])]
            return [server.InferenceResponse([], server.TritonError(str(error), server.TritonError.INVALID_ARG))]
        shares = np.split(results, np.cumsum(list(map(len, batches)))[:-1])
        return [server.InferenceResponse([server.Tensor(RESULT, share)]) for share in shares]
